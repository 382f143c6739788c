//! Errors as clients see them.

use std::fmt::Display;
use std::time::Duration;

use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use numaserve_protocol::{ErrorDetail, ErrorKind};
use serde_json::json;

pub(crate) const CONTEXT_OVERFLOW: &str = "context_length_exceeded";

#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    pub status: StatusCode,
    pub detail: Box<ErrorDetail>,
    retry_after_seconds: Option<u64>,
    /// The SDKs repeat a 5xx unless told not to.
    is_final: bool,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, mut detail: ErrorDetail) -> Self {
        if detail.code.as_deref() == Some(CONTEXT_OVERFLOW) {
            // Clients know by these words that they must shorten the conversation.
            detail.message.insert_str(0, "prompt is too long: ");
        }
        Self { status, detail: Box::new(detail), retry_after_seconds: None, is_final: false }
    }

    /// The request is at fault.
    pub(crate) fn client(status: StatusCode, message: impl Into<String>) -> Self {
        Self::new(status, ErrorDetail::invalid(message))
    }

    /// The server is at fault.
    pub(crate) fn server(status: StatusCode, message: impl Into<String>) -> Self {
        Self::new(status, ErrorDetail::server(message))
    }

    pub(crate) fn with_param(mut self, param: &str) -> Self {
        self.detail.param = Some(param.into());
        self
    }

    pub(crate) fn with_code(mut self, code: &str) -> Self {
        self.detail.code = Some(code.into());
        self
    }

    pub(crate) fn invalid(param: &str, message: impl Into<String>) -> Self {
        Self::client(StatusCode::BAD_REQUEST, message).with_param(param)
    }

    /// An error whose message is the field's path and then `complaint`.
    pub(crate) fn in_field(path: &str, complaint: impl Display) -> Self {
        Self::invalid(path, format!("`{path}` {complaint}"))
    }

    pub(crate) fn overloaded(code: &str, message: &str, retry_after: Duration) -> Self {
        let detail = ErrorDetail { kind: ErrorKind::RateLimit, ..ErrorDetail::server(message) };
        Self::new(StatusCode::TOO_MANY_REQUESTS, detail.with_code(code)).retry_after(retry_after)
    }

    pub(crate) fn not_ready() -> Self {
        let message = "no replica is ready: they are loading or down; see /status";
        Self::server(StatusCode::SERVICE_UNAVAILABLE, message)
            .with_code("not_ready")
            .retry_after(Duration::from_secs(2))
    }

    pub(crate) fn load_failed() -> Self {
        let message = "the model could not be loaded; the server's log says why";
        Self::server(StatusCode::SERVICE_UNAVAILABLE, message)
            .with_code("load_failed")
            .retry_after(Duration::from_secs(10))
    }

    pub(crate) fn draining() -> Self {
        let message = "the server is finishing its requests, and will then stop";
        Self::server(StatusCode::SERVICE_UNAVAILABLE, message).with_code("draining")
    }

    pub(crate) fn too_many_connections() -> Self {
        let message = "the server has too many open connections; try again later";
        Self::overloaded("too_many_connections", message, Duration::ZERO)
    }

    pub(crate) fn too_many_bodies() -> Self {
        let message = "the server is receiving too many large requests at once; try again later";
        Self::overloaded("too_many_bodies", message, Duration::ZERO)
    }

    pub(crate) fn worker_failed() -> Self {
        let message = "the replica stopped while it had this request; send it again";
        Self::server(StatusCode::BAD_GATEWAY, message).with_code("replica_failed")
    }

    pub(crate) fn killed_two_workers() -> Self {
        let message =
            "two replicas stopped while they had this request, which may be the cause; do not send it again";
        Self { is_final: true, ..Self::server(StatusCode::BAD_GATEWAY, message).with_code("replica_failed") }
    }

    /// The SDKs ignore, or give up on, a wait of more than a minute.
    fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after_seconds: Some((wait.as_secs() + 1).min(60)), ..self }
    }

    /// Safe to log, because a code never holds a client's text.
    pub(crate) fn code(&self) -> Option<&str> {
        self.detail.code.as_deref()
    }

    pub(crate) fn says_to_try_later(&self) -> bool {
        self.retry_after_seconds.is_some()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let retry_after = self.retry_after_seconds.map(|seconds| [(RETRY_AFTER, seconds)]);
        let is_final = self.is_final.then_some([("x-should-retry", "false")]);
        // For a dialect whose errors have another shape.
        let detail = Extension(ErrorDetail::clone(&self.detail));
        (self.status, retry_after, is_final, detail, Json(json!({"error": self.detail}))).into_response()
    }
}
