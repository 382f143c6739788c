//! Errors in Anthropic's shape.

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_LENGTH;
use axum::middleware::Next;
use axum::response::Response;
use numaserve_protocol::{ErrorDetail, REQUEST_ID_HEADER};
use serde_json::{Value, json};

/// Outermost, so that it also sees what is refused before any handler: a key, an origin, a connection.
pub(crate) async fn reshape_errors(request: Request, next: Next) -> Response {
    let is_ours = request.uri().path().starts_with("/v1/messages");
    let mut response = next.run(request).await;
    let Some(id) = response.headers().get(REQUEST_ID_HEADER).filter(|_| is_ours).cloned() else {
        return response;
    };
    if let Some(detail) = response.extensions_mut().remove::<ErrorDetail>() {
        let body = error_body(response.status(), &detail, id.to_str().unwrap_or_default());
        *response.body_mut() = body.to_string().into();
        response.headers_mut().remove(CONTENT_LENGTH);
    }
    response.headers_mut().insert("request-id", id);
    response
}

pub(super) fn error_body(status: StatusCode, detail: &ErrorDetail, request_id: &str) -> Value {
    let kind = match status {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
        StatusCode::REQUEST_TIMEOUT | StatusCode::GATEWAY_TIMEOUT => "timeout_error",
        _ if status.is_client_error() => "invalid_request_error",
        _ => "api_error",
    };
    let ErrorDetail { message, param, code, .. } = detail;
    let message = match code.as_deref() {
        // Clients know by these words that they must shorten the conversation.
        Some("context_length_exceeded") => format!("prompt is too long: {message}"),
        _ => message.clone(),
    };
    let error = json!({"type": kind, "message": message, "param": param, "code": code});
    json!({"type": "error", "error": error, "request_id": request_id})
}
