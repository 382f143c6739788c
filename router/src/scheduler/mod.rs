//! Who runs where. A state machine with no clock, I/O or await: events go in and decisions come out.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

/// Rises with arrival.
pub(crate) type TicketId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReplicaState {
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

#[derive(Clone, Copy, Debug)]
pub(crate) enum Event {
    /// The request holds a place while it is checked.
    Admitted(TicketId),
    Arrived(TicketId),
    /// The client left while the worker was generating.
    Abandoned(TicketId),
    /// The request left the queue, or its worker confirmed that it stopped.
    Ended(TicketId),
    /// The request is over with no such confirmation.
    Broke(TicketId),
    WorkerStarted(usize),
    WorkerReady(usize),
    WorkerExited(usize),
    /// The worker is to get no further request.
    Retire(usize),
    Probed(usize),
    ProbeEnded(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    Start { ticket: TicketId, replica: usize },
    Kill { replica: usize },
    Retired { replica: usize },
}

pub(crate) struct Scheduler {
    replicas: Vec<ReplicaState>,
    threads: Vec<usize>,
    /// Those that have yet to answer their last probe.
    silent: BTreeSet<usize>,
    retiring: BTreeSet<usize>,
    being_checked: BTreeSet<TicketId>,
    queue: BTreeSet<TicketId>,
    queue_places: usize,
    started: BTreeMap<usize, Instant>,
    /// A running average of how long a request holds its replica.
    usual_duration: Option<Duration>,
}

impl Scheduler {
    pub(crate) fn new(queue_places: usize) -> Self {
        Self {
            replicas: Vec::new(),
            threads: Vec::new(),
            silent: BTreeSet::new(),
            retiring: BTreeSet::new(),
            being_checked: BTreeSet::new(),
            queue: BTreeSet::new(),
            queue_places,
            started: BTreeMap::new(),
            usual_duration: None,
        }
    }

    /// Gives its index.
    pub(crate) fn add_replica(&mut self, threads: usize) -> usize {
        self.threads.push(threads);
        self.replicas.push(ReplicaState::Loading);
        self.replicas.len() - 1
    }

    /// A ticket that holds no replica is waiting, or its worker has already gone.
    pub(crate) fn holder(&self, ticket: TicketId) -> Option<usize> {
        self.replicas.iter().position(|replica| replica.ticket() == Some(ticket))
    }

    pub(crate) fn replicas(&self) -> &[ReplicaState] {
        &self.replicas
    }

    pub(crate) fn is_silent(&self, replica: usize) -> bool {
        self.silent.contains(&replica)
    }

    pub(crate) fn waiting(&self) -> usize {
        self.queue.len()
    }

    /// Whether a request may be admitted.
    pub(crate) fn has_room(&self) -> bool {
        let idle = self.replicas.iter().filter(|&&replica| replica == ReplicaState::Idle).count();
        self.being_checked.len() + self.queue.len() < self.queue_places.saturating_add(idle)
    }

    /// About how long it takes for a place in the queue to open.
    pub(crate) fn time_to_next_place(&self) -> Duration {
        let serving = self.replicas.iter().filter(|replica| replica.can_serve()).count();
        self.usual_duration.unwrap_or_default() / u32::try_from(serving.max(1)).unwrap_or(u32::MAX)
    }

    /// No event frees more than one replica or adds more than one request, so one decision is enough.
    pub(crate) fn handle(&mut self, event: Event, now: Instant) -> Option<Decision> {
        let holder = |ticket| self.holder(ticket);
        match event {
            Event::Admitted(ticket) => drop(self.being_checked.insert(ticket)),
            Event::Arrived(ticket) => {
                self.being_checked.remove(&ticket);
                self.queue.insert(ticket);
            }
            Event::Abandoned(ticket) => {
                let replica = holder(ticket)?;
                self.replicas[replica] = ReplicaState::Stopping(ticket);
            }
            Event::Ended(ticket) => match holder(ticket) {
                Some(replica) => self.free(replica, now),
                None => {
                    self.being_checked.remove(&ticket);
                    self.queue.remove(&ticket);
                }
            },
            Event::Broke(ticket) => {
                let replica = holder(ticket)?;
                self.replicas[replica] = ReplicaState::Down;
                return Some(Decision::Kill { replica });
            }
            Event::WorkerStarted(replica) => self.replicas[replica] = ReplicaState::Loading,
            Event::WorkerReady(replica) => self.replicas[replica] = ReplicaState::Idle,
            Event::WorkerExited(replica) => {
                self.replicas[replica] = ReplicaState::Down;
                self.retiring.remove(&replica);
            }
            Event::Probed(replica) => drop(self.silent.insert(replica)),
            Event::ProbeEnded(replica) => drop(self.silent.remove(&replica)),
            Event::Retire(replica) => drop(self.retiring.insert(replica)),
        }
        if let Some(&replica) =
            self.retiring.iter().find(|&&replica| self.replicas[replica] == ReplicaState::Idle)
        {
            self.replicas[replica] = ReplicaState::Down;
            return Some(Decision::Retired { replica });
        }
        let idle = (0..self.replicas.len()).filter(|&replica| self.replicas[replica] == ReplicaState::Idle);
        let replica =
            idle.min_by_key(|&replica| (self.is_silent(replica), Reverse(self.threads[replica])))?;
        let ticket = self.queue.pop_first()?;
        self.replicas[replica] = ReplicaState::Busy(ticket);
        self.started.insert(replica, now);
        Some(Decision::Start { ticket, replica })
    }

    fn free(&mut self, replica: usize, now: Instant) {
        self.replicas[replica] = ReplicaState::Idle;
        let took = now - self.started[&replica];
        self.usual_duration = Some(self.usual_duration.map_or(took, |usual| (usual * 3 + took) / 4));
    }
}

#[cfg(test)]
mod tests;
