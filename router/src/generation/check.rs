//! Has a worker read the prompt, so that a bad one is refused now and not after a wait.

use std::time::Duration;

use axum::http::StatusCode;
use numaserve_protocol::ErrorDetail;
use tokio::time::timeout;

use super::Deaths;
use crate::error::ApiError;
use crate::pool::{Checkers, Pool};
use crate::worker::{Worker, WorkerError};

const PREPARE_LIMIT: Duration = Duration::from_secs(60);

/// Takes no lease: a worker reads on a thread of its own.
pub(crate) async fn read<T, F: Future<Output = Result<T, WorkerError>>>(
    pool: &Pool,
    checkers: Checkers,
    deaths: &mut Deaths,
    ask: impl Fn(Worker) -> F,
) -> Result<T, ApiError> {
    let _turn = checkers.turns.acquire().await;
    let mut failure = ApiError::not_ready();
    for worker in Box::pin(checkers.workers()).await {
        match timeout(PREPARE_LIMIT, Box::pin(ask(worker))).await {
            Ok(Ok(read)) => return Ok(read),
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
