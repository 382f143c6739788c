//! The APIs that clients speak, with a folder for each dialect.
//!
//! A dialect reads its own format into a `Request`, and writes a worker's output in its own format. It builds on the
//! files beside this one and on `dispatch`, and never on another dialect.

mod anthropic;
mod block_reply;
mod blocks;
mod chat;
mod delivery;
mod field_names;
mod fields;
mod generation;
mod hazards;
mod intake;
mod opaque_reasoning;
mod openai;
mod responses;
#[cfg(test)]
mod testing;

use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::{get, post};

use crate::dispatch::fleet::Fleet;
use crate::http::Port;
pub(crate) use anthropic::reshape_errors;

pub(crate) struct Api {
    pub fleet: Arc<Fleet>,
    pub port: Arc<Port>,
    responses: Arc<responses::Store>,
    started_unix_seconds: u64,
}

impl Api {
    pub(crate) fn new(fleet: Arc<Fleet>, port: Arc<Port>) -> Self {
        Self { fleet, port, responses: Arc::default(), started_unix_seconds: unix_seconds() }
    }
}

/// Their handlers expect a `RequestId` and a `Caller` among the request's extensions.
pub(crate) fn routes() -> Router<Arc<Api>> {
    Router::new()
        .route("/v1/chat/completions", post(openai::chat_completions))
        .route("/v1/completions", post(openai::completions))
        .route("/v1/responses", post(responses::create))
        .route("/v1/responses/{id}", get(responses::retrieve).delete(responses::delete))
        .route("/v1/messages", post(anthropic::create))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/v1/embeddings", post(openai::embeddings))
        .route("/v1/rerank", post(openai::rerank))
        .route("/v1/models", get(openai::models))
        .route("/v1/models/{*id}", get(openai::model))
        .route("/tokenize", post(openai::tokenize))
        .route("/detokenize", post(openai::detokenize))
}

pub(crate) fn description() -> Router<Arc<Api>> {
    let file = async || ([(CONTENT_TYPE, "application/json")], include_str!("../../openapi.json"));
    Router::new().route("/openapi.json", get(file))
}

fn unix_seconds() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
