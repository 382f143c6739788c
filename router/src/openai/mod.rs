//! The OpenAI dialect.

mod choice;
mod fields;
mod request;
mod response;
mod tokens;

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::rejection::{BytesRejection, PathRejection};
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use numaserve_protocol::ErrorDetail;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::generation::Submission;
use crate::keys::Caller;
use crate::pool::Pool;
use crate::{App, MOST_BODY_BYTES, RequestId, generation};
use fields::shortened;
use response::Reply;
pub(crate) use tokens::{detokenize, tokenize};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    Chat,
    Completion,
}

type Body = Result<Bytes, BytesRejection>;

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
    json!({"id": pool.names[0], "object": "model", "created": app.started_unix_seconds, "owned_by": "numaserve"})
}

pub(crate) async fn description() -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], include_str!("../../openapi.json"))
}

async fn answer(
    app: &App,
    id: RequestId,
    caller: Caller,
    route: Route,
    body: Body,
) -> Result<Response, ApiError> {
    let bytes = body.as_ref().map_or(0, Bytes::len);
    let request = body.map_err(unreadable_body).and_then(|body| request::parse(route, &body));
    let (pool, request) = request
        .and_then(|request| Ok((find_model(app, request.model.as_deref())?, request)))
        .inspect_err(|error| app.fleet.requests_without_model.count(error.outcome()))?;
    let reply = Reply::new(route, &id, &pool.names[0], request.generation.choices(), request.echo);
    let submission = Submission { id, caller, request: request.generation, bytes };
    let outputs = generation::submit(pool, &app.settings, submission).await;
    let outputs = outputs.inspect_err(|error| pool.metrics.requests.count(error.outcome()))?;
    reply.deliver(request.delivery, outputs).await
}

fn unreadable_body(rejection: BytesRejection) -> ApiError {
    let message = match rejection.status() {
        StatusCode::PAYLOAD_TOO_LARGE => {
            format!("the request is over the limit of {} MiB", MOST_BODY_BYTES >> 20)
        }
        _ => rejection.body_text(),
    };
    ApiError::new(rejection.status(), ErrorDetail::invalid(message))
}

fn find_model<'a>(app: &'a App, asked: Option<&str>) -> Result<&'a Arc<Pool>, ApiError> {
    app.fleet.find(asked).ok_or_else(|| {
        let served: Vec<_> = app.fleet.pools.iter().map(|pool| format!("`{}`", pool.names[0])).collect();
        let asked = shortened(asked.unwrap_or_default());
        let message = format!("the model `{asked}` is not served here; use {}", served.join(" or "));
        let detail = ErrorDetail::invalid(message).with_param("model").with_code("model_not_found");
        ApiError::new(StatusCode::NOT_FOUND, detail)
    })
}
