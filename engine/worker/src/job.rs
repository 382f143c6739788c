//! The job that the worker is running, as the thread that computes sees it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use numaserve_llama::DecodeError;
use numaserve_protocol::{End, ErrorDetail, Event, Job, JobOutcome, Output, Summary};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::UnboundedSender;

pub(crate) struct Running {
    pub images: Vec<String>,
    /// The worker is busy for as long as this lives.
    pub cancel: Arc<AtomicBool>,
    /// Bounded by the context: there is about one event for each token.
    pub events: UnboundedSender<Event>,
}

impl Running {
    pub(crate) fn send(&self, output: Output) {
        if self.events.send(Event::Output(output)).is_err() {
            self.cancel.store(true, Ordering::Relaxed);
        }
    }

    pub(crate) fn tell_prefilled(&self, tokens: usize) {
        drop(self.events.send(Event::Prefilled(tokens)));
    }
}

pub(crate) struct Jobs(pub mpsc::Receiver<(Job, Running)>);

impl Jobs {
    /// Runs one after another, for ever. `J` is the type that this kind of worker prepares.
    pub(crate) fn serve<J: DeserializeOwned>(self, mut run: impl FnMut(J, &Running) -> End) {
        for (job, running) in self.0 {
            let end = match job.read() {
                Ok(job) => run(job, &running),
                Err(_) => {
                    let error = ErrorDetail::server("the request was prepared by a replica of another kind");
                    End { outcome: JobOutcome::Failed(error), cache: None }
                }
            };
            // In this order, so that the worker is free by the time that the router hears of the end.
            drop(running.cancel);
            drop(running.events.send(Event::End(end.into())));
        }
    }
}

pub(crate) enum Failure {
    Cancelled,
    Error(ErrorDetail),
}

impl From<DecodeError> for Failure {
    fn from(error: DecodeError) -> Self {
        match error {
            DecodeError::Cancelled => Self::Cancelled,
            error => Self::Error(ErrorDetail::server(error.to_string())),
        }
    }
}

impl From<ErrorDetail> for Failure {
    fn from(error: ErrorDetail) -> Self {
        Self::Error(error)
    }
}

pub(crate) fn outcome(result: Result<Summary, Failure>) -> JobOutcome {
    match result {
        Ok(summary) => JobOutcome::Completed(summary),
        Err(Failure::Cancelled) => JobOutcome::Cancelled,
        Err(Failure::Error(error)) => JobOutcome::Failed(error),
    }
}
