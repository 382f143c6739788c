//! The worker's side of its socket. It has a thread of its own, so it answers while the model computes.

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak, mpsc};

use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use numaserve_protocol::{
    Assignment, CANCEL_PATH, CONVERT_PATH, Conversion, ErrorDetail, Job, PREPARE_PATH, PROGRESS_PATH,
    Preparation, Prepared, Progress, REQUEST_ID_HEADER, RUN_PATH, Request,
};
use serde::Serialize;
use tokio::sync::Semaphore;

use crate::job::{Jobs, Running};
use crate::lending::Lending;
use crate::prepare::Preparer;

/// Some tokenizers recurse on each character of a long word. Only the pages that they touch cost memory.
const READER_STACK_BYTES: usize = 512 << 20;
/// So that a slow prompt keeps no other waiting. The router lets one tenant have only a few of them.
const READERS: usize = 8;

/// Rises for as long as the computing advances.
pub(crate) type Steps = Box<dyn Fn() -> u64 + Send + Sync>;
/// Takes a request and its cache scope.
pub(crate) type Prepare = fn(&Preparer, &Request, &str) -> Result<Prepared, ErrorDetail>;

struct Api {
    lending: Lending,
    steps: Steps,
    preparer: Arc<Preparer>,
    prepare: Prepare,
    /// Waited for without a thread, so that a request whose client has left never starts.
    free_readers: Arc<Semaphore>,
    prompts_begun: AtomicU64,
    jobs: mpsc::Sender<(Job, Running)>,
    /// The last job's request id and cancel flag. The flag is gone once the job has ended.
    running: Mutex<(Option<HeaderValue>, Weak<AtomicBool>)>,
}

pub(crate) fn start(
    socket: &Path,
    preparer: Arc<Preparer>,
    prepare: Prepare,
    steps: Steps,
    lending: Lending,
) -> std::io::Result<Jobs> {
    let (jobs, next_job) = mpsc::channel();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(READERS)
        .thread_name("prompts")
        .thread_stack_size(READER_STACK_BYTES)
        .build()?;
    let listener = runtime.block_on(async { tokio::net::UnixListener::bind(socket) })?;
    let routes = Router::new()
        .route(PREPARE_PATH, post(prepare_request))
        .route(RUN_PATH, post(run))
        .route(CONVERT_PATH, post(convert))
        .route(CANCEL_PATH, post(cancel))
        .route(PROGRESS_PATH, post(progress))
        // The router has already limited the body.
        .layer(DefaultBodyLimit::disable())
        .with_state(Arc::new(Api {
            preparer,
            prepare,
            free_readers: Arc::new(Semaphore::new(READERS)),
            steps,
            lending,
            prompts_begun: 0.into(),
            jobs,
            running: Mutex::default(),
        }));
    let serve = move || runtime.block_on(axum::serve(listener, routes).into_future());
    std::thread::Builder::new().name("api".into()).spawn(serve).map(|_| Jobs(next_job))
}

/// Answers with what `work` gives, or refuses with its error. It runs on one of the threads that read prompts.
async fn on_reader<T: Serialize>(
    api: Arc<Api>,
    work: impl FnOnce(&Api) -> Result<T, ErrorDetail> + Send + 'static,
) -> Response {
    let permit = Arc::clone(&api.free_readers).acquire_owned().await;
    api.prompts_begun.fetch_add(1, Ordering::Relaxed);
    let answer = move || {
        let _permit = permit;
        work(&api).map(Json).map_err(|error| (StatusCode::BAD_REQUEST, Json(error))).into_response()
    };
    tokio::task::spawn_blocking(answer).await.expect("a panic ends the process")
}

async fn convert(State(api): State<Arc<Api>>, Json(conversion): Json<Conversion>) -> Response {
    on_reader(api, move |api| api.preparer.convert(&conversion)).await
}

async fn prepare_request(State(api): State<Arc<Api>>, Json(given): Json<Preparation<'static>>) -> Response {
    on_reader(api, move |api| (api.prepare)(&api.preparer, &given.request, &given.cache_scope)).await
}

async fn run(
    State(api): State<Arc<Api>>,
    headers: HeaderMap,
    Json(Assignment { job, images }): Json<Assignment<'static>>,
) -> Response {
    let mut running = api.running.lock().expect("a panic ends the process");
    if running.1.strong_count() > 0 {
        let error = ErrorDetail::server("the replica is already generating");
        return (StatusCode::CONFLICT, Json(error)).into_response();
    }
    let cancel = Arc::default();
    *running = (headers.get(REQUEST_ID_HEADER).cloned(), Arc::downgrade(&cancel));
    let (events, mut next_event) = tokio::sync::mpsc::unbounded_channel();
    let job = (job.into_owned(), Running { images: images.into_owned(), cancel, events });
    api.jobs.send(job).expect("the thread that computes lives as long as the process");
    let events = stream::poll_fn(move |context| next_event.poll_recv(context))
        .map(|event| Event::default().json_data(event));
    Sse::new(events).into_response()
}

async fn progress(State(api): State<Arc<Api>>) -> Json<Progress> {
    Json(if api.running.lock().expect("a panic ends the process").1.strong_count() > 0 {
        Progress::Generating { steps: (api.steps)() }
    } else if api.free_readers.available_permits() < READERS {
        Progress::ReadingPrompt {
            steps: api.prompts_begun.load(Ordering::Relaxed) + numaserve_llama::steps_rendered(),
        }
    } else if api.preparer.catalog.is_writing() {
        Progress::Saving
    } else {
        api.lending.owner().map_or(Progress::Idle, |to| Progress::Lending { to })
    })
}

async fn cancel(State(api): State<Arc<Api>>, headers: HeaderMap) -> StatusCode {
    let (id, flag) = &*api.running.lock().expect("a panic ends the process");
    // A late cancel must not stop the next request.
    if id.as_ref() == headers.get(REQUEST_ID_HEADER)
        && let Some(flag) = flag.upgrade()
    {
        flag.store(true, Ordering::Relaxed);
    }
    StatusCode::NO_CONTENT
}
