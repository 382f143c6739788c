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
    CANCEL_PATH, CHAT_PATH, COMPLETION_PATH, Chunk, ChunkChoice, Delta, END_OF_STREAM, FinishReason,
    Generation, Loaded, PREPARE_PATH, Prepared, Prompt, Text, Timings, TokenizedPrompt, Usage,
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
    pub request: Generation,
    said: usize,
    cancel: Arc<Notify>,
    events: mpsc::UnboundedSender<String>,
}

impl Job {
    /// Three tokens for each answer that was asked for.
    pub fn answer(mut self) {
        for index in 0..self.request.choices() {
            [" one", " two", " three"].into_iter().for_each(|word| self.say_in(index, word));
            self.end_answer(index);
        }
        self.report();
    }

    pub fn say(&mut self, word: &str) {
        self.say_in(0, word);
    }

    /// Sends a piece of any kind, in the worker's own words.
    pub fn pass(&self, piece: serde_json::Value) {
        self.send(&Chunk { choices: vec![serde_json::from_value(piece).unwrap()], ..Chunk::default() });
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
        drop(self.cancel);
        drop(self.events.send(END_OF_STREAM.into()));
    }

    pub fn prompt(&self) -> String {
        text_of(&self.request)
    }

    fn say_in(&mut self, index: usize, word: &str) {
        let mut choice = ChunkChoice { index, ..ChunkChoice::default() };
        match self.request.prompt {
            Prompt::Chat(_) => choice.delta = Some(Delta { content: word.into(), ..Delta::default() }),
            _ => choice.text = Some(word.into()),
        }
        self.said += 1;
        self.send(&Chunk { choices: vec![choice], ..Chunk::default() });
    }

    fn end_answer(&self, index: usize) {
        let choice =
            ChunkChoice { index, finish_reason: Some(FinishReason::Length), ..ChunkChoice::default() };
        self.send(&Chunk { choices: vec![choice], ..Chunk::default() });
    }

    fn report(self) {
        let (prompt_tokens, completion_tokens) = (tokenize(&self.request).tokens.len(), self.said);
        let total_tokens = prompt_tokens + completion_tokens;
        let timings = Timings {
            prompt_n: prompt_tokens,
            prompt_ms: TOKEN_MS * prompt_tokens as f64,
            predicted_n: completion_tokens,
            predicted_ms: TOKEN_MS * completion_tokens.saturating_sub(1) as f64,
            ..Timings::default()
        };
        let usage = Usage { prompt_tokens, completion_tokens, total_tokens, ..Usage::default() };
        self.send(&Chunk { usage: Some(usage), timings: Some(timings), ..Chunk::default() });
        self.stop();
    }

    fn send(&self, chunk: &Chunk) {
        drop(self.events.send(serde_json::to_string(chunk).unwrap()));
    }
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
        let worker = Worker { replica, jobs: jobs.clone(), cancel: Mutex::default() };
        let routes = Router::new()
            .route(CHAT_PATH, post(generate))
            .route(COMPLETION_PATH, post(generate))
            .route(PREPARE_PATH, post(prepare))
            .route(CANCEL_PATH, post(cancel))
            .layer(DefaultBodyLimit::disable())
            .with_state(Arc::new(worker));
        let (socket, handle) = (socket.with_extension(pid.to_string()), slot.worker_started(pid));
        let serve = axum::serve(UnixListener::bind(&socket).unwrap(), routes).into_future();
        let (kernels, tool_mode) = ("none".into(), "generic".into());
        let loaded = Loaded {
            kernels,
            streaming: None,
            context: CONTEXT,
            batch_tokens: CONTEXT,
            tool_mode,
            reasons: false,
            sees: false,
            unfit_projector: None,
        };
        handle.ready(socket, loaded);
        tokio::select! {
            ended = serve => panic!("the worker stopped listening: {ended:?}"),
            () = handle.condemned() => slot.restarting(),
        }
    }
}

fn text_of(request: &Generation) -> String {
    match &request.prompt {
        Prompt::Chat(messages) => Vec::from_iter(messages.iter().map(|message| &*message.content)).join(" "),
        Prompt::Raw(Text::String(text)) => text.clone(),
        other => panic!("the script takes text alone, not {other:?}"),
    }
}

fn tokenize(request: &Generation) -> TokenizedPrompt {
    TokenizedPrompt {
        tokens: vec![1; text_of(request).split_whitespace().count()],
        ..TokenizedPrompt::default()
    }
}

async fn prepare(Json(request): Json<Generation>) -> Json<Prepared> {
    let prompt = tokenize(&request);
    let most_output = request.max_tokens.unwrap_or(request.most_output(&prompt, CONTEXT));
    Json(Prepared { prompt, prefixes: Vec::new(), tokens_on_disk: 0, most_output })
}

async fn generate(State(worker): State<Arc<Worker>>, Json(request): Json<Generation>) -> Response {
    let (cancel, (events, mut next_event)) = (Arc::default(), mpsc::unbounded_channel());
    let last = std::mem::replace(&mut *worker.cancel.lock().unwrap(), Arc::downgrade(&cancel));
    if last.strong_count() > 0 {
        return StatusCode::CONFLICT.into_response();
    }
    drop(worker.jobs.send(Job { replica: worker.replica, request, said: 0, cancel, events }));
    let data = stream::poll_fn(move |context| next_event.poll_recv(context));
    Sse::new(data.map(|data| Ok::<_, Infallible>(Event::default().data(data)))).into_response()
}

async fn cancel(State(worker): State<Arc<Worker>>) {
    worker.cancel.lock().unwrap().upgrade().inspect(|cancel| cancel.notify_one());
}
