//! A worker with no model: it has a token for each word, and hands every request to the test.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use numaserve_protocol::{
    self as protocol, Assignment, CANCEL_PATH, End, ErrorDetail, Finish, FinishReason, Generation,
    JobOutcome, Loaded, Output, PREPARE_PATH, Piece, Preparation, Prepared, RUN_PATH, Request, Summary, Text,
    Timings, Usage,
};
use tokio::net::UnixListener;
use tokio::sync::{Notify, mpsc};

use super::in_time;
use crate::Slot;

pub(in crate::tests) const CONTEXT: usize = 4096;
/// What the worker says that each token took.
const TOKEN_MS: f64 = 20.0;

/// A request that a worker has taken. Dropping it breaks the stream off, as the worker's death does.
pub(in crate::tests) struct Job {
    pub replica: usize,
    pub request: Request,
    pub cache_scope: String,
    said: usize,
    cancel: Arc<Notify>,
    events: mpsc::UnboundedSender<String>,
}

impl Job {
    /// Three tokens for each answer that was asked for.
    pub fn answer(mut self) {
        for index in 0..self.request.answers() {
            [" one", " two", " three"].into_iter().for_each(|word| self.say_in(index, word));
            self.end_answer(index);
        }
        self.report();
    }

    pub fn say(&mut self, word: &str) {
        self.say_in(0, word);
    }

    pub fn prefill(&self, tokens: usize) {
        send(&self.events, &protocol::Event::Prefilled(tokens));
    }

    pub fn pass(&self, output: Output) {
        send(&self.events, &protocol::Event::Output(output));
    }

    /// Ends an answer that [`Self::say`] gave.
    pub fn finish(self) {
        self.end_answer(0);
        self.report();
    }

    pub async fn cancelled(&self) {
        in_time(self.cancel.notified()).await;
    }

    /// Confirms that the worker is free.
    pub fn stop(self) {
        self.end(JobOutcome::Cancelled);
    }

    pub fn prompt(&self) -> String {
        text_of(&self.request)
    }

    fn say_in(&mut self, answer: usize, word: &str) {
        self.said += 1;
        self.pass(Output::Token { answer, pieces: vec![Piece::Text(word.into())], logprobs: None });
    }

    fn end_answer(&self, answer: usize) {
        self.pass(Output::Finish {
            answer,
            finish: Finish { reason: FinishReason::Length, stop_string: None },
        });
    }

    fn report(self) {
        let (prompt_tokens, completion_tokens) = (count_tokens(&self.request), self.said);
        let timings = Timings {
            prompt_n: prompt_tokens,
            prompt_ms: TOKEN_MS * prompt_tokens as f64,
            predicted_n: completion_tokens,
            predicted_ms: TOKEN_MS * completion_tokens.saturating_sub(1) as f64,
            ..Timings::default()
        };
        let usage = Usage { prompt_tokens, completion_tokens, ..Usage::default() };
        self.end(JobOutcome::Completed(Summary { usage, timings: Some(timings), ..Summary::default() }));
    }

    fn end(self, outcome: JobOutcome) {
        drop(self.cancel);
        send(&self.events, &protocol::Event::End(End { outcome, cache: None }.into()));
    }
}

fn send(events: &mpsc::UnboundedSender<String>, event: &protocol::Event) {
    drop(events.send(serde_json::to_string(event).unwrap()));
}

struct Worker {
    replica: usize,
    jobs: mpsc::UnboundedSender<Job>,
    /// Gone once the last job has ended.
    cancel: Mutex<Weak<Notify>>,
}

/// Keeps a worker on `socket`, and starts another whenever the router has one killed.
pub(super) async fn supervise(slot: Slot, replica: usize, socket: PathBuf, jobs: mpsc::UnboundedSender<Job>) {
    for pid in 1.. {
        slot.until_needed().await;
        let worker = Worker { replica, jobs: jobs.clone(), cancel: Mutex::default() };
        let routes = Router::new()
            .route(RUN_PATH, post(run))
            .route(PREPARE_PATH, post(prepare))
            .route(CANCEL_PATH, post(cancel))
            .layer(DefaultBodyLimit::disable())
            .with_state(Arc::new(worker));
        let (socket, handle) = (socket.with_extension(pid.to_string()), slot.worker_started(pid));
        let serve = axum::serve(UnixListener::bind(&socket).unwrap(), routes).into_future();
        let loaded = Loaded {
            context: CONTEXT,
            batch_tokens: CONTEXT,
            tool_mode: "generic".into(),
            ..Loaded::default()
        };
        handle.ready(socket, loaded);
        tokio::select! {
            ended = serve => panic!("the worker stopped listening: {ended:?}"),
            () = handle.condemned() => drop(handle),
        }
        slot.vacated();
        slot.rested();
    }
}

fn text_of(request: &Request) -> String {
    match request {
        Request::Chat(chat, _) => {
            Vec::from_iter(chat.messages.iter().map(|message| &*message.content)).join(" ")
        }
        Request::Complete(prompts, _) => {
            let text =
                |prompt: &Text| if let Text::String(text) = prompt { text.clone() } else { String::new() };
            Vec::from_iter(prompts.iter().map(text)).join(" ")
        }
        Request::Infill(infill, _) => format!("{} {}", infill.prefix, infill.suffix),
        other => panic!("the script takes text alone, not {other:?}"),
    }
}

fn generation_of(request: &Request) -> &Generation {
    request.generation().expect("the script only generates")
}

fn count_tokens(request: &Request) -> usize {
    text_of(request).split_whitespace().count()
}

/// Its job is the whole request, for the test to look at.
async fn prepare(Json(preparation): Json<Preparation<'static>>) -> Response {
    let prompt_tokens = count_tokens(&preparation.request);
    if prompt_tokens >= CONTEXT {
        let detail = ErrorDetail::invalid("it does not fit").with_code("context_length_exceeded");
        return (StatusCode::BAD_REQUEST, Json(detail)).into_response();
    }
    let most_output =
        generation_of(&preparation.request).max_tokens.unwrap_or(CONTEXT.saturating_sub(prompt_tokens));
    Json(Prepared { job: protocol::Job::new(preparation), prompt_tokens, most_output, ..Prepared::default() })
        .into_response()
}

async fn run(State(worker): State<Arc<Worker>>, Json(assignment): Json<Assignment<'static>>) -> Response {
    let Preparation { request, cache_scope } = assignment.job.into_owned().read().unwrap();
    let (request, cache_scope) = (request.into_owned(), cache_scope.into_owned());
    let (cancel, (events, mut next_event)) = (Arc::default(), mpsc::unbounded_channel());
    let last = std::mem::replace(&mut *worker.cancel.lock().unwrap(), Arc::downgrade(&cancel));
    if last.strong_count() > 0 {
        return StatusCode::CONFLICT.into_response();
    }
    drop(worker.jobs.send(Job { replica: worker.replica, request, cache_scope, said: 0, cancel, events }));
    let data = stream::poll_fn(move |context| next_event.poll_recv(context));
    Sse::new(data.map(|data| Ok::<_, Infallible>(Event::default().data(data)))).into_response()
}

async fn cancel(State(worker): State<Arc<Worker>>) {
    worker.cancel.lock().unwrap().upgrade().inspect(|cancel| cancel.notify_one());
}
