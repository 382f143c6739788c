//! What the scheduler is told, and what it decides.

use std::time::Duration;

use numaserve_protocol::{CacheReport, Help, Timings, Usage};

use super::estimate::Work;
use super::lane::Claim;
use super::{ModelId, ReplicaId, TicketId};
use crate::caller::Tenant;

/// The bounds of one model's queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub places: usize,
    /// Of the waiting requests' bodies together.
    pub bytes: usize,
    pub max_wait: Duration,
}

/// What a worker says as it stops.
#[derive(Debug, Default)]
pub(crate) struct Report {
    /// If it finished the answer.
    pub measured: Option<(Usage, Timings)>,
    pub help: Help,
    pub cache: Option<CacheReport>,
}

#[derive(Debug)]
pub(crate) enum Event {
    /// The request asks for a place, to hold while it is checked.
    Came {
        ticket: TicketId,
        model: ModelId,
        tenant: Tenant,
        bytes: usize,
    },
    Checked(TicketId, Work),
    /// The client left while the worker was generating.
    Abandoned(TicketId),
    /// The request left the queue, or its worker confirmed that it stopped.
    Ended(TicketId, Report),
    /// Its run is over with no such confirmation. If it is to run `again`, it keeps its turn.
    Broke {
        ticket: TicketId,
        again: bool,
    },
    /// Its worker was silent, and was not sent the request, which keeps its turn.
    Declined(TicketId),
    /// Adds a replica, or changes what one claims.
    Planned {
        replica: ReplicaId,
        model: ModelId,
        claim: Claim,
    },
    /// It has no worker.
    Removed(ReplicaId),
    /// How many bytes the replicas may hold of each memory.
    Budgeted(Vec<u64>),
    /// The model has other files or settings now, of which past requests say nothing.
    Changed(ModelId),
    WorkerReady(ReplicaId),
    WorkerExited(ReplicaId),
    /// Its model is at fault, and so is tried nowhere else until the replica has rested.
    LoadFailed(ReplicaId),
    /// The worker's process is gone, and its memory is free.
    Vacated(ReplicaId),
    /// A replica that is down may start again.
    Rested(ReplicaId),
    /// The worker is to get no further request.
    Retire(ReplicaId),
    Probed(ReplicaId),
    ProbeEnded(ReplicaId),
    /// The time that [`super::Scheduler::alarm`] gave has come.
    Alarm,
    /// The limits hold for requests that come from now on.
    Limited(Limits),
    /// Whether a reload is replacing the model's workers. While it is, requests may wait with none ready.
    Replacing(ModelId, bool),
    /// No worker will be ready again.
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    Start {
        ticket: TicketId,
        replica: ReplicaId,
    },
    /// The scheduler has forgotten the ticket.
    Refuse {
        ticket: TicketId,
        why: Refusal,
        retry_after: Duration,
    },
    Supervise {
        replica: ReplicaId,
        order: Order,
    },
}

/// What a supervisor is to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    Load,
    /// The worker is idle, and its memory is wanted.
    Unload,
    /// The worker is idle, and has been [retired](Event::Retire).
    Retire,
    Kill,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    NoReplica,
    LoadFailed,
    QueueFull,
    KeysQueueFull,
    WouldWait(Duration),
    WaitedTooLong,
}
