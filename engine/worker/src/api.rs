//! The worker's side of its socket. It has a thread of its own, so it answers while the model computes.

use std::convert::Infallible;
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
    CANCEL_PATH, CHAT_PATH, COMPLETION_PATH, CONVERT_PATH, Conversion, END_OF_STREAM, ErrorBody, ErrorDetail,
    Generation, PREPARE_PATH, PROGRESS_PATH, Prepared, Progress, REQUEST_ID_HEADER,
};
use tokio::sync::Semaphore;

use crate::Catalog;
use crate::generate::Job;
use crate::prompt::PromptReader;

/// Some tokenizers recurse on each character of a long word. Only the pages that they touch cost memory.
const READER_STACK_BYTES: usize = 512 << 20;
/// So that a slow prompt keeps no other waiting. The router lets one tenant have only a few of them.
const READERS: usize = 8;

/// Rises for as long as the computing advances.
pub(crate) type Steps = Box<dyn Fn() -> u64 + Send + Sync>;

struct Api {
    steps: Steps,
    reader: PromptReader,
    /// Waited for without a thread, so that a request whose client has left never starts.
    turns: Arc<Semaphore>,
    catalog: Arc<Catalog>,
    prompts_begun: AtomicU64,
    jobs: mpsc::Sender<Job>,
    /// The last job's request id and cancel flag. The flag is gone once the job has ended.
    running: Mutex<(Option<HeaderValue>, Weak<AtomicBool>)>,
}

struct Refusal(StatusCode, ErrorDetail);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(ErrorBody { error: self.1 })).into_response()
    }
}

pub(crate) fn start(
    socket: &Path,
    reader: PromptReader,
    catalog: Arc<Catalog>,
    steps: Steps,
    jobs: mpsc::Sender<Job>,
) -> std::io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(READERS)
        .thread_name("prompts")
        .thread_stack_size(READER_STACK_BYTES)
        .build()?;
    let listener = runtime.block_on(async { tokio::net::UnixListener::bind(socket) })?;
    let routes = Router::new()
        .route(CHAT_PATH, post(generate))
        .route(COMPLETION_PATH, post(generate))
        .route(PREPARE_PATH, post(prepare))
        .route(CONVERT_PATH, post(convert))
        .route(CANCEL_PATH, post(cancel))
        .route(PROGRESS_PATH, post(progress))
        // The router has already limited the body.
        .layer(DefaultBodyLimit::disable())
        .with_state(Arc::new(Api {
            reader,
            turns: Arc::new(Semaphore::new(READERS)),
            catalog,
            steps,
            prompts_begun: 0.into(),
            jobs,
            running: Mutex::default(),
        }));
    let serve = move || runtime.block_on(axum::serve(listener, routes).into_future());
    std::thread::Builder::new().name("api".into()).spawn(serve).map(drop)
}

async fn on_reader<T: Send + 'static>(
    api: &Arc<Api>,
    work: impl FnOnce(&PromptReader) -> Result<T, ErrorDetail> + Send + 'static,
) -> Result<T, Refusal> {
    let (api, turn) = (Arc::clone(api), Arc::clone(&api.turns).acquire_owned().await);
    api.prompts_begun.fetch_add(1, Ordering::Relaxed);
    let in_turn = move || {
        let _turn = turn;
        work(&api.reader)
    };
    let result = tokio::task::spawn_blocking(in_turn).await.expect("a panic ends the process");
    result.map_err(|error| Refusal(StatusCode::BAD_REQUEST, error))
}

async fn read_prompt(api: &Arc<Api>, mut request: Generation) -> Result<Prepared, Refusal> {
    request.max_tokens.get_or_insert(api.reader.defaults.max_tokens);
    let catalog = Arc::clone(&api.catalog);
    let read = move |reader: &PromptReader| {
        let prompt = reader.read(&request)?;
        let most_output = request.most_output(&prompt, reader.context);
        Ok(catalog.describe(prompt, &request.cache_scope, most_output))
    };
    on_reader(api, read).await
}

async fn convert(
    State(api): State<Arc<Api>>,
    Json(conversion): Json<Conversion>,
) -> Result<Response, Refusal> {
    on_reader(&api, move |reader| Ok(Json(reader.convert(&conversion)?).into_response())).await
}

async fn prepare(
    State(api): State<Arc<Api>>,
    Json(request): Json<Generation>,
) -> Result<Json<Prepared>, Refusal> {
    read_prompt(&api, request).await.map(Json)
}

async fn generate(
    State(api): State<Arc<Api>>,
    headers: HeaderMap,
    Json(mut request): Json<Generation>,
) -> Result<Response, Refusal> {
    request.max_tokens.get_or_insert(api.reader.defaults.max_tokens);
    let prompt = match request.tokenized.take() {
        Some(prompt) => prompt,
        None => read_prompt(&api, request.clone()).await?.prompt,
    };
    let mut running = api.running.lock().expect("a panic ends the process");
    if running.1.strong_count() > 0 {
        return Err(Refusal(StatusCode::CONFLICT, ErrorDetail::server("the replica is already generating")));
    }
    let cancel = Arc::default();
    *running = (headers.get(REQUEST_ID_HEADER).cloned(), Arc::downgrade(&cancel));
    let (output, mut chunks) = tokio::sync::mpsc::unbounded_channel();
    api.jobs
        .send(Job { request, prompt, cancel, output })
        .expect("the generator lives as long as the process");

    let events = stream::poll_fn(move |context| chunks.poll_recv(context))
        .map(|chunk| serde_json::to_string(&chunk).expect("a chunk is plain data"))
        .chain(stream::iter([END_OF_STREAM.to_owned()]))
        .map(|data| Ok::<_, Infallible>(Event::default().data(data)));
    Ok(Sse::new(events).into_response())
}

async fn progress(State(api): State<Arc<Api>>) -> Json<Progress> {
    Json(if api.running.lock().expect("a panic ends the process").1.strong_count() > 0 {
        Progress::Generating { steps: (api.steps)() }
    } else if api.turns.available_permits() < READERS {
        Progress::ReadingPrompt {
            steps: api.prompts_begun.load(Ordering::Relaxed) + numaserve_llama::steps_rendered(),
        }
    } else if api.catalog.is_writing() {
        Progress::Saving
    } else {
        Progress::Idle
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
