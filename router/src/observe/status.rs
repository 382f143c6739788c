//! The routes for probes and operators. The router answers them alone, however busy the workers are.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use serde_json::{Value, json};

use crate::dispatch::replica::Replica;
use crate::dispatch::request::{Activity, Progress};
use crate::dispatch::scheduler::ReplicaState;
use crate::error::ApiError;
use crate::observe::metrics::render;
use crate::observe::{Observer, Viewer};

pub(crate) async fn health() -> Json<Value> {
    Json(json!({"status": "ok"}))
}

pub(crate) async fn ready(State(observer): State<Arc<Observer>>) -> Result<Json<Value>, ApiError> {
    if observer.is_draining() {
        Err(ApiError::draining())
    } else if observer.fleet.is_ready() {
        Ok(health().await)
    } else {
        Err(ApiError::not_ready())
    }
}

pub(crate) async fn status(
    State(observer): State<Arc<Observer>>,
    Extension(viewer): Extension<Viewer>,
) -> Json<Value> {
    Json(describe(&observer, viewer))
}

pub(crate) fn describe(observer: &Observer, viewer: Viewer) -> Value {
    let pools = observer.fleet.snapshots();
    let replicas = pools
        .iter()
        .flat_map(|pool| &pool.replicas)
        .map(|(state, replica)| describe_replica(*state, replica));
    let mut requests = Vec::new();
    for pool in observer.fleet.offered() {
        let model = pool.model();
        requests.extend(
            pool.requests().iter().filter_map(|request| describe_request(model.id(), request, viewer)),
        );
    }
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "draining": observer.is_draining(),
        "waiting": pools.iter().map(|pool| pool.waiting).sum::<usize>(),
        "replicas": replicas.collect::<Vec<_>>(),
        "requests": requests,
    })
}

fn describe_request(model: &str, request: &Activity, viewer: Viewer) -> Option<Value> {
    let Progress { prompt_tokens, run } = *request.progress();
    (run.is_some() || viewer == Viewer::Admin).then(|| {
        json!({
            "key": request.key_name.as_ref().filter(|_| viewer == Viewer::Admin),
            "model": model,
            "state": if run.is_some() { "running" } else { "waiting" },
            "replica": run.map(|run| run.replica),
            "age_seconds": request.arrived.elapsed().as_secs_f64(),
            "prompt_tokens": prompt_tokens,
            "prefilled_tokens": run.map_or(0, |run| run.prefilled_tokens()),
            "generated_tokens": run.map_or(0, |run| run.generated_tokens()),
        })
    })
}

fn describe_replica(
    state: ReplicaState,
    Replica { seat, failures, last_failure, last_load_failed, worker, .. }: &Replica,
) -> Value {
    let (loaded, proof) = (worker.loaded.as_ref(), worker.proof.as_ref());
    json!({
        "id": seat.id,
        "model": seat.model,
        "source": seat.source,
        "sockets": seat.sockets,
        "nodes": seat.nodes,
        "cpus": seat.cpus,
        "prefill_threads": seat.prefill_threads,
        "decode_threads": seat.decode_threads,
        "pid": worker.pid,
        "state": state.name(),
        "lending_to": worker.lending_to,
        "failures": failures,
        "last_failure": last_failure.map(|(cause, _)| cause),
        "last_failure_age_seconds": last_failure.map(|(_, time)| time.elapsed().as_secs_f64()),
        "last_load_failed": last_load_failed,
        "sees_images": loaded.map(|loaded| loaded.sees),
        "kernels": loaded.map(|loaded| &loaded.kernels),
        "streaming": loaded.map(|loaded| &loaded.streaming),
        "speculation": loaded.map(|loaded| &loaded.speculation),
        "context": loaded.map(|loaded| loaded.context),
        "batch_tokens": loaded.map(|loaded| loaded.batch_tokens),
        "tool_mode": loaded.map(|loaded| &loaded.tool_mode),
        "reasoning": loaded.map(|loaded| loaded.reasons),
        "prompt_cache_bytes": worker.cache_bytes,
        "cpus_bound": proof.map(|proof| proof.cpus_bound),
        "memory_bound": proof.map(|proof| proof.memory_bound),
        "memory_policy": proof.map(|proof| &proof.memory_policy),
        "local_memory_ratio": proof.map(|proof| proof.local_memory_ratio),
        "huge_page_ratio": proof.map(|proof| proof.huge_page_ratio),
        "locked_memory_ratio": proof.map(|proof| proof.locked_memory_ratio),
        "resident_bytes": proof.map(|proof| proof.resident_bytes),
        "swapped_bytes": proof.map(|proof| proof.swapped_bytes),
        "mailbox_bytes": proof.map(|proof| proof.mailbox_bytes),
        "shares": proof.map(|proof| &proof.shares),
        "placement_problems": proof.map(|proof| &proof.problems),
    })
}

pub(crate) async fn metrics(
    State(observer): State<Arc<Observer>>,
    Extension(viewer): Extension<Viewer>,
) -> impl IntoResponse {
    ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], render(&observer, viewer))
}
