//! Receives a request's body, within limits of size, time and the memory of all bodies together.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::OwnedSemaphorePermit;

use super::Port;
use crate::error::ApiError;

pub(crate) const MOST_BYTES: usize = numaserve_protocol::MOST_REQUEST_BYTES;
pub(crate) const MOST_BYTES_ARRIVING: usize = 512 << 20;
/// Once the port has closed, for a request that is still on its way.
pub(crate) const TIME_TO_FINISH_SENDING: Duration = Duration::from_secs(3);

pub(crate) struct Received {
    pub bytes: Vec<u8>,
    room: OwnedSemaphorePermit,
}

impl Received {
    /// Keeps the body counted after it is dropped.
    pub(crate) fn take_room(&mut self) -> Option<OwnedSemaphorePermit> {
        self.room.split(self.room.num_permits())
    }
}

pub(crate) async fn receive(body: Body, port: &Port) -> Result<Received, ApiError> {
    let limit = port.settings().client_timeout;
    let closing = async {
        drop(port.is_closed.subscribe().wait_for(|&is_closed| is_closed).await);
        tokio::time::sleep(TIME_TO_FINISH_SENDING).await;
    };
    let received = tokio::select! {
        biased;
        received = tokio::time::timeout(limit, read_within_room(body, port)) => received,
        () = Box::pin(closing) => Ok(Err(ApiError::draining())),
    };
    received.unwrap_or_else(|_| {
        let message = format!("the request's body did not arrive within the limit of {limit:?}");
        Err(ApiError::client(StatusCode::REQUEST_TIMEOUT, message))
    })
}

async fn read_within_room(body: Body, port: &Port) -> Result<Received, ApiError> {
    let take_room = |bytes: usize| {
        let permits = u32::try_from(bytes).unwrap_or(u32::MAX);
        Arc::clone(&port.body_room).try_acquire_many_owned(permits).map_err(|_| ApiError::too_many_bodies())
    };
    let too_large = || {
        let message = format!("the request is over the limit of {} MiB", MOST_BYTES >> 20);
        ApiError::client(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    if body.size_hint().lower() > MOST_BYTES as u64 {
        return Err(too_large());
    }
    let (mut received, mut pieces) =
        (Received { bytes: Vec::new(), room: take_room(0)? }, body.into_data_stream());
    while let Some(piece) = pieces.next().await {
        let piece = piece.map_err(|error| {
            let message = format!("the request's body broke off: {error}");
            ApiError::client(StatusCode::BAD_REQUEST, message)
        })?;
        if received.bytes.len() + piece.len() > MOST_BYTES {
            return Err(too_large());
        }
        received.room.merge(take_room(piece.len())?);
        received.bytes.extend_from_slice(&piece);
    }
    Ok(received)
}
