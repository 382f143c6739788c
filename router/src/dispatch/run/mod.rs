//! A validated request's way to a worker and back, whichever dialect it came in.

pub(crate) mod check;
mod relay;

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use numaserve_protocol::{ChunkChoice, FinishReason, Generation, MOST_TOKENS_WITH_LOGPROBS, Timings, Usage};
use tokio::sync::mpsc;

use crate::RequestId;
use crate::dispatch::counters::Outcome;
use crate::dispatch::pool::{Checkers, Pool, Ticket};
use crate::dispatch::scheduler::Report;
use crate::dispatch::worker::{Worker, WorkerError};
use crate::error::ApiError;
use crate::http::keys::Caller;
use relay::Relay;

pub(crate) struct Finish {
    pub reason: FinishReason,
    pub usage: Usage,
    pub timings: Option<Timings>,
}

pub(crate) enum Output {
    /// Comes again if the request is tried on another replica.
    Started { replica: usize, model: Box<str> },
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
pub(crate) struct WorkerFailures(u8);

impl WorkerFailures {
    /// One may be chance, but after a second the request itself is suspect.
    fn count(&mut self, pool: &Pool) -> Result<(), ApiError> {
        self.0 += 1;
        if self.0 > 1 {
            return Err(ApiError::killed_two_workers());
        }
        pool.metrics().retries.inc();
        Ok(())
    }
}

/// The request runs in a task of its own, which must outlive a client that leaves.
pub(crate) fn submit(
    pool: &Arc<Pool>,
    stop_grace: Duration,
    Submission { id, caller, mut request, bytes }: Submission,
) -> Outputs {
    request.cache_scope = caller.cache_scope;
    let (ticket, checkers) = Ticket::new(pool, caller.tenant, bytes);
    let (output, outputs) = mpsc::unbounded_channel();
    let (pool, key_name, arrived) = (Arc::clone(pool), caller.key_name, Instant::now());
    let run = Run { pool, stop_grace, id: id.0, key_name, request, arrived, output, trail: Trail::default() };
    tokio::spawn(run.complete(ticket, checkers));
    outputs
}

struct Run {
    pool: Arc<Pool>,
    stop_grace: Duration,
    id: String,
    key_name: Option<String>,
    request: Generation,
    arrived: Instant,
    output: mpsc::UnboundedSender<Output>,
    trail: Trail,
}

/// What the log is to say of it.
#[derive(Default)]
struct Trail {
    replica: Option<usize>,
    waited: Option<Duration>,
    known_tokens: usize,
}

impl Run {
    async fn complete(mut self, ticket: Ticket, checkers: Checkers) {
        let result = self.wait_and_generate(ticket, checkers).await;
        let (model, elapsed, trail) = (self.pool.model(), self.arrived.elapsed(), &self.trail);
        let (outcome, usage, error) = match &result {
            Ok(finish) => {
                model.metrics.completed(finish.usage, finish.timings, elapsed);
                (Outcome::Completed, finish.usage, None)
            }
            Err(_) if self.output.is_closed() => {
                model.metrics.cancelled(trail.replica.is_some());
                (Outcome::Cancelled, Usage::default(), None)
            }
            Err(error) => (error.outcome(), Usage::default(), Some(error)),
        };
        model.metrics.outcomes.count(outcome, error);
        tracing::info!(
            id = %self.id,
            key = self.key_name,
            model = model.id(),
            replica = trail.replica,
            status = error.map(|error| error.status.as_u16()),
            code = error.and_then(ApiError::code),
            prompt_tokens = usage.prompt_tokens,
            known_tokens = trail.known_tokens,
            cached_tokens = usage.prompt_tokens_details.cached_tokens,
            completion_tokens = usage.completion_tokens,
            wait_ms = trail.waited.unwrap_or(elapsed).as_millis().try_into().unwrap_or(u64::MAX),
            total_ms = elapsed.as_millis().try_into().unwrap_or(u64::MAX),
            "request {}",
            outcome.name(),
        );
        self.send(Output::Ended(result.map(Box::new)));
    }

    /// Gives the edition of the replica that tokenized it.
    async fn check_and_enqueue(
        &mut self,
        ticket: &mut Ticket,
        checkers: Checkers,
        failures: &mut WorkerFailures,
    ) -> Result<u64, ApiError> {
        let (id, request) = (self.id.as_str(), &self.request);
        let prepare =
            |worker: Worker| async move { Ok((worker.prepare(id, request).await?, worker.edition)) };
        let (prepared, edition) = tokio::select! {
            biased;
            Err(refusal) = ticket.lease() => return Err(refusal),
            () = self.output.closed() => return Err(ApiError::worker_failed()),
            prepared = check::read(&self.pool, checkers, failures, prepare) => prepared?,
        };
        let tokens = prepared.most_output * self.request.choices();
        if self.request.top_logprobs.is_some() && tokens > MOST_TOKENS_WITH_LOGPROBS {
            let message = format!(
                "`logprobs` are asked for up to {tokens} tokens, over the limit of {MOST_TOKENS_WITH_LOGPROBS}; \
                 lower `n` or `max_tokens`"
            );
            return Err(ApiError::invalid("logprobs", message));
        }
        ticket.enqueue(&mut self.request, prepared);
        Ok(edition)
    }

    async fn wait_and_generate(
        &mut self,
        mut ticket: Ticket,
        checkers: Checkers,
    ) -> Result<Finish, ApiError> {
        let mut failures = WorkerFailures::default();
        let edition = Box::pin(self.check_and_enqueue(&mut ticket, checkers, &mut failures)).await?;
        loop {
            let lease = tokio::select! {
                biased;
                () = self.output.closed() => return Err(ApiError::worker_failed()),
                lease = ticket.lease() => lease?,
            };
            // Once a worker has the request, only its death can free it for another.
            if Box::pin(lease.worker.is_silent()).await {
                ticket.decline(lease.worker);
                continue;
            }
            if self.trail.replica.replace(lease.replica).is_none() {
                let waited = *self.trail.waited.insert(self.arrived.elapsed());
                self.pool.metrics().queue_wait.observe(waited.as_secs_f64());
            }
            if lease.worker.edition != edition {
                // A reload has come between, and another model has other tokens.
                self.request.tokenized = None;
            }
            self.send(Output::Started { replica: lease.replica, model: lease.model.as_str().into() });
            let mut relay = Relay::new(self, &lease);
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
                    failures.count(&self.pool)?;
                    ticket.try_again();
                    continue;
                }
            };
            if let Some(cache) = &report.cache {
                self.trail.known_tokens = cache.known_tokens;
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
