//! Anthropic's Messages API.

mod errors;
mod events;
mod messages;
mod request;
#[cfg(test)]
mod tests;
mod tools;

use axum::Json;
use axum::response::Response;
use numaserve_protocol::{Effort, Request};
use serde_json::{Value, json};

use super::block_reply::BlockReply;
use super::intake::{Accepted, Incoming};
use crate::error::ApiError;
pub(crate) use errors::reshape_errors;
use events::MessageWriter;
use request::Purpose;

pub(super) async fn create(incoming: Incoming) -> Result<Response, ApiError> {
    let (accepted, writer) = accept(incoming, Purpose::Answer)?;
    Ok(BlockReply::new(writer).send(accepted.submit()).await)
}

pub(super) async fn count_tokens(mut incoming: Incoming) -> Result<Json<Value>, ApiError> {
    // It takes no place in a queue, so only this bounds the memory of those that wait.
    let _room = incoming.body.as_mut().ok().and_then(|body| body.take_room());
    let (accepted, _) = accept(incoming, Purpose::Count)?;
    Ok(Json(json!({"input_tokens": accepted.count_tokens().await?})))
}

fn accept(incoming: Incoming, purpose: Purpose) -> Result<(Accepted, MessageWriter), ApiError> {
    let (mut accepted, writer) = incoming.accept(|fields| request::read(fields, purpose))?;
    // In this API an effort permits thinking and does not demand it, so a model that cannot think accepts any.
    let replicas = accepted.pool.snapshot().replicas;
    let mut loaded = replicas.iter().filter_map(|(_, replica)| replica.worker.loaded.as_ref());
    if let Request::Chat(chat, _) = &mut accepted.submission.request
        && !loaded.all(|loaded| loaded.reasons)
    {
        chat.options.reasoning.reasoning_effort.take_if(|effort| *effort > Effort::Minimal);
    }
    Ok((accepted, writer))
}
