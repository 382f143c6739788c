//! One run of a request on one worker.

use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::http::StatusCode;
use futures_util::StreamExt;
use numaserve_protocol::{ChunkChoice, ErrorDetail};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::{Finish, Output, Run};
use crate::dispatch::pool::{Lease, Ticket};
use crate::dispatch::scheduler::Report;
use crate::dispatch::worker::{Worker, WorkerError};
use crate::error::ApiError;

const WAIT_FOR_SOCKET: Duration = Duration::from_millis(100);

/// The worker has confirmed that it stopped, with or without a whole answer.
type Stopped = (Result<Finish, ApiError>, Report);

pub(super) struct Relay<'a> {
    run: &'a Run,
    lease: &'a Lease,
    pub has_output: bool,
}

impl<'a> Relay<'a> {
    pub(super) fn new(run: &'a Run, lease: &'a Lease) -> Self {
        Self { run, lease, has_output: false }
    }

    pub(super) async fn run(&mut self, ticket: &Ticket) -> Result<Stopped, WorkerError> {
        let (run, worker, accepted) = (self.run, &self.lease.worker, Notify::new());
        let ended = tokio::select! {
            stopped = self.pass_on(&accepted) => stopped,
            failure = stop_if_client_leaves(run, ticket, worker, &accepted) => Err(failure),
        };
        self.lease.tokens_in_use.store(0, Ordering::Relaxed);
        ended
    }

    async fn pass_on(&mut self, accepted: &Notify) -> Result<Stopped, WorkerError> {
        let (run, metrics, tokens_in_use) = (self.run, self.run.pool.metrics(), &self.lease.tokens_in_use);
        let prompt_tokens = run.request.tokenized.as_ref().map_or(0, |prompt| prompt.tokens.len());
        tokens_in_use.store(prompt_tokens, Ordering::Relaxed);
        let mut chunks = pin!(self.lease.worker.generate(&run.id, &run.request).await?);
        accepted.notify_one();
        let (mut reason, mut usage, mut timings, mut error, mut cache) = (None, None, None, None, None);
        let cut_short = || WorkerError::Broken("its stream ended early".into());
        while let Some(chunk) = chunks.next().await.ok_or_else(cut_short)?? {
            (usage, timings) = (chunk.usage.or(usage), chunk.timings.or(timings));
            (error, cache) = (chunk.error.or(error), chunk.cache.or(cache));
            metrics.invalid_calls.inc_by(chunk.invalid_calls.unwrap_or(0));
            for mut choice in chunk.choices {
                if !std::mem::replace(&mut self.has_output, true) {
                    metrics.time_to_first_token.observe(run.arrived.elapsed().as_secs_f64());
                }
                let (index, finish_reason) = (choice.index, choice.finish_reason.take());
                if finish_reason.is_some() {
                    tokens_in_use.store(prompt_tokens, Ordering::Relaxed);
                } else {
                    // Nearly every token is a piece of its own.
                    tokens_in_use.fetch_add(1, Ordering::Relaxed);
                }
                if index >= run.request.choices() {
                    return Err(WorkerError::Broken("it gave an answer too many".into()));
                } else if choice.has_output() {
                    run.send(Output::Piece(choice.into()));
                }
                if index + 1 == run.request.choices() {
                    reason = finish_reason.or(reason);
                } else if finish_reason.is_some() {
                    run.send(Output::Piece(
                        ChunkChoice { index, finish_reason, ..ChunkChoice::default() }.into(),
                    ));
                }
            }
        }
        let answer = match (reason, usage, error) {
            (Some(reason), Some(usage), None) => Ok(Finish { reason, usage, timings }),
            (_, _, error) => {
                let detail =
                    error.unwrap_or_else(|| ErrorDetail::server("the replica left its answer unfinished"));
                let status = if detail.is_requests_fault() {
                    StatusCode::BAD_REQUEST
                } else {
                    StatusCode::INTERNAL_SERVER_ERROR
                };
                Err(ApiError::new(status, detail))
            }
        };
        Ok((answer, Report { measured: usage.zip(timings), cache }))
    }
}

/// Completes only if the worker then fails to stop in time.
async fn stop_if_client_leaves(
    run: &Run,
    ticket: &Ticket,
    worker: &Worker,
    accepted: &Notify,
) -> WorkerError {
    run.output.closed().await;
    ticket.client_left();
    let cancel = async {
        // A cancel that overtook its request would be lost.
        accepted.notified().await;
        loop {
            match worker.cancel(&run.id).await {
                Ok(()) => std::future::pending().await,
                Err(WorkerError::NoSocket) => sleep(WAIT_FOR_SOCKET).await,
                Err(error) => return error,
            }
        }
    };
    timeout(run.stop_grace, cancel)
        .await
        .unwrap_or_else(|_| WorkerError::Broken("it did not stop when asked".into()))
}
