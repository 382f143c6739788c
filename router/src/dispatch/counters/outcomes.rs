//! How requests end.

use prometheus::{IntCounterVec, Registry};

use super::{counters, options};
use crate::error::ApiError;
use crate::request_log::RequestLog;

/// The codes of the errors that say to try again later.
const REFUSALS: [&str; 8] = [
    "queue_full",
    "key_queue_full",
    "queue_too_long",
    "queue_timeout",
    "not_ready",
    "load_failed",
    "too_many_connections",
    "too_many_bodies",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    Completed,
    Cancelled,
    Invalid,
    Refused,
    Failed,
}

impl Outcome {
    const ALL: [Self; 5] = [Self::Completed, Self::Cancelled, Self::Invalid, Self::Refused, Self::Failed];

    pub(crate) fn of(error: &ApiError) -> Self {
        match error.status {
            _ if error.says_to_try_later() => Self::Refused,
            status if status.is_client_error() => Self::Invalid,
            _ => Self::Failed,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Completed => "completed",
            Self::Cancelled => "cancelled",
            Self::Invalid => "invalid",
            Self::Refused => "refused",
            Self::Failed => "failed",
        }
    }
}

pub(crate) struct Outcomes {
    requests: IntCounterVec,
    refusals: IntCounterVec,
}

impl Outcomes {
    pub(crate) fn new(registry: &Registry, model: &str) -> Self {
        let options = |name, help| options(name, help).const_label("model", model);
        let requests = options("requests_total", "Requests to a model, by how they ended.");
        let refusals =
            options("refused_requests_total", "Requests that were told to try later, by the error's code.");
        Self {
            requests: counters(registry, requests, "outcome", &Outcome::ALL.map(Outcome::name)),
            refusals: counters(registry, refusals, "reason", &REFUSALS),
        }
    }

    pub(crate) fn count(&self, outcome: Outcome, error: Option<&ApiError>) {
        self.requests.with_label_values(&[outcome.name()]).inc();
        if let Some(code) = error.and_then(ApiError::code).filter(|_| outcome == Outcome::Refused) {
            self.refusals.with_label_values(&[code]).inc();
        }
    }

    pub(crate) fn refused(&self) -> u64 {
        self.requests.with_label_values(&[Outcome::Refused.name()]).get()
    }

    /// Counts and logs a request that ended before it came to a model's queue.
    pub(crate) fn record_rejection(&self, log: &RequestLog, key: Option<&str>, error: &ApiError) {
        let outcome = Outcome::of(error);
        self.count(outcome, Some(error));
        log.write_refusal(key, error.status, &error.detail, outcome.name());
    }
}
