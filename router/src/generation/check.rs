//! Has a worker read the prompt, so that a bad one is refused now and not after a wait.

use std::time::Duration;

use axum::http::StatusCode;
use numaserve_protocol::{ErrorDetail, Generation, Prepared};
use tokio::time::timeout;

use super::Deaths;
use crate::error::ApiError;
use crate::pool::{Checkers, Pool};
use crate::worker::WorkerError;

const PREPARE_LIMIT: Duration = Duration::from_secs(60);

pub(super) async fn prepare(
    pool: &Pool,
    checkers: Checkers,
    id: &str,
    request: &Generation,
    deaths: &mut Deaths,
) -> Result<Prepared, ApiError> {
    let _turn = checkers.turns.acquire().await;
    let mut failure = ApiError::not_ready();
    for worker in checkers.workers() {
        match timeout(PREPARE_LIMIT, Box::pin(worker.prepare(id, request))).await {
            Ok(Ok(prepared)) => return Ok(prepared),
            Ok(Err(WorkerError::Refused(detail))) => {
                return Err(ApiError::new(StatusCode::BAD_REQUEST, detail));
            }
            Ok(Err(WorkerError::Unreachable)) => {}
            Ok(Err(WorkerError::NoSocket)) => return Err(ApiError::too_many_connections()),
            Ok(Err(WorkerError::Broken(_))) => {
                deaths.count(pool)?;
                failure = ApiError::worker_failed();
            }
            Err(_) => {
                let message = format!("the replica did not read the prompt within {PREPARE_LIMIT:?}");
                return Err(ApiError::new(StatusCode::GATEWAY_TIMEOUT, ErrorDetail::server(message)));
            }
        }
    }
    Err(failure)
}
