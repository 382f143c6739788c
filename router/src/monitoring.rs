//! The routes for probes and operators. The router answers them alone, however busy the workers are.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::App;
use crate::error::ApiError;

pub(crate) async fn health() -> Json<Value> {
    Json(json!({"status": "ok"}))
}

pub(crate) async fn ready(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    if app.fleet.snapshot().replicas.iter().any(|(state, _)| state.can_serve()) {
        Ok(health().await)
    } else {
        Err(ApiError::not_ready())
    }
}

pub(crate) async fn status(State(app): State<Arc<App>>) -> Json<Value> {
    let snapshot = app.fleet.snapshot();
    let replicas = snapshot.replicas.iter().enumerate().map(|(id, (state, replica))| {
        let serving = replica.serving.as_ref();
        json!({
            "id": id,
            "model": app.settings.model_names[0],
            "nodes": replica.placement.nodes,
            "cpus": replica.placement.cpus,
            "pid": replica.pid,
            "state": state.name(),
            "kernels": serving.map(|serving| &serving.loaded.kernels),
            "context": serving.map(|serving| serving.loaded.context),
            "memory_bound": serving.map(|serving| serving.memory_bound),
            "local_memory_ratio": serving.and_then(|serving| serving.local_memory_ratio),
        })
    });
    Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "waiting": snapshot.waiting,
        "replicas": replicas.collect::<Vec<_>>(),
    }))
}

pub(crate) async fn metrics(State(app): State<Arc<App>>) -> impl IntoResponse {
    ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], app.fleet.metrics.render(&app.fleet.snapshot()))
}
