//! Why a request failed, in the fields that OpenAI's errors have.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    #[serde(rename = "invalid_request_error")]
    InvalidRequest,
    #[serde(rename = "rate_limit_error")]
    RateLimit,
    #[serde(rename = "server_error")]
    Server,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ErrorDetail {
    pub message: String,
    #[serde(rename = "type")]
    pub kind: ErrorKind,
    /// The field that is at fault, by its name in a chat completion. Other dialects put their own in its place.
    pub param: Option<String>,
    pub code: Option<String>,
}

impl ErrorDetail {
    /// The request is at fault.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self { message: message.into(), kind: ErrorKind::InvalidRequest, param: None, code: None }
    }

    /// The server is at fault.
    pub fn server(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Server, ..Self::invalid(message) }
    }

    pub fn with_param(self, param: impl Into<String>) -> Self {
        Self { param: Some(param.into()), ..self }
    }

    pub fn with_code(self, code: &str) -> Self {
        Self { code: Some(code.into()), ..self }
    }
}
