//! Writes a request's outputs as one OpenAI response, or as a stream of chunks.

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use numaserve_protocol::{END_OF_STREAM, FinishReason};
use serde_json::{Value, json};

use super::Route;
use super::request::Delivery;
use crate::error::ApiError;
use crate::generation::{Finish, Output, Outputs};
use crate::{RequestId, unix_seconds};

const REPLICA_HEADER: &str = "x-numaserve-replica";
/// Well inside the 60 s that proxies allow a silent connection.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

pub(super) struct Reply {
    route: Route,
    /// The fields that every object of the reply has.
    common: Value,
}

impl Reply {
    pub(super) fn new(route: Route, id: &RequestId, model: &str) -> Self {
        let prefix = if route == Route::Chat { "chatcmpl" } else { "cmpl" };
        Self {
            route,
            common: json!({"id": format!("{prefix}-{}", id.0), "created": unix_seconds(), "model": model}),
        }
    }

    pub(super) async fn deliver(self, delivery: Delivery, outputs: Outputs) -> Result<Response, ApiError> {
        match delivery {
            Delivery::Whole => Ok(self.whole(outputs).await),
            Delivery::Streamed { include_usage } => self.streamed(outputs, include_usage).await,
        }
    }

    async fn whole(self, mut outputs: Outputs) -> Response {
        let (mut header, mut text) = (None, String::new());
        let ended = loop {
            match outputs.recv().await {
                Some(Output::Started { replica }) => header = Some([(REPLICA_HEADER, replica)]),
                Some(Output::Text(more)) => text += &more,
                Some(Output::Ended(ended)) => break ended,
                None => break Err(ApiError::worker_failed()),
            }
        };
        let body = ended.map(|finish| {
            let mut body = match self.route {
                Route::Chat => {
                    let message = json!({"role": "assistant", "content": text});
                    self.object("chat.completion", "message", message, Some(finish.reason))
                }
                Route::Completion => self.chunk(&text, Some(finish.reason)),
            };
            (body["usage"], body["timings"]) = (json!(finish.usage), json!(finish.timings));
            Json(body)
        });
        (header, body).into_response()
    }

    async fn streamed(self, mut outputs: Outputs, include_usage: bool) -> Result<Response, ApiError> {
        // Headers commit to status 200, so they wait for a replica for as long as a proxy safely can.
        let header = match tokio::time::timeout(KEEP_ALIVE, outputs.recv()).await {
            Ok(Some(Output::Started { replica })) => Some([(REPLICA_HEADER, replica)]),
            Ok(Some(Output::Ended(Err(error)))) => return Err(error),
            Ok(_) => return Err(ApiError::worker_failed()),
            Err(_still_waiting) => None,
        };
        let role = json!({"role": "assistant", "content": ""});
        let opening =
            (self.route == Route::Chat).then(|| self.object("chat.completion.chunk", "delta", role, None));
        let rest = stream::poll_fn(move |context| outputs.poll_recv(context)).flat_map(move |output| {
            stream::iter(match output {
                Output::Started { .. } => Vec::new(),
                Output::Text(text) => vec![self.chunk(&text, None).to_string()],
                Output::Ended(Ok(finish)) => self.closing(&finish, include_usage),
                Output::Ended(Err(error)) => vec![json!({"error": error.detail}).to_string()],
            })
        });
        let events = stream::iter(opening.map(|chunk| chunk.to_string())).chain(rest);
        let events = Sse::new(events.map(|data| Ok::<_, Infallible>(Event::default().data(data))));
        Ok((header, [("x-accel-buffering", "no")], events.keep_alive(KeepAlive::new().interval(KEEP_ALIVE)))
            .into_response())
    }

    fn closing(&self, finish: &Finish, include_usage: bool) -> Vec<String> {
        let mut last = self.chunk("", Some(finish.reason));
        last["timings"] = json!(finish.timings);
        let mut events = vec![last.to_string()];
        if include_usage {
            (last["choices"], last["usage"]) = (json!([]), json!(finish.usage));
            events.push(last.to_string());
        }
        events.push(END_OF_STREAM.to_owned());
        events
    }

    fn chunk(&self, text: &str, reason: Option<FinishReason>) -> Value {
        match self.route {
            Route::Chat if text.is_empty() => {
                self.object("chat.completion.chunk", "delta", json!({}), reason)
            }
            Route::Chat => self.object("chat.completion.chunk", "delta", json!({"content": text}), reason),
            Route::Completion => self.object("text_completion", "text", json!(text), reason),
        }
    }

    /// An object of the given kind, whose one choice has `content` under `key`.
    fn object(&self, kind: &str, key: &str, content: Value, reason: Option<FinishReason>) -> Value {
        let mut object = self.common.clone();
        object["object"] = json!(kind);
        object["choices"] = json!([{"index": 0, key: content, "logprobs": null, "finish_reason": reason}]);
        object
    }
}
