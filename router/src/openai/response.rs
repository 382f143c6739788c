//! Writes a request's outputs as one OpenAI response, or as a stream of chunks.

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use numaserve_protocol::{ChunkChoice, END_OF_STREAM};
use serde_json::{Value, json};

use super::Route;
use super::choice::{self, Choice};
use super::request::Delivery;
use crate::error::ApiError;
use crate::generation::{Finish, Output, Outputs};
use crate::streaming::{self, REPLICA_HEADER};
use crate::{RequestId, unix_seconds};

pub(super) struct Reply {
    route: Route,
    /// The fields that every object of the reply has.
    common: Value,
    choices: usize,
    echo: String,
}

impl Reply {
    pub(super) fn new(route: Route, id: &RequestId, model: &str, choices: usize, echo: String) -> Self {
        let prefix = if route == Route::Chat { "chatcmpl" } else { "cmpl" };
        let common = json!({"id": format!("{prefix}-{}", id.0), "created": unix_seconds(), "model": model});
        Self { route, common, choices, echo }
    }

    pub(super) async fn deliver(self, delivery: Delivery, outputs: Outputs) -> Result<Response, ApiError> {
        match delivery {
            Delivery::Whole => Ok(self.whole(outputs).await),
            Delivery::Streamed { include_usage } => self.streamed(outputs, include_usage).await,
        }
    }

    async fn whole(mut self, mut outputs: Outputs) -> Response {
        let (mut header, mut choices) = (None, Vec::new());
        choices.resize_with(self.choices, || Choice::starting_with(&self.echo));
        let ended = loop {
            match outputs.recv().await {
                Some(Output::Started { replica, model }) => header = Some(self.start(replica, &model)),
                Some(Output::Piece(piece)) => choices[piece.index].add(*piece),
                Some(Output::Ended(ended)) => break ended,
                None => break Err(ApiError::worker_failed()),
            }
        };
        let body = ended.map(|finish| {
            choices[self.choices - 1].add(self.last_piece(&finish));
            let choices =
                choices.into_iter().enumerate().map(|(index, choice)| choice.whole(self.route, index));
            let mut body = self.object("chat.completion", choices.collect());
            (body["usage"], body["timings"]) = (json!(finish.usage), timings(&finish));
            Json(body)
        });
        (header, body).into_response()
    }

    async fn streamed(mut self, mut outputs: Outputs, include_usage: bool) -> Result<Response, ApiError> {
        let started = streaming::wait_for_replica(&mut outputs).await?;
        let header = started.map(|(replica, model)| self.start(replica, &model));
        let opening = Vec::from_iter((0..self.choices).filter_map(|index| self.opening(index)));
        let mut offsets = vec![0; self.choices];
        let rest = stream::poll_fn(move |context| outputs.poll_recv(context)).flat_map(move |output| {
            stream::iter(match output {
                Output::Started { replica, model } => {
                    self.start(replica, &model);
                    Vec::new()
                }
                Output::Piece(piece) => {
                    let offset = &mut offsets[piece.index];
                    vec![self.chunk(*piece, offset).to_string()]
                }
                Output::Ended(Ok(finish)) => self.closing(&finish, include_usage),
                Output::Ended(Err(error)) => vec![json!({"error": error.detail}).to_string()],
            })
        });
        let events = stream::iter(opening).chain(rest).map(|data| Event::default().data(data));
        Ok((header, streaming::respond(events)).into_response())
    }

    /// Names the model that really answers, and gives the header that names its replica.
    fn start(&mut self, replica: usize, model: &str) -> [(&'static str, usize); 1] {
        self.common["model"] = model.into();
        [(REPLICA_HEADER, replica)]
    }

    fn opening(&self, index: usize) -> Option<String> {
        let mut chunk = self
            .chunk(ChunkChoice { index, text: Some(self.echo.clone()), ..ChunkChoice::default() }, &mut 0);
        if self.route == Route::Chat {
            chunk["choices"][0]["delta"] = json!({"role": "assistant", "content": ""});
        }
        (self.route == Route::Chat || !self.echo.is_empty()).then(|| chunk.to_string())
    }

    fn closing(&self, finish: &Finish, include_usage: bool) -> Vec<String> {
        let mut last = self.chunk(self.last_piece(finish), &mut 0);
        last["timings"] = timings(finish);
        let mut events = vec![last.to_string()];
        if include_usage {
            (last["choices"], last["usage"]) = (json!([]), json!(finish.usage));
            events.push(last.to_string());
        }
        events.push(END_OF_STREAM.to_owned());
        events
    }

    fn last_piece(&self, finish: &Finish) -> ChunkChoice {
        ChunkChoice { index: self.choices - 1, finish_reason: Some(finish.reason), ..ChunkChoice::default() }
    }

    fn chunk(&self, piece: ChunkChoice, offset: &mut usize) -> Value {
        self.object("chat.completion.chunk", vec![choice::piece(self.route, piece, offset)])
    }

    fn object(&self, chat_kind: &str, choices: Vec<Value>) -> Value {
        let mut object = self.common.clone();
        object["object"] = json!(if self.route == Route::Chat { chat_kind } else { "text_completion" });
        object["choices"] = choices.into();
        object
    }
}

/// With all the fields that llama.cpp's clients read.
fn timings(Finish { usage, timings, .. }: &Finish) -> Value {
    let Some(timings) = timings else { return Value::Null };
    let mut all = json!(timings);
    all["cache_n"] = usage.prompt_tokens_details.cached_tokens.into();
    for (phase, tokens, ms) in [
        ("prompt", timings.prompt_n, timings.prompt_ms),
        ("predicted", timings.decoded(), timings.predicted_ms),
    ] {
        all[format!("{phase}_per_token_ms")] = (ms / tokens.max(1) as f64).into();
        all[format!("{phase}_per_second")] = (1e3 * tokens as f64 / ms.max(f64::EPSILON)).into();
    }
    all
}
