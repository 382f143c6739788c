//! Sends a request's outputs as one object, or as a stream of named events.

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::Value;

use super::blocks::{Answer, Change};
use super::field_names::FieldNames;
use crate::api::streaming::{self, REPLICA_HEADER};
use crate::dispatch::run::{Finish, Output, Outputs};
use crate::error::ApiError;

/// How a dialect words an answer. An event is named by its `type`.
pub(super) trait BlockWriter: Send + 'static {
    fn opening(&mut self, answer: &Answer) -> Vec<Value>;
    fn change(&mut self, answer: &Answer, index: usize, change: Change) -> Vec<Value>;
    /// Called once, for a stream too.
    fn whole(&mut self, answer: &Answer, finish: &Finish) -> Value;
    fn closing(&mut self, whole: Value) -> Vec<Value>;
    fn failure(&mut self, answer: &Answer, error: &ApiError) -> Vec<Value>;
}

pub(super) struct Reply<V> {
    writer: V,
    answer: Answer,
    origins: FieldNames,
}

impl<V: BlockWriter> Reply<V> {
    pub(super) fn new(writer: V, request_id: &str, model: &str, origins: FieldNames) -> Self {
        Self { writer, answer: Answer::new(request_id, model), origins }
    }

    pub(super) async fn whole(mut self, mut outputs: Outputs) -> Response {
        let mut header = None;
        let ended = loop {
            match outputs.recv().await {
                Some(Output::Started { replica, model }) => header = Some(self.start(replica, model)),
                Some(Output::Piece(piece)) => drop(self.answer.add(*piece)),
                Some(Output::Ended(ended)) => break ended,
                None => break Err(ApiError::worker_failed()),
            }
        };
        let body = ended.map(|finish| {
            self.answer.end(finish.reason);
            Json(self.writer.whole(&self.answer, &finish))
        });
        (header, body.map_err(|error| self.origins.reword(error))).into_response()
    }

    pub(super) async fn streamed(mut self, mut outputs: Outputs) -> Result<Response, ApiError> {
        let started = streaming::wait_for_replica(&mut outputs).await;
        let started = started.map_err(|error| self.origins.reword(error))?;
        let header = started.map(|(replica, model)| self.start(replica, model));
        let opening = stream::iter(self.opening());
        let rest = stream::poll_fn(move |context| outputs.poll_recv(context))
            .flat_map(move |output| stream::iter(self.events(output)));
        let named = |event: Value| {
            Event::default()
                .event(event["type"].as_str().expect("an event has a type"))
                .data(event.to_string())
        };
        Ok((header, streaming::respond(opening.chain(rest).map(named))).into_response())
    }

    /// Names the model that really answers, and gives the header that names its replica.
    fn start(&mut self, replica: usize, model: Box<str>) -> [(&'static str, usize); 1] {
        self.answer.model = model.into();
        [(REPLICA_HEADER, replica)]
    }

    pub(super) fn opening(&mut self) -> Vec<Value> {
        self.writer.opening(&self.answer)
    }

    pub(super) fn events(&mut self, output: Output) -> Vec<Value> {
        match output {
            Output::Started { replica, model } => {
                self.start(replica, model);
                Vec::new()
            }
            Output::Piece(piece) => {
                let changes = self.answer.add(*piece);
                self.describe(changes)
            }
            Output::Ended(Ok(finish)) => {
                let changes = self.answer.end(finish.reason);
                let mut events = self.describe(changes);
                let whole = self.writer.whole(&self.answer, &finish);
                events.extend(self.writer.closing(whole));
                events
            }
            Output::Ended(Err(error)) => self.writer.failure(&self.answer, &self.origins.reword(error)),
        }
    }

    fn describe(&mut self, changes: Vec<(usize, Change)>) -> Vec<Value> {
        changes
            .into_iter()
            .flat_map(|(index, change)| self.writer.change(&self.answer, index, change))
            .collect()
    }
}
