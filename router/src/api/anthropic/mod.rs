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
use serde_json::{Value, json};

use super::block_reply::BlockReply;
use super::intake::Incoming;
use crate::error::ApiError;
pub(super) use errors::reshape_error;
use request::Purpose;

pub(super) async fn create(incoming: Incoming) -> Result<Response, ApiError> {
    let allowed_tokens = incoming.caller.rights.max_tokens;
    let (accepted, mut writer) = incoming.accept(|fields| request::read(fields, Purpose::Answer))?;
    writer.max_tokens = writer.max_tokens.into_iter().chain(allowed_tokens).min();
    Ok(BlockReply::new(writer).send(accepted.submit()).await)
}

pub(super) async fn count_tokens(mut incoming: Incoming) -> Result<Json<Value>, ApiError> {
    // It takes no place in a queue, so only this bounds the memory of those that wait.
    let _room = incoming.body.as_mut().ok().and_then(|body| body.take_room());
    let (accepted, _) = incoming.accept(|fields| request::read(fields, Purpose::Count))?;
    Ok(Json(json!({"input_tokens": accepted.count_tokens().await?})))
}
