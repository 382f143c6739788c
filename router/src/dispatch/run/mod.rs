//! A validated request's way to a worker and back, whichever dialect it came in.

pub(crate) mod check;
mod relay;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use numaserve_protocol::{
    Job, MOST_TOKENS_WITH_LOGPROBS, Output, Preparation, Prepared, Request, Summary, Usage,
};
use tokio::sync::mpsc;

use super::counters::Outcome;
use super::pool::{Checkers, Pool, Ticket};
use super::request::Activity;
use super::scheduler::{Report, Work};
use super::worker::{Worker, WorkerError};
use crate::caller::Caller;
use crate::error::ApiError;
use crate::request_log::{RequestLog, plain_name};
use relay::Relay;

/// The large ones are boxed, because every request's channel has room for 32.
pub(crate) enum Update {
    /// Comes again if the request is tried on another replica.
    Started {
        replica: usize,
        model: Box<str>,
    },
    Output(Box<Output>),
    Ended(Result<Box<Summary>, ApiError>),
}

/// Unbounded, so that a slow reader holds no replica; an answer is never longer than the context.
/// Dropping it cancels the request.
pub(crate) type Updates = mpsc::UnboundedReceiver<Update>;

pub(crate) struct Submission {
    pub log: RequestLog,
    pub caller: Caller,
    pub request: Request,
    /// The memory that it holds while it waits.
    pub bytes: usize,
}

impl Submission {
    pub(crate) fn preparation(&self) -> Preparation<'_> {
        Preparation {
            request: Cow::Borrowed(&self.request),
            cache_scope: Cow::Borrowed(&self.caller.cache_scope),
        }
    }
}

/// The workers that have died with one request.
#[derive(Default)]
struct WorkerFailures(u8);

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
pub(crate) fn submit(pool: Arc<Pool>, stop_grace: Duration, submission: Submission) -> Updates {
    let activity = Arc::new(Activity::new(submission.caller.key_name.clone()));
    let (ticket, checkers) = Ticket::new(&pool, submission.caller.tenant, submission.bytes, &activity);
    let (client, updates) = mpsc::unbounded_channel();
    let run = Run { pool, stop_grace, submission, activity, client, log: LogFields::default() };
    tokio::spawn(run.complete(ticket, checkers));
    updates
}

struct Run {
    pool: Arc<Pool>,
    stop_grace: Duration,
    submission: Submission,
    activity: Arc<Activity>,
    client: mpsc::UnboundedSender<Update>,
    log: LogFields,
}

/// What is kept of a [`Prepared`] request while it waits.
struct PreparedJob {
    job: Job,
    prompt_tokens: usize,
    /// The edition of the replica that prepared it.
    edition: Option<u64>,
}

/// Facts that are gathered for the request's log line.
#[derive(Default)]
struct LogFields {
    replica: Option<usize>,
    waited: Option<Duration>,
    known_tokens: usize,
}

impl Run {
    async fn complete(mut self, ticket: Ticket, checkers: Checkers) {
        let result = self.wait_and_run(ticket, checkers).await;
        let (model, elapsed, log) = (self.pool.model(), self.activity.arrived.elapsed(), &self.log);
        let (outcome, usage, error) = match &result {
            Ok(summary) => {
                model.metrics.completed(summary, elapsed);
                (Outcome::Completed, summary.usage, None)
            }
            Err(_) if self.client.is_closed() => {
                model.metrics.cancelled(log.replica.is_some());
                (Outcome::Cancelled, Usage::default(), None)
            }
            Err(error) => (Outcome::of(error), Usage::default(), Some(error)),
        };
        model.metrics.outcomes.count(outcome, error);
        self.submission.log.claim_line();
        tracing::info!(
            id = %self.submission.log.id,
            key = self.submission.caller.key_name,
            route = self.submission.log.route,
            model = model.id(),
            replica = log.replica,
            status = error.map(|error| error.status.as_u16()),
            code = error.and_then(ApiError::code),
            field = error.and_then(|error| error.detail.param.as_deref()).map(plain_name),
            ignored = self.submission.log.ignored(),
            prompt_tokens = usage.prompt_tokens,
            known_tokens = log.known_tokens,
            cached_tokens = usage.cached_tokens,
            completion_tokens = usage.completion_tokens,
            wait_ms = log.waited.unwrap_or(elapsed).as_millis().try_into().unwrap_or(u64::MAX),
            total_ms = elapsed.as_millis().try_into().unwrap_or(u64::MAX),
            "request {}",
            outcome.name(),
        );
        self.send(Update::Ended(result.map(Box::new)));
    }

    async fn prepare_and_enqueue(
        &self,
        ticket: &mut Ticket,
        checkers: Checkers,
        failures: &mut WorkerFailures,
    ) -> Result<PreparedJob, ApiError> {
        let preparation = &self.submission.preparation();
        let prepare =
            |worker: Worker| async move { Ok((worker.prepare(preparation).await?, worker.edition)) };
        let (Prepared { job, prompt_tokens, prefixes, tokens_on_disk, most_output }, edition) = tokio::select! {
            biased;
            Err(refusal) = ticket.lease() => return Err(refusal),
            () = self.client.closed() => return Err(ApiError::worker_failed()),
            prepared = check::read(&self.pool, checkers, failures, prepare) => prepared?,
        };
        let mut work = Work { prompt_tokens, prefixes, tokens_on_disk, most_output, ..Work::default() };
        if let Some(generation) = self.submission.request.generation() {
            let answers = self.submission.request.answers();
            let echoed = if generation.echoes { prompt_tokens * generation.answers } else { 0 };
            let tokens = echoed + most_output * answers;
            if generation.top_logprobs.is_some() && tokens > MOST_TOKENS_WITH_LOGPROBS {
                let complaint = format!(
                    "are asked for up to {tokens} tokens, over the limit of {MOST_TOKENS_WITH_LOGPROBS}; \
                     lower `n` or `max_tokens`"
                );
                return Err(ApiError::in_field("logprobs", complaint));
            }
            work.extra_answers = answers - 1;
            work.runs_to_limit = generation.sampling.ignore_eos && generation.stop.is_empty();
        } else {
            work.is_batch = true;
        }
        self.activity.progress().prompt_tokens = prompt_tokens;
        ticket.enqueue(work);
        Ok(PreparedJob { job, prompt_tokens, edition })
    }

    async fn wait_and_run(&mut self, mut ticket: Ticket, checkers: Checkers) -> Result<Summary, ApiError> {
        let mut failures = WorkerFailures::default();
        let mut prepared = Box::pin(self.prepare_and_enqueue(&mut ticket, checkers, &mut failures)).await?;
        loop {
            let lease = tokio::select! {
                biased;
                () = self.client.closed() => return Err(ApiError::worker_failed()),
                lease = ticket.lease() => lease?,
            };
            // Once a worker has the request, only its death can free it for another.
            if Box::pin(lease.worker.is_silent()).await {
                ticket.decline(lease.worker);
                continue;
            }
            if self.log.replica.replace(lease.id).is_none() {
                let waited = *self.log.waited.insert(self.activity.arrived.elapsed());
                self.pool.metrics().queue_wait.observe(waited.as_secs_f64());
            }
            self.send(Update::Started { replica: lease.id, model: lease.model.as_str().into() });
            let mut relay = Relay { run: self, lease: &lease, prepared: &mut prepared, has_output: false };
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
                    tracing::warn!(id = %self.submission.log.id, "replica {} failed during a request: {how}", lease.id);
                    if relay.has_output || self.client.is_closed() {
                        return Err(ApiError::worker_failed());
                    }
                    failures.count(&self.pool)?;
                    ticket.try_again();
                    continue;
                }
            };
            if let Some(cache) = &report.cache {
                self.log.known_tokens = cache.known_tokens;
                if let Some(error) = &cache.disk_error {
                    tracing::warn!("replica {} keeps new prompts in memory only: {error}", lease.id);
                }
            }
            ticket.worker_stopped(report);
            return answer;
        }
    }

    /// A client that has left is noticed elsewhere.
    fn send(&self, update: Update) {
        drop(self.client.send(update));
    }
}
