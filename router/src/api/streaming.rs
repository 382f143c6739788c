//! What every dialect's stream of events has in common.

use std::convert::Infallible;
use std::time::Duration;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};

use crate::dispatch::run::{Output, Outputs};
use crate::error::ApiError;

pub(crate) const REPLICA_HEADER: &str = "x-numaserve-replica";
/// Well inside the 60 s that proxies allow a silent connection.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// Headers commit to status 200, so they wait for a replica and its model for as long as a proxy safely can.
pub(crate) async fn wait_for_replica(outputs: &mut Outputs) -> Result<Option<(usize, Box<str>)>, ApiError> {
    match tokio::time::timeout(KEEP_ALIVE, outputs.recv()).await {
        Ok(Some(Output::Started { replica, model })) => Ok(Some((replica, model))),
        Ok(Some(Output::Ended(Err(error)))) => Err(error),
        Ok(_) => Err(ApiError::worker_failed()),
        Err(_still_waiting) => Ok(None),
    }
}

pub(crate) fn respond(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    let events = Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::new().interval(KEEP_ALIVE));
    ([("x-accel-buffering", "no")], events).into_response()
}
