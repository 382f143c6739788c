//! One replica, as the scheduler sees it.

use std::collections::HashSet;
use std::time::Instant;

use numaserve_protocol::{BLOCK_TOKENS, CacheReport};

use super::TicketId;
use super::estimate::{Effort, Pace, Record, Work};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ReplicaState {
    #[default]
    Loading,
    Idle,
    Busy(TicketId),
    /// Its client has left, but the worker has not yet confirmed that it stopped.
    Stopping(TicketId),
    Down,
}

impl ReplicaState {
    pub(crate) const NAMES: [&str; 5] = ["loading", "idle", "busy", "stopping", "down"];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Loading => "loading",
            Self::Idle => "idle",
            Self::Busy(_) => "busy",
            Self::Stopping(_) => "stopping",
            Self::Down => "down",
        }
    }

    pub(crate) fn ticket(self) -> Option<TicketId> {
        match self {
            Self::Busy(ticket) | Self::Stopping(ticket) => Some(ticket),
            Self::Loading | Self::Idle | Self::Down => None,
        }
    }

    pub(crate) fn can_serve(self) -> bool {
        !matches!(self, Self::Loading | Self::Down)
    }
}

/// The request that was started last.
pub(super) struct Job {
    pub since: Instant,
    pub expected: Effort,
    pub longest: Effort,
    pub prefixes: Vec<u64>,
}

#[derive(Default)]
pub(super) struct Lane {
    pub state: ReplicaState,
    pub threads: usize,
    /// It has yet to answer its last probe.
    pub is_silent: bool,
    pub is_retiring: bool,
    pub record: Record,
    pub job: Option<Job>,
    /// The prefixes that its worker can go on from.
    cached: HashSet<u64>,
}

impl Lane {
    pub(super) fn with_threads(threads: usize) -> Self {
        Self { threads, ..Self::default() }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.state == ReplicaState::Idle
    }

    pub(super) fn takes_requests(&self) -> bool {
        self.state.can_serve() && !self.is_retiring
    }

    pub(super) fn note(&mut self, report: CacheReport) {
        report.lost.iter().for_each(|prefix| _ = self.cached.remove(prefix));
        self.cached.extend(report.gained);
    }

    pub(super) fn lose_worker(&mut self) {
        *self =
            Self { state: ReplicaState::Down, threads: self.threads, record: self.record, ..Self::default() };
    }

    /// How much of the prompt it will have in memory when it is next free.
    pub(super) fn cached_tokens(&self, work: &Work) -> usize {
        let saved =
            work.prefixes.iter().rposition(|prefix| self.cached.contains(prefix)).map_or(0, |last| last + 1);
        let shared = |job: &Job| job.prefixes.iter().zip(&work.prefixes).take_while(|(a, b)| a == b).count();
        BLOCK_TOKENS * saved.max(self.running().map_or(0, shared))
    }

    pub(super) fn seconds_until_free(&self, pace: Pace, now: Instant) -> f64 {
        self.running().map_or(0.0, |job| {
            let elapsed = (now - job.since).as_secs_f64();
            // An answer that has run long tends to run longer.
            let left = (pace.seconds(job.expected) - elapsed).max(elapsed / 2.0);
            left.min(pace.seconds(job.longest) - elapsed).max(0.0)
        })
    }

    fn running(&self) -> Option<&Job> {
        self.job.as_ref().filter(|_| matches!(self.state, ReplicaState::Busy(_)))
    }
}
