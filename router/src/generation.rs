//! A validated request's way to a worker and back, whichever dialect it came in.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use futures_util::StreamExt;
use numaserve_protocol::{ErrorDetail, FinishReason, Generation, Prepared, Timings, Usage};
use tokio::sync::{Notify, mpsc};
use tokio::time::{sleep, timeout};

use crate::error::ApiError;
use crate::metrics::Outcome;
use crate::pool::{Pool, Ticket};
use crate::worker::{Worker, WorkerError};
use crate::{RequestId, Settings};

const WAIT_FOR_SOCKET: Duration = Duration::from_millis(100);
/// How long a worker may take to check a request.
const PREPARE_LIMIT: Duration = Duration::from_secs(60);

pub(crate) struct Finish {
    pub reason: FinishReason,
    pub usage: Usage,
    pub timings: Option<Timings>,
}

pub(crate) enum Output {
    Started { replica: usize },
    Text(String),
    Ended(Result<Finish, ApiError>),
}

/// Unbounded, so that a slow reader holds no replica; an answer is never longer than the context.
/// Dropping it cancels the request.
pub(crate) type Outputs = mpsc::UnboundedReceiver<Output>;

/// Checks and queues a request, which then runs in a task of its own: that must outlive a client that leaves.
pub(crate) async fn submit(
    pool: &Arc<Pool>,
    settings: Settings,
    id: &RequestId,
    request: Generation,
) -> Result<Outputs, ApiError> {
    let arrived = Instant::now();
    let ticket = pool.admit()?;
    let request = Generation { prepared_tokens: Some(prepare(pool, id, &request).await?.tokens), ..request };
    ticket.enqueue();
    let (output, outputs) = mpsc::unbounded_channel();
    tokio::spawn(
        Run { pool: Arc::clone(pool), settings, id: id.0.clone(), request, arrived, output }.complete(ticket),
    );
    Ok(outputs)
}

/// Has a worker read the prompt, so that a bad one is refused now and not after a wait.
async fn prepare(pool: &Pool, id: &RequestId, request: &Generation) -> Result<Prepared, ApiError> {
    for worker in pool.workers_to_ask() {
        match timeout(PREPARE_LIMIT, worker.prepare(&id.0, request)).await {
            Ok(Ok(prepared)) => return Ok(prepared),
            Ok(Err(WorkerError::Refused(detail))) => {
                return Err(ApiError::new(StatusCode::BAD_REQUEST, detail));
            }
            Ok(Err(WorkerError::Unreachable)) => {}
            Ok(Err(WorkerError::NoSocket)) => return Err(ApiError::too_many_connections()),
            // The request may be the cause, so no other worker sees it.
            Ok(Err(WorkerError::Broken(_))) => return Err(ApiError::worker_failed()),
            Err(_) => {
                let message = format!("the replica did not read the prompt within {PREPARE_LIMIT:?}");
                return Err(ApiError::new(StatusCode::GATEWAY_TIMEOUT, ErrorDetail::server(message)));
            }
        }
    }
    Err(ApiError::not_ready())
}

struct Run {
    pool: Arc<Pool>,
    settings: Settings,
    id: String,
    request: Generation,
    arrived: Instant,
    output: mpsc::UnboundedSender<Output>,
}

impl Run {
    async fn complete(self, ticket: Ticket) {
        let result = self.wait_and_generate(ticket).await;
        let metrics = &self.pool.metrics;
        let (outcome, usage) = match &result {
            Ok(finish) => (Outcome::Completed, finish.usage),
            Err(_) if self.output.is_closed() => (Outcome::Cancelled, Usage::default()),
            Err(error) => (error.outcome(), Usage::default()),
        };
        let elapsed = self.arrived.elapsed();
        metrics.requests.count(outcome);
        if result.is_ok() {
            metrics.completed(usage, elapsed);
        }
        tracing::info!(
            id = %self.id,
            prompt_tokens = usage.prompt_tokens,
            cached_tokens = usage.prompt_tokens_details.cached_tokens,
            completion_tokens = usage.completion_tokens,
            ?elapsed,
            "request {}",
            outcome.name(),
        );
        self.send(Output::Ended(result));
    }

    async fn wait_and_generate(&self, mut ticket: Ticket) -> Result<Finish, ApiError> {
        let lease = tokio::select! {
            biased;
            () = self.output.closed() => None,
            lease = ticket.lease() => Some(lease),
            () = sleep(self.settings.max_wait) => None,
        };
        let timed_out = "no replica came free within the server's wait limit; try again later";
        let lease = lease.ok_or_else(|| ApiError::overloaded("queue_timeout", timed_out, Duration::ZERO))?;
        self.pool.metrics.queue_wait.observe(self.arrived.elapsed().as_secs_f64());
        self.send(Output::Started { replica: lease.replica });

        let accepted = Notify::new();
        let relayed = tokio::select! {
            relayed = self.relay(&lease.worker, &accepted) => relayed,
            failure = self.stop_if_client_leaves(&ticket, &lease.worker, &accepted) => Err(failure),
        };
        let answer = match relayed {
            Ok(answer) => answer.map_err(|detail| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, detail)),
            Err(WorkerError::Refused(detail)) => Err(ApiError::new(StatusCode::BAD_REQUEST, detail)),
            Err(WorkerError::NoSocket) => Err(ApiError::too_many_connections()),
            Err(WorkerError::Unreachable) => return Err(ApiError::worker_failed()),
            Err(WorkerError::Broken(how)) => {
                tracing::warn!(id = %self.id, "replica {} failed during a request: {how}", lease.replica);
                return Err(ApiError::worker_failed());
            }
        };
        ticket.worker_stopped();
        answer
    }

    /// Passes text on until the worker confirms that it has stopped, with or without a whole answer.
    async fn relay(
        &self,
        worker: &Worker,
        accepted: &Notify,
    ) -> Result<Result<Finish, ErrorDetail>, WorkerError> {
        let mut chunks = pin!(worker.generate(&self.id, &self.request).await?);
        accepted.notify_one();
        let (mut reason, mut usage, mut timings, mut error, mut first) = (None, None, None, None, true);
        let cut_short = || WorkerError::Broken("its stream ended early".into());
        while let Some(chunk) = chunks.next().await.ok_or_else(cut_short)?? {
            (usage, timings, error) =
                (chunk.usage.or(usage), chunk.timings.or(timings), chunk.error.or(error));
            for choice in chunk.choices {
                if std::mem::take(&mut first) {
                    self.pool.metrics.time_to_first_token.observe(self.arrived.elapsed().as_secs_f64());
                }
                reason = choice.finish_reason.or(reason);
                let text = choice.delta.and_then(|delta| delta.content).or(choice.text);
                text.filter(|text| !text.is_empty())
                    .into_iter()
                    .for_each(|text| self.send(Output::Text(text)));
            }
        }
        Ok(match (reason, usage, error) {
            (Some(reason), Some(usage), None) => Ok(Finish { reason, usage, timings }),
            (_, _, error) => {
                Err(error.unwrap_or_else(|| ErrorDetail::server("the replica left its answer unfinished")))
            }
        })
    }

    /// Completes only if the worker then fails to stop in time.
    async fn stop_if_client_leaves(
        &self,
        ticket: &Ticket,
        worker: &Worker,
        accepted: &Notify,
    ) -> WorkerError {
        self.output.closed().await;
        ticket.client_left();
        let cancel = async {
            // A cancel that overtook its request would be lost.
            accepted.notified().await;
            loop {
                match worker.cancel(&self.id).await {
                    Ok(()) => std::future::pending().await,
                    Err(WorkerError::NoSocket) => sleep(WAIT_FOR_SOCKET).await,
                    Err(error) => return error,
                }
            }
        };
        timeout(self.settings.stop_grace, cancel)
            .await
            .unwrap_or_else(|_| WorkerError::Broken("it did not stop when asked".into()))
    }

    /// A client that has left is noticed elsewhere.
    fn send(&self, output: Output) {
        drop(self.output.send(output));
    }
}
