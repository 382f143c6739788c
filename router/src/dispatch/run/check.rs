//! Has a worker read the prompt, so that a bad one is refused now and not after a wait.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use tokio::time::{sleep, timeout};

use super::WorkerFailures;
use crate::caller::Tenant;
use crate::dispatch::pool::{Checkers, Pool};
use crate::dispatch::worker::{Worker, WorkerError};
use crate::error::ApiError;

const PREPARE_LIMIT: Duration = Duration::from_secs(60);
const BETWEEN_PROBES: Duration = Duration::from_millis(200);

/// [`read`], for a request that never joins the queue.
pub(crate) async fn read_unqueued<T, F: Future<Output = Result<T, WorkerError>>>(
    pool: &Arc<Pool>,
    tenant: Tenant,
    ask: impl Fn(Worker) -> F,
) -> Result<T, ApiError> {
    read(pool, Checkers::new(pool, tenant), &mut WorkerFailures::default(), ask).await
}

/// Takes no lease, because a worker reads prompts on separate threads.
pub(super) async fn read<T, F: Future<Output = Result<T, WorkerError>>>(
    pool: &Pool,
    checkers: Checkers,
    failures: &mut WorkerFailures,
    ask: impl Fn(Worker) -> F,
) -> Result<T, ApiError> {
    let _turn = checkers.turns.acquire().await;
    // Until a worker has failed this request, there may never have been one.
    let mut failure = None;
    loop {
        let changed = Box::pin(checkers.change());
        let workers = Box::pin(checkers.workers()).await;
        let last = workers.last().map(|&(replica, _)| replica);
        for (replica, worker) in workers {
            let gives_way = async {
                // The last worker to try is given up only once the set of workers changes.
                let has_other = Some(replica) != last;
                tokio::join!(until_silent(&worker), async { has_other || checkers.change().await })
            };
            let asked = tokio::select! {
                asked = timeout(PREPARE_LIMIT, Box::pin(ask(worker.clone()))) => asked,
                _ = Box::pin(gives_way) => {
                    checkers.report_silence(replica, worker);
                    failure = Some(ApiError::not_ready());
                    continue;
                }
            };
            match asked {
                Ok(Ok(read)) => return Ok(read),
                Ok(Err(WorkerError::Refused(detail))) => {
                    return Err(ApiError::new(StatusCode::BAD_REQUEST, detail));
                }
                Ok(Err(WorkerError::Unreachable)) => {}
                Ok(Err(WorkerError::NoSocket)) => return Err(ApiError::too_many_connections()),
                Ok(Err(WorkerError::Broken(_))) => {
                    failures.count(pool)?;
                    failure = Some(ApiError::worker_failed());
                }
                Err(_) => {
                    let message = format!("the replica did not read the prompt within {PREPARE_LIMIT:?}");
                    return Err(ApiError::server(StatusCode::GATEWAY_TIMEOUT, message));
                }
            }
        }
        if failure.is_none() && !checkers.expects_worker() || !changed.await {
            return Err(failure.unwrap_or_else(ApiError::not_ready));
        }
    }
}

async fn until_silent(worker: &Worker) {
    loop {
        sleep(BETWEEN_PROBES).await;
        if worker.is_silent().await {
            return;
        }
    }
}
