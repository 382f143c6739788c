//! A validated request's way to a worker and back, whichever dialect it came in.

pub(crate) mod check;
mod relay;

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use numaserve_protocol::{ChunkChoice, FinishReason, Generation, Timings, Usage};
use tokio::sync::mpsc;

use crate::error::ApiError;
use crate::keys::Caller;
use crate::metrics::Outcome;
use crate::pool::{Pool, Ticket};
use crate::scheduler::Report;
use crate::worker::{Worker, WorkerError};
use crate::{RequestId, Settings};
use relay::Relay;

pub(crate) struct Finish {
    pub reason: FinishReason,
    pub usage: Usage,
    pub timings: Option<Timings>,
}

pub(crate) enum Output {
    /// Comes again if the request is tried on another replica.
    Started { replica: usize },
    /// An answer's finish reason comes alone, and the last answer's in [`Finish`].
    Piece(Box<ChunkChoice>),
    /// Boxed, because every stream's channel has room for 32 outputs.
    Ended(Result<Box<Finish>, ApiError>),
}

/// Unbounded, so that a slow reader holds no replica; an answer is never longer than the context.
/// Dropping it cancels the request.
pub(crate) type Outputs = mpsc::UnboundedReceiver<Output>;

pub(crate) struct Submission {
    pub id: RequestId,
    pub caller: Caller,
    pub request: Generation,
    /// Of its body.
    pub bytes: usize,
}

/// The workers that have died with one request.
#[derive(Default)]
pub(crate) struct Deaths(u8);

impl Deaths {
    /// One may be chance, but after a second the request itself is suspect.
    fn count(&mut self, pool: &Pool) -> Result<(), ApiError> {
        self.0 += 1;
        if self.0 > 1 {
            return Err(ApiError::killed_two_workers());
        }
        pool.metrics.retries.inc();
        Ok(())
    }
}

/// Checks and queues a request, which then runs in a task of its own: that must outlive a client that leaves.
pub(crate) async fn submit(
    pool: &Arc<Pool>,
    settings: &Settings,
    Submission { id: RequestId(id), caller, mut request, bytes }: Submission,
) -> Result<Outputs, ApiError> {
    let (arrived, mut deaths) = (Instant::now(), Deaths::default());
    request.cache_scope = caller.cache_scope;
    let (mut ticket, checkers) = Ticket::new(pool, caller.tenant, bytes);
    let asked = (id.as_str(), &request);
    let prepare = |worker: Worker| async move { worker.prepare(asked.0, asked.1).await };
    let prepared = tokio::select! {
        biased;
        Err(refusal) = ticket.lease() => return Err(refusal),
        prepared = check::read(pool, checkers, &mut deaths, prepare) => prepared?,
    };
    ticket.enqueue(&mut request, prepared);
    let (output, outputs) = mpsc::unbounded_channel();
    let (pool, stop_grace, key_name) = (Arc::clone(pool), settings.stop_grace, caller.key_name);
    tokio::spawn(Run { pool, stop_grace, id, key_name, request, arrived, output }.complete(ticket, deaths));
    Ok(outputs)
}

struct Run {
    pool: Arc<Pool>,
    stop_grace: Duration,
    id: String,
    key_name: Option<String>,
    request: Generation,
    arrived: Instant,
    output: mpsc::UnboundedSender<Output>,
}

impl Run {
    async fn complete(self, ticket: Ticket, deaths: Deaths) {
        let mut known_tokens = 0;
        let result = self.wait_and_generate(ticket, deaths, &mut known_tokens).await;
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
            key = self.key_name,
            prompt_tokens = usage.prompt_tokens,
            known_tokens,
            cached_tokens = usage.prompt_tokens_details.cached_tokens,
            completion_tokens = usage.completion_tokens,
            ?elapsed,
            "request {}",
            outcome.name(),
        );
        self.send(Output::Ended(result.map(Box::new)));
    }

    async fn wait_and_generate(
        &self,
        mut ticket: Ticket,
        mut deaths: Deaths,
        known_tokens: &mut usize,
    ) -> Result<Finish, ApiError> {
        let mut has_started = false;
        loop {
            let lease = tokio::select! {
                biased;
                () = self.output.closed() => return Err(ApiError::worker_failed()),
                lease = ticket.lease() => lease?,
            };
            if !std::mem::replace(&mut has_started, true) {
                self.pool.metrics.queue_wait.observe(self.arrived.elapsed().as_secs_f64());
            }
            self.send(Output::Started { replica: lease.replica });
            let mut relay = Relay::new(self, &lease.worker);
            // Boxed, or every request that waits would carry room for this.
            let (answer, report) = match Box::pin(relay.run(&ticket)).await {
                Ok(ended) => ended,
                Err(WorkerError::Refused(detail)) => {
                    (Err(ApiError::new(StatusCode::BAD_REQUEST, detail)), Report::default())
                }
                Err(WorkerError::NoSocket) => (Err(ApiError::too_many_connections()), Report::default()),
                Err(WorkerError::Unreachable) => {
                    ticket.try_again();
                    continue;
                }
                Err(WorkerError::Broken(how)) => {
                    tracing::warn!(id = %self.id, "replica {} failed during a request: {how}", lease.replica);
                    if relay.has_output || self.output.is_closed() {
                        return Err(ApiError::worker_failed());
                    }
                    deaths.count(&self.pool)?;
                    ticket.try_again();
                    continue;
                }
            };
            if let Some(cache) = &report.cache {
                *known_tokens = cache.known_tokens;
                if let Some(error) = &cache.disk_error {
                    tracing::warn!("replica {} keeps new prompts in memory only: {error}", lease.replica);
                }
            }
            ticket.worker_stopped(report);
            return answer;
        }
    }

    /// A client that has left is noticed elsewhere.
    fn send(&self, output: Output) {
        drop(self.output.send(output));
    }
}
