//! One replica, as the scheduler sees it.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use numaserve_protocol::{BLOCK_TOKENS, CacheReport};

use super::estimate::{Effort, Pace, Record, Work};
use super::{Cores, ModelId, ReplicaId, TicketId};
use crate::caller::Tenant;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ReplicaState {
    /// It has no worker, and gets one when a request needs it.
    #[default]
    Unloaded,
    Loading,
    Idle,
    Busy(TicketId),
    /// Its client has left, but the worker has not yet confirmed that it stopped.
    Stopping(TicketId),
    Down,
}

impl ReplicaState {
    pub(crate) const NAMES: [&str; 6] = ["unloaded", "loading", "idle", "busy", "stopping", "down"];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Unloaded => "unloaded",
            Self::Loading => "loading",
            Self::Idle => "idle",
            Self::Busy(_) => "busy",
            Self::Stopping(_) => "stopping",
            Self::Down => "down",
        }
    }

    pub(crate) fn ticket(self) -> Option<TicketId> {
        if let Self::Busy(ticket) | Self::Stopping(ticket) = self { Some(ticket) } else { None }
    }

    pub(crate) fn can_serve(self) -> bool {
        self == Self::Idle || self.ticket().is_some()
    }
}

/// What a replica takes of the machine, and when.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claim {
    /// Where it computes. Of the replicas that share one, only one computes or loads at a time.
    pub cpus: Vec<usize>,
    /// Of each of the memories that have a budget.
    pub bytes: Vec<u64>,
    pub residence: Residence,
    /// Its model shares its cores and its memory with other models.
    pub takes_turns: bool,
    /// It has the vocabulary alone, and checks the requests of a model that is not loaded.
    pub is_reader: bool,
}

impl Claim {
    /// What the time to load it is in proportion to.
    pub(super) fn size(&self) -> f64 {
        self.bytes.iter().sum::<u64>().max(1) as f64
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Residence {
    #[default]
    Always,
    OnDemand {
        /// It is unloaded after this long without a request.
        idle_limit: Option<Duration>,
    },
}

/// The request that was started last.
pub(super) struct Job {
    pub since: Instant,
    pub expected: Effort,
    pub longest: Effort,
    pub prefixes: Vec<u64>,
}

/// Why a worker is to go once it is idle.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Leaving {
    Retired,
    Unloaded,
}

/// A worker's time in memory.
#[derive(Clone, Copy)]
pub(super) struct Stay {
    /// When it began to load, and then when it was ready.
    pub since: Instant,
    pub last_used: Instant,
    pub requests: usize,
}

/// The request that a load is for. Its tenant is charged for the cores meanwhile.
pub(super) struct Sponsor {
    pub cores: Cores,
    pub tenant: Tenant,
    pub ticket: TicketId,
}

#[derive(Default)]
pub(super) struct Lane {
    pub model: ModelId,
    pub claim: Claim,
    /// The other replicas that share a CPU with it.
    pub rivals: Vec<ReplicaId>,
    pub state: ReplicaState,
    /// From when it is told to load until its process is gone. One that is loading without it waits for room.
    pub stay: Option<Stay>,
    /// It is to load when it can, though no request asks for it.
    pub is_wanted: bool,
    pub sponsor: Option<Sponsor>,
    /// Its last load failed, so it disturbs the other models again only for a request.
    pub has_failed: bool,
    /// It broke off a request, and may compute until it is killed.
    pub is_runaway: bool,
    /// It has yet to answer its last probe.
    pub is_silent: bool,
    pub leaving: Option<Leaving>,
    pub record: Record,
    pub job: Option<Job>,
    /// The prefixes that its worker can go on from.
    cached: HashSet<u64>,
}

impl Lane {
    pub(super) fn of(model: ModelId) -> Self {
        Self { model, is_wanted: true, ..Self::default() }
    }

    /// As operators see it: one that waits for its turn to load is loading.
    pub(super) fn shown_state(&self) -> ReplicaState {
        if self.state == ReplicaState::Unloaded && self.is_wanted {
            ReplicaState::Loading
        } else {
            self.state
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.state == ReplicaState::Idle
    }

    pub(super) fn is_loading(&self) -> bool {
        self.state == ReplicaState::Loading
    }

    pub(super) fn is_on_demand(&self) -> bool {
        self.claim.residence != Residence::Always
    }

    pub(super) fn takes_requests(&self) -> bool {
        self.state.can_serve() && self.leaving.is_none() && !self.claim.is_reader
    }

    /// It takes requests, or will once it has loaded.
    pub(super) fn is_resident(&self) -> bool {
        self.takes_requests() || self.is_loading() && !self.claim.is_reader
    }

    pub(super) fn can_load(&self) -> bool {
        self.state == ReplicaState::Unloaded && self.stay.is_none()
    }

    pub(super) fn holds_cores(&self) -> bool {
        self.is_loading() || self.state.ticket().is_some() || self.is_runaway
    }

    /// Its memory is in use or promised, and is not about to be freed.
    pub(super) fn keeps_memory(&self) -> bool {
        self.is_loading() || self.state.can_serve() && self.leaving.is_none()
    }

    pub(super) fn note(&mut self, report: CacheReport) {
        report.lost.iter().for_each(|prefix| _ = self.cached.remove(prefix));
        self.cached.extend(report.gained);
    }

    pub(super) fn lose_worker(&mut self, state: ReplicaState) {
        (self.state, self.leaving, self.job, self.cached) = (state, None, None, HashSet::new());
        (self.is_runaway, self.is_silent) = (false, false);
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
