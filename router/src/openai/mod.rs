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
    body: Body,
) -> Result<Response, ApiError> {
    answer(&app, &id, Route::Chat, body).await
}

pub(crate) async fn completions(
    State(app): State<Arc<App>>,
    Extension(id): Extension<RequestId>,
    body: Body,
) -> Result<Response, ApiError> {
    answer(&app, &id, Route::Completion, body).await
}

pub(crate) async fn models(State(app): State<Arc<App>>) -> Json<Value> {
    let (id, created) = (&app.settings.model_names[0], app.started_unix_seconds);
    Json(
        json!({"object": "list", "data": [{"id": id, "object": "model", "created": created, "owned_by": "numaserve"}]}),
    )
}

async fn answer(app: &Arc<App>, id: &RequestId, route: Route, body: Body) -> Result<Response, ApiError> {
    let submit = async {
        let request = request::parse(route, &body.map_err(unreadable_body)?)?;
        check_model(app, request.model.as_deref())?;
        Ok((request.delivery, generation::submit(app, id, request.generation).await?))
    };
    let (delivery, outputs) =
        submit.await.inspect_err(|error: &ApiError| app.fleet.metrics.count(error.outcome()))?;
    Reply::new(route, id, &app.settings.model_names[0]).deliver(delivery, outputs).await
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

fn check_model(app: &App, asked: Option<&str>) -> Result<(), ApiError> {
    let names = &app.settings.model_names;
    match asked {
        Some(asked) if !names.iter().any(|name| name.eq_ignore_ascii_case(asked)) => {
            let message = format!("the model `{}` is not served here; use `{}`", shortened(asked), names[0]);
            let detail = ErrorDetail::invalid(message).with_param("model").with_code("model_not_found");
            Err(ApiError::new(StatusCode::NOT_FOUND, detail))
        }
        _ => Ok(()),
    }
}
