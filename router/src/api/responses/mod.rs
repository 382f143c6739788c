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
use numaserve_protocol::ErrorDetail;
use serde_json::{Value, json};

use super::Accepted;
use crate::error::ApiError;
use crate::http::body::Body;
use crate::http::keys::Caller;
use crate::{App, RequestId};
use store::Shelf;
pub(crate) use store::Store;

const NOT_STORED: &str = "names no response that is stored for this API key; it may have been deleted, \
                          pushed out by newer ones, or lost in a restart";

pub(crate) async fn create(
    State(app): State<Arc<App>>,
    Extension(id): Extension<RequestId>,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> Result<Response, ApiError> {
    let shelf = Shelf::new(&app.responses, caller.tenant.id);
    let (accepted, writer) = Accepted::read(&app, id, caller, body, |body| request::translate(body, shelf))?;
    accepted.answer(writer).await
}

pub(crate) async fn retrieve(
    State(app): State<Arc<App>>,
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
    let shelf = Shelf::new(&app.responses, caller.tenant.id);
    let stored = id.ok().and_then(|Path(id)| shelf.get(&id)).ok_or_else(not_found)?;
    Ok(([(CONTENT_TYPE, "application/json")], stored.response.clone()).into_response())
}

pub(crate) async fn delete(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let shelf = Shelf::new(&app.responses, caller.tenant.id);
    let Path(id) = id.ok().filter(|Path(id)| shelf.remove(id)).ok_or_else(not_found)?;
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}

fn not_found() -> ApiError {
    let detail = ErrorDetail::invalid(format!("the path {NOT_STORED}")).with_code("response_not_found");
    ApiError::new(StatusCode::NOT_FOUND, detail)
}
