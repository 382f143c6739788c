//! Sends a request's output to its client, whole or as a stream, in the words of any dialect.

use std::convert::Infallible;
use std::time::Duration;

use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use numaserve_protocol::{Output, Summary};

use super::field_names::FieldNames;
use crate::dispatch::run::{Update, Updates};
use crate::error::ApiError;

const REPLICA_HEADER: &str = "x-numaserve-replica";
/// Well inside the 60 s that proxies allow a silent connection.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// What a reply says of itself.
pub(super) struct Head {
    pub request_id: String,
    /// Once the request has a replica, the model that really answers.
    pub model: String,
}

pub(super) trait WholeReply {
    fn add(&mut self, output: Output);
    fn finish(self, head: &Head, summary: &Summary) -> Response;
}

pub(super) trait StreamedReply: Send + 'static {
    type Event: Send;

    fn opening(&mut self, head: &Head) -> Vec<Self::Event>;
    fn events(&mut self, head: &Head, output: Output) -> Vec<Self::Event>;
    fn closing(&mut self, head: &Head, ended: Result<Summary, ApiError>) -> Vec<Self::Event>;
    fn frame(event: Self::Event) -> sse::Event;
}

/// Dropping it cancels the request.
pub(super) struct Delivery {
    updates: Updates,
    head: Head,
    names: FieldNames,
    replica: Option<usize>,
}

enum Step {
    Output(Output),
    Ended(Result<Summary, ApiError>),
}

impl Delivery {
    pub(super) fn new(updates: Updates, head: Head, names: FieldNames) -> Self {
        Self { updates, head, names, replica: None }
    }

    pub(super) async fn whole(mut self, mut reply: impl WholeReply) -> Response {
        let ended = loop {
            match self.next().await {
                None => {}
                Some(Step::Output(output)) => reply.add(output),
                Some(Step::Ended(ended)) => break ended,
            }
        };
        (self.header(), ended.map(|summary| reply.finish(&self.head, &summary))).into_response()
    }

    pub(super) async fn streamed<R: StreamedReply>(mut self, mut reply: R) -> Response {
        // Headers commit to status 200, so they wait for a replica for as long as a proxy safely can.
        if let Ok(Some(Step::Ended(Err(error)))) = tokio::time::timeout(KEEP_ALIVE, self.next()).await {
            return error.into_response();
        }
        let (header, opening) = (self.header(), reply.opening(&self.head));
        let rest = stream::unfold(Some((self, reply)), |state| async {
            let (mut delivery, mut reply) = state?;
            let events = match delivery.next().await {
                None => Vec::new(),
                Some(Step::Output(output)) => reply.events(&delivery.head, output),
                Some(Step::Ended(ended)) => return Some((reply.closing(&delivery.head, ended), None)),
            };
            Some((events, Some((delivery, reply))))
        });
        let events = stream::iter(opening).chain(rest.flat_map(stream::iter));
        let events = Sse::new(events.map(|event| Ok::<_, Infallible>(R::frame(event))));
        let events = events.keep_alive(KeepAlive::new().interval(KEEP_ALIVE));
        (header, [("x-accel-buffering", "no")], events).into_response()
    }

    /// `None` when the request has been given a replica, which comes before any output.
    async fn next(&mut self) -> Option<Step> {
        match self.updates.recv().await.unwrap_or_else(|| Update::Ended(Err(ApiError::worker_failed()))) {
            Update::Started { replica, model } => {
                (self.replica, self.head.model) = (Some(replica), model.into());
                None
            }
            Update::Output(output) => Some(Step::Output(*output)),
            Update::Ended(Ok(summary)) => Some(Step::Ended(Ok(*summary))),
            Update::Ended(Err(error)) => Some(Step::Ended(Err(self.names.reword(error)))),
        }
    }

    fn header(&self) -> Option<[(&'static str, usize); 1]> {
        self.replica.map(|replica| [(REPLICA_HEADER, replica)])
    }
}
