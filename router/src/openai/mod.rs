//! The OpenAI dialect.

mod fields;
mod request;
mod response;

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use axum::http::StatusCode;
use axum::response::Response;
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
    let created = app.started_unix_seconds;
    let model = |id: &str| json!({"id": id, "object": "model", "created": created, "owned_by": "numaserve"});
    let models: Vec<_> = app.fleet.pools.iter().map(|pool| model(&pool.names[0])).collect();
    Json(json!({"object": "list", "data": models}))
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
    let reply = Reply::new(route, &id, &pool.names[0]);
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
