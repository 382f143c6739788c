//! The routes that describe models, and those that would change them.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use numaserve_protocol::{Loaded, ModelKind};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::events::timestamp;
use crate::api::Api;
use crate::api::intake::{Incoming, find_model};
use crate::caller::Caller;
use crate::dispatch::pool::Pool;
use crate::error::ApiError;

/// Clients turn features on by this, so it is the version of Ollama whose API this follows.
const API_VERSION: &str = "0.12.0";
/// When a model leaves is not known beforehand.
const NEVER: &str = "9999-01-01T00:00:00Z";

pub(in crate::api) async fn version() -> Json<Value> {
    Json(json!({"version": API_VERSION, "numaserve": env!("CARGO_PKG_VERSION")}))
}

pub(in crate::api) async fn models(
    State(api): State<Arc<Api>>,
    Extension(caller): Extension<Caller>,
) -> Json<Value> {
    let entry = |pool: &Arc<Pool>| entry(&api, pool, &pool.loaded().unwrap_or_default());
    Json(json!({"models": Value::from_iter(api.fleet.open_to(&caller.rights).iter().map(entry))}))
}

pub(in crate::api) async fn loaded_models(
    State(api): State<Arc<Api>>,
    Extension(caller): Extension<Caller>,
) -> Json<Value> {
    let entry = |pool: &Arc<Pool>| {
        let loaded = pool.loaded().filter(|_| pool.snapshot().is_loaded())?;
        let mut entry = entry(&api, pool, &loaded);
        (entry["expires_at"], entry["size_vram"]) = (NEVER.into(), 0.into());
        entry["context_length"] = loaded.context.into();
        Some(entry)
    };
    Json(json!({"models": Value::from_iter(api.fleet.open_to(&caller.rights).iter().filter_map(entry))}))
}

pub(in crate::api) async fn show(incoming: Incoming) -> Result<Json<Value>, ApiError> {
    // Older clients call the model `name`.
    let (pool, name) = incoming.read(|fields| fields.take::<String>("name", "a string"))?;
    let pool = name.map_or(Ok(pool), |name| find_model(&incoming.api, &incoming.caller, Some(&name)))?;
    let loaded = pool.loaded().ok_or_else(ApiError::not_ready)?;
    let Loaded { architecture, context, width, kind, .. } = &*loaded;
    let capabilities = [
        ("completion", *kind == ModelKind::Chat),
        ("embedding", *kind == ModelKind::Embedding),
        ("tools", loaded.tool_mode != "none"),
        ("thinking", loaded.reasons),
        ("vision", loaded.sees),
        ("insert", loaded.fills_in),
    ];
    Ok(Json(json!({
        "modified_at": started(&incoming.api),
        "details": details(&loaded),
        "capabilities": Value::from_iter(capabilities.iter().filter(|(_, has)| *has).map(|(name, _)| *name)),
        "parameters": format!("num_ctx {context}"),
        "template": "",
        "model_info": {
            "general.architecture": architecture,
            format!("{architecture}.context_length"): context,
            format!("{architecture}.embedding_length"): width,
        },
    })))
}

pub(in crate::api) async fn refuse_change() -> ApiError {
    let message = "models are not changed through the API here; on the server, `numaserve pull MODEL` downloads \
                   one, a `[[model]]` table in the config serves it, and `numaserve models` updates or removes it";
    ApiError::client(StatusCode::BAD_REQUEST, message).with_code("unsupported_route")
}

fn entry(api: &Api, pool: &Pool, loaded: &Loaded) -> Value {
    let (model, size) = (pool.model(), loaded.file_bytes);
    json!({
        "name": model.id(),
        "model": model.id(),
        "modified_at": started(api),
        "size": size,
        // Clients only tell models apart by it.
        "digest": format!("{:x}", Sha256::digest(format!("{} {size}", model.id()))),
        "details": details(loaded),
    })
}

fn details(Loaded { architecture, .. }: &Loaded) -> Value {
    json!({
        "format": "gguf",
        "family": architecture,
        "families": [architecture],
        "parent_model": "",
        "parameter_size": "",
        "quantization_level": "",
    })
}

fn started(api: &Api) -> String {
    timestamp(UNIX_EPOCH + Duration::from_secs(api.started_unix_seconds))
}
