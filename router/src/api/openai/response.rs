//! Writes a request's outputs as one OpenAI response, or as a stream of chunks.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use numaserve_protocol::{ChunkChoice, END_OF_STREAM};
use serde_json::{Value, json};

use super::Route;
use super::choice::{self, Choice};
use super::json_text::{self, Pieces};
use super::request::Delivery;
use crate::api::streaming::{self, REPLICA_HEADER};
use crate::dispatch::run::{Finish, Output, Outputs};
use crate::error::ApiError;
use crate::{RequestId, unix_seconds};

const CHUNK: &str = "chat.completion.chunk";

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
            let (route, is_large) = (self.route, choices.iter().any(Choice::has_logprobs));
            let choices =
                choices.into_iter().enumerate().map(move |(index, choice)| choice.whole(route, index));
            let mut envelope = self.envelope("chat.completion");
            (envelope["usage"], envelope["timings"]) = (json!(finish.usage), timings(&finish));
            let text = json_text::object(&envelope, [("choices", json_text::list(choices))]);
            let body = match is_large {
                true => Body::from_stream(stream::iter(text.map(Ok::<_, Infallible>))),
                false => String::from_iter(text).into(),
            };
            ([(CONTENT_TYPE, "application/json")], body)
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
                    vec![chunk(&self.envelope(CHUNK), Some(choice::piece(self.route, *piece, offset)))]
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
        let choice = match self.route {
            Route::Chat => json_text::of(json!({
                "index": index, "finish_reason": null, "delta": {"role": "assistant", "content": ""}, "logprobs": null,
            })),
            Route::Completion if self.echo.is_empty() => return None,
            Route::Completion => {
                let echo = ChunkChoice { index, text: Some(self.echo.clone()), ..ChunkChoice::default() };
                choice::piece(self.route, echo, &mut 0)
            }
        };
        Some(chunk(&self.envelope(CHUNK), Some(choice)))
    }

    fn closing(&self, finish: &Finish, include_usage: bool) -> Vec<String> {
        let mut envelope = self.envelope(CHUNK);
        envelope["timings"] = timings(finish);
        let mut events =
            vec![chunk(&envelope, Some(choice::piece(self.route, self.last_piece(finish), &mut 0)))];
        if include_usage {
            envelope["usage"] = json!(finish.usage);
            events.push(chunk(&envelope, None));
        }
        events.push(END_OF_STREAM.to_owned());
        events
    }

    fn last_piece(&self, finish: &Finish) -> ChunkChoice {
        ChunkChoice { index: self.choices - 1, finish_reason: Some(finish.reason), ..ChunkChoice::default() }
    }

    /// An object of the reply, but for its choices.
    fn envelope(&self, chat_kind: &str) -> Value {
        let mut object = self.common.clone();
        object["object"] = json!(if self.route == Route::Chat { chat_kind } else { "text_completion" });
        object
    }
}

fn chunk(envelope: &Value, choice: Option<Pieces>) -> String {
    json_text::object(envelope, [("choices", json_text::list(choice.into_iter()))]).collect()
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
