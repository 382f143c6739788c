//! The OpenAI dialect.

mod choice;
mod json_text;
mod logprobs;
mod request;
mod response;
mod retrieval;
mod tokens;

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use numaserve_protocol::{ErrorDetail, Generation};
use serde_json::{Value, json};

pub(crate) use super::fields::Fields;
use super::fields::shortened;
pub(crate) use super::hazards::hazard_in;
use crate::dispatch::pool::Pool;
use crate::dispatch::run::Submission;
use crate::error::ApiError;
use crate::http::body::Body;
use crate::http::keys::Caller;
use crate::{App, RequestId, dispatch::run};
pub(crate) use request::{MOST_MESSAGES, MOST_SCHEMA_BYTES, MOST_TOOLS};
use response::Reply;
pub(crate) use retrieval::{embeddings, rerank};
pub(crate) use tokens::{detokenize, tokenize};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    Chat,
    Completion,
}

pub(crate) async fn chat_completions(
    State(app): State<Arc<App>>,
    Extension(id): Extension<RequestId>,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> Result<Response, ApiError> {
    answer(&app, id, caller, Route::Chat, body).await
}

pub(crate) async fn completions(
    State(app): State<Arc<App>>,
    Extension(id): Extension<RequestId>,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> Result<Response, ApiError> {
    answer(&app, id, caller, Route::Completion, body).await
}

pub(crate) async fn models(State(app): State<Arc<App>>) -> Json<Value> {
    let models: Vec<_> = app.fleet.pools.iter().map(|pool| describe(&app, pool)).collect();
    Json(json!({"object": "list", "data": models}))
}

pub(crate) async fn model(
    State(app): State<Arc<App>>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|rejection| ApiError::invalid("model", rejection.body_text()))?;
    Ok(Json(describe(&app, find_model(&app, Some(&id))?)))
}

fn describe(app: &App, pool: &Pool) -> Value {
    json!({"id": pool.model().id(), "object": "model", "created": app.started_unix_seconds, "owned_by": "numaserve"})
}

pub(crate) async fn description() -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], include_str!("../../../openapi.json"))
}

async fn answer(
    app: &App,
    id: RequestId,
    caller: Caller,
    route: Route,
    body: Body,
) -> Result<Response, ApiError> {
    let request = body.0.and_then(|body| Ok((request::parse(route, &body.bytes)?, body.bytes.len())));
    let (pool, request, bytes) = request
        .and_then(|(request, bytes)| Ok((find_model(app, request.model.as_deref())?, request, bytes)))
        .inspect_err(|error| app.fleet.without_model.turned_away(&id, caller.key_name.as_deref(), error))?;
    let reply = Reply::new(route, &id, pool.model().id(), request.generation.choices(), request.echo);
    let submission = Submission { id, caller, request: request.generation, bytes };
    let stop_grace = app.settings().stop_grace;
    reply.deliver(request.delivery, run::submit(pool, stop_grace, submission)).await
}

/// Gives the model that a chat request names, and what it asks of it.
pub(crate) fn validate_chat(body: &[u8]) -> Result<(Option<String>, Generation), ApiError> {
    request::parse(Route::Chat, body).map(|request| (request.model, request.generation))
}

pub(crate) fn find_model<'a>(app: &'a App, asked: Option<&str>) -> Result<&'a Arc<Pool>, ApiError> {
    app.fleet.find(asked).ok_or_else(|| {
        let served: Vec<_> = app.fleet.pools.iter().map(|pool| format!("`{}`", pool.model().id())).collect();
        let asked = shortened(asked.unwrap_or_default());
        let message = format!("the model `{asked}` is not served here; use {}", served.join(" or "));
        let detail = ErrorDetail::invalid(message).with_param("model").with_code("model_not_found");
        ApiError::new(StatusCode::NOT_FOUND, detail)
    })
}
