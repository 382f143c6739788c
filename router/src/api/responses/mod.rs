//! OpenAI's Responses API.

mod conversation;
mod events;
mod input;
mod request;
mod store;
#[cfg(test)]
mod tests;
mod tools;

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde_json::{Value, json};

use super::Api;
use super::block_reply::BlockReply;
use super::intake::Incoming;
use crate::caller::Caller;
use crate::error::ApiError;
pub(super) use store::Store;
use store::TenantStore;

const NOT_STORED: &str = "names no response that is stored for this API key; it may have been deleted, \
                          pushed out by newer ones, or lost in a restart";

pub(super) async fn create(incoming: Incoming) -> Result<Response, ApiError> {
    let store = TenantStore::new(&incoming.api.responses, incoming.caller.tenant.id);
    let body_bytes = incoming.body.as_ref().map_or(0, |body| body.bytes.len());
    let (accepted, writer) = incoming.accept(|fields| request::read(fields, store, body_bytes))?;
    Ok(BlockReply::new(writer).send(accepted.submit()).await)
}

pub(super) async fn retrieve(
    State(api): State<Arc<Api>>,
    Extension(caller): Extension<Caller>,
    id: Result<Path<String>, PathRejection>,
    uri: Uri,
) -> Result<Response, ApiError> {
    let mut query = uri.query().unwrap_or_default().split('&');
    if let Some(pair) = query.find(|pair| !["", "stream=false"].contains(pair)) {
        let name = format!("{:.120}", pair.split_once('=').map_or(pair, |(name, _)| name));
        let message = format!("`{name}` is not supported: a stored response comes whole, as it first did");
        return Err(ApiError::invalid(&name, message));
    }
    let store = TenantStore::new(&api.responses, caller.tenant.id);
    let stored = id.ok().and_then(|Path(id)| store.get(&id)).ok_or_else(not_found)?;
    Ok(([(CONTENT_TYPE, "application/json")], stored.response.clone()).into_response())
}

pub(super) async fn delete(
    State(api): State<Arc<Api>>,
    Extension(caller): Extension<Caller>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let store = TenantStore::new(&api.responses, caller.tenant.id);
    let Path(id) = id.ok().filter(|Path(id)| store.remove(id)).ok_or_else(not_found)?;
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}

fn not_found() -> ApiError {
    ApiError::client(StatusCode::NOT_FOUND, format!("the path {NOT_STORED}")).with_code("response_not_found")
}
