//! OpenAI's chat completions, completions and embeddings, and the routes that other servers have beside them.

mod chunks;
mod completion;
mod json_text;
mod logprobs;
mod request;
mod retrieval;
mod tokens;

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::response::Response;
use axum::{Extension, Json};
use serde_json::{Value, json};

use super::Api;
use super::intake::{Incoming, find_model};
use crate::caller::Caller;
use crate::dispatch::pool::Pool;
use crate::error::ApiError;
use chunks::Chunks;
pub(super) use retrieval::{embeddings, rerank, rerank_v2};
pub(super) use tokens::{detokenize, tokenize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    Chat,
    Completion,
}

pub(super) async fn chat_completions(incoming: Incoming) -> Result<Response, ApiError> {
    answer(Route::Chat, incoming).await
}

pub(super) async fn completions(incoming: Incoming) -> Result<Response, ApiError> {
    answer(Route::Completion, incoming).await
}

async fn answer(route: Route, incoming: Incoming) -> Result<Response, ApiError> {
    let (accepted, options) = incoming.accept(|fields| request::read(route, fields))?;
    let delivery = accepted.submit();
    if delivery.head.is_streamed {
        let chunks = Chunks::new(options, delivery.head.answers);
        return Ok(delivery.streamed(chunks).await);
    }
    Ok(delivery.whole(|head, all| completion::write(head, options, all)).await)
}

pub(super) async fn models(State(api): State<Arc<Api>>, Extension(caller): Extension<Caller>) -> Json<Value> {
    let models: Vec<_> = api.fleet.open_to(&caller.rights).iter().map(|pool| describe(&api, pool)).collect();
    Json(json!({"object": "list", "data": models}))
}

pub(super) async fn model(
    State(api): State<Arc<Api>>,
    Extension(caller): Extension<Caller>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|rejection| ApiError::invalid("model", rejection.body_text()))?;
    Ok(Json(describe(&api, &*find_model(&api, &caller, Some(&id))?)))
}

fn describe(api: &Api, pool: &Pool) -> Value {
    let (model, loaded) = (pool.model(), pool.loaded());
    let loaded = loaded.as_ref();
    json!({
        "id": model.id(),
        "object": "model",
        "created": api.started_unix_seconds,
        "owned_by": "numaserve",
        "aliases": model.names[1..],
        "loaded": pool.snapshot().is_loaded(),
        "kind": loaded.map(|loaded| loaded.kind),
        "context_length": loaded.map(|loaded| loaded.context),
        "abilities": loaded.map(|loaded| json!({
            "tools": loaded.tool_mode != "none",
            "reasoning": loaded.reasons,
            "images": loaded.sees,
            "infill": loaded.fills_in,
        })),
    })
}

/// What a chat completion with this body asks for, which other dialects' tests compare theirs with.
#[cfg(test)]
pub(super) fn chat_request(body: &[u8]) -> numaserve_protocol::Request {
    super::testing::read_body(body, |fields| request::read(Route::Chat, fields)).unwrap().1.0.request
}
