//! Anthropic's Messages API.

mod errors;
mod events;
mod messages;
mod request;
#[cfg(test)]
mod tests;
mod tools;

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use axum::{Extension, Json};
use numaserve_protocol::Effort;
use serde_json::{Value, json};

use super::Accepted;
use crate::dispatch::pool::Checkers;
use crate::dispatch::run::{WorkerFailures, check};
use crate::dispatch::worker::Worker;
use crate::error::ApiError;
use crate::http::body::Body;
use crate::http::keys::Caller;
use crate::{App, RequestId};
pub(crate) use errors::reshape;
use events::MessageWriter;
use request::Purpose;

pub(crate) async fn create(
    State(app): State<Arc<App>>,
    Extension(id): Extension<RequestId>,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> Result<Response, ApiError> {
    let (accepted, writer) = accept(&app, id, caller, body, Purpose::Answer)?;
    accepted.answer(writer).await
}

pub(crate) async fn count_tokens(
    State(app): State<Arc<App>>,
    Extension(id): Extension<RequestId>,
    Extension(caller): Extension<Caller>,
    mut body: Body,
) -> Result<Json<Value>, ApiError> {
    // It takes no place in a queue, so only this bounds the memory of those that wait.
    let _room = body.0.as_mut().ok().and_then(|body| body.take_room());
    let (Accepted { pool, id, caller, request, .. }, _) = accept(&app, id, caller, body, Purpose::Count)?;
    let (id, generation) = (id.0.as_str(), &request.generation);
    let ask = |worker: Worker| async move { worker.prepare(id, generation).await };
    let prepared =
        check::read(pool, Checkers::new(pool, caller.tenant), &mut WorkerFailures::default(), ask).await;
    let prepared = prepared.map_err(|error| request.origins.reword(error))?;
    Ok(Json(json!({"input_tokens": prepared.prompt.tokens.len()})))
}

fn accept(
    app: &App,
    id: RequestId,
    caller: Caller,
    body: Body,
    purpose: Purpose,
) -> Result<(Accepted<'_>, MessageWriter), ApiError> {
    let (mut accepted, writer) =
        Accepted::read(app, id, caller, body, |body| request::translate(body, purpose))?;
    // Here an effort permits thinking and does not demand it, so a model that cannot think keeps to any.
    let replicas = accepted.pool.snapshot().replicas;
    if !replicas.iter().filter_map(|(_, replica)| replica.worker.loaded.as_ref()).all(|loaded| loaded.reasons)
    {
        accepted
            .request
            .generation
            .chat
            .reasoning
            .reasoning_effort
            .take_if(|effort| *effort > Effort::Minimal);
    }
    Ok((accepted, writer))
}
