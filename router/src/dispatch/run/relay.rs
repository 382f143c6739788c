//! One run of a request on one worker.

use std::borrow::Cow;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::http::StatusCode;
use futures_util::StreamExt;
use numaserve_protocol::{Assignment, End, ErrorKind, Event, JobOutcome, Output, Prepared, Summary};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::{PreparedJob, Run, Update};
use crate::dispatch::pool::{Lease, Ticket};
use crate::dispatch::request::RunProgress;
use crate::dispatch::scheduler::Report;
use crate::dispatch::worker::{Worker, WorkerError};
use crate::error::ApiError;

const WAIT_FOR_SOCKET: Duration = Duration::from_millis(100);

/// The worker has confirmed that it stopped, with or without a whole answer.
type Stopped = (Result<Summary, ApiError>, Report);

pub(super) struct Relay<'a> {
    pub run: &'a Run,
    pub lease: &'a Lease,
    pub prepared: &'a mut PreparedJob,
    pub has_output: bool,
}

impl Relay<'_> {
    pub(super) async fn run(&mut self, ticket: &Ticket) -> Result<Stopped, WorkerError> {
        let (run, worker, accepted) = (self.run, &self.lease.worker, Notify::new());
        let lease = self.lease;
        run.activity.progress().run = Some(RunProgress::new(lease.id));
        let ended = tokio::select! {
            stopped = self.pass_on(&accepted) => stopped,
            failure = stop_if_client_leaves(run, ticket, worker, &accepted) => Err(failure),
            never = run.pool.watch_lenders(lease) => match never {},
        };
        lease.tokens_in_use.store(0, Ordering::Relaxed);
        if let Some((key, progress)) = run.activity.key_name.as_ref().zip(run.activity.progress().run.take())
        {
            let usage = if let Ok((Ok(summary), _)) = &ended { Some(summary.usage) } else { None };
            run.pool.metrics().by_key.count(key, progress, usage);
        }
        ended
    }

    async fn pass_on(&mut self, accepted: &Notify) -> Result<Stopped, WorkerError> {
        let (run, Lease { worker, tokens_in_use, .. }) = (self.run, self.lease);
        let prepared = &mut *self.prepared;
        if prepared.edition != worker.edition {
            // A reader prepared the job, or a reload has since replaced the model, so its tokens may differ.
            let Prepared { job, prompt_tokens, .. } = worker.prepare(&run.submission.preparation()).await?;
            *prepared = PreparedJob { job, prompt_tokens, edition: worker.edition };
            run.activity.progress().prompt_tokens = prompt_tokens;
        }
        tokens_in_use.store(prepared.prompt_tokens, Ordering::Relaxed);
        let request = &run.submission.request;
        let images = request.chat().map_or(&[][..], |chat| &chat.images.files).into();
        let assignment = Assignment { job: Cow::Borrowed(&prepared.job), images };
        let mut events = pin!(worker.run(&run.submission.log.id, &assignment).await?);
        accepted.notify_one();
        let answers = request.answers();
        while let Some(event) = events.next().await {
            let output = match event? {
                Event::Output(output) => output,
                Event::Prefilled(tokens) => {
                    run.activity.advance(|progress| progress.note_prefilled(tokens));
                    continue;
                }
                Event::End(end) => return Ok(conclude(*end)),
            };
            if !std::mem::replace(&mut self.has_output, true) {
                run.pool.metrics().time_to_first_token.observe(run.activity.arrived.elapsed().as_secs_f64());
            }
            match output {
                Output::Token { answer, .. } | Output::Finish { answer, .. } if answer >= answers => {
                    return Err(WorkerError::Broken("it gave an answer too many".into()));
                }
                Output::Token { .. } => {
                    tokens_in_use.fetch_add(1, Ordering::Relaxed);
                    run.activity.advance(RunProgress::note_token);
                }
                Output::Finish { .. } => tokens_in_use.store(prepared.prompt_tokens, Ordering::Relaxed),
                Output::Vector { .. } => {}
            }
            run.send(Update::Output(output.into()));
        }
        Err(WorkerError::Broken("its stream ended early".into()))
    }
}

fn conclude(End { outcome, cache }: End) -> Stopped {
    let result = match outcome {
        JobOutcome::Completed(summary) => Ok(summary),
        // Only a client that has left cancels, so nobody reads this.
        JobOutcome::Cancelled => Err(ApiError::worker_failed()),
        JobOutcome::Failed(detail) if detail.kind == ErrorKind::InvalidRequest => {
            Err(ApiError::new(StatusCode::BAD_REQUEST, detail))
        }
        JobOutcome::Failed(detail) => Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, detail)),
    };
    let measured = result.as_ref().ok().and_then(|summary| Some((summary.usage, summary.timings?)));
    let help = result.as_ref().map(|summary| summary.help).unwrap_or_default();
    (result, Report { measured, help, cache })
}

/// Completes only if the worker then fails to stop in time.
async fn stop_if_client_leaves(
    run: &Run,
    ticket: &Ticket,
    worker: &Worker,
    accepted: &Notify,
) -> WorkerError {
    run.client.closed().await;
    ticket.client_left();
    let cancel = async {
        // A cancel that overtook its request would be lost.
        accepted.notified().await;
        loop {
            match worker.cancel(&run.submission.log.id).await {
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
