//! One model's replicas, as the router and the supervisor share them. Carries out the scheduler's decisions.

mod slot;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tokio::sync::{oneshot, watch};

use crate::error::ApiError;
use crate::metrics::Metrics;
use crate::replica::{Replica, Seat};
use crate::scheduler::{Decision, Event, ReplicaState, Scheduler, TicketId};
use crate::worker::Worker;
pub use slot::{Probe, Slot, WorkerHandle};

pub(crate) struct Snapshot<'a> {
    pub model: &'a str,
    pub replicas: Vec<(ReplicaState, Replica)>,
    pub waiting: usize,
}

/// The right to run one request on a worker.
pub(crate) struct Lease {
    /// Its id.
    pub replica: usize,
    pub worker: Worker,
}

pub(crate) struct Pool {
    /// The model's id, and then its other names.
    pub names: Vec<String>,
    pub metrics: Metrics,
    state: Mutex<State>,
}

struct State {
    scheduler: Scheduler,
    replicas: Vec<Replica>,
    /// By replica: tells its supervisor to end the worker.
    verdicts: Vec<watch::Sender<Option<Decision>>>,
    waiters: HashMap<TicketId, oneshot::Sender<Lease>>,
    last_ticket: TicketId,
}

impl State {
    fn apply(&mut self, event: Event) {
        match self.scheduler.handle(event, Instant::now()) {
            Some(Decision::Start { ticket, replica }) => {
                let worker = self.worker(replica).expect("only a ready replica is idle");
                let waiter = self.waiters.remove(&ticket).expect("every queued ticket has a waiter");
                // If the waiter has just left, its ticket is about to free the replica.
                drop(waiter.send(Lease { replica: self.replicas[replica].seat.id, worker }));
            }
            verdict @ Some(Decision::Kill { replica } | Decision::Retired { replica }) => {
                self.verdicts[replica].send_replace(verdict);
            }
            None => {}
        }
    }

    fn worker(&self, replica: usize) -> Option<Worker> {
        self.replicas[replica].worker.serving.as_ref().map(|(socket, _)| Worker::at(socket.clone()))
    }

    fn check_room(&self) -> Result<(), ApiError> {
        if !self.scheduler.replicas().iter().any(|replica| replica.can_serve()) {
            Err(ApiError::not_ready())
        } else if !self.scheduler.has_room() {
            let message = "every replica is busy and the queue is full; try again later";
            Err(ApiError::overloaded("queue_full", message, self.scheduler.time_to_next_place()))
        } else {
            Ok(())
        }
    }
}

impl Pool {
    pub(crate) fn new(names: Vec<String>, queue_places: usize, metrics: Metrics) -> Self {
        let state = State {
            scheduler: Scheduler::new(queue_places),
            replicas: Vec::new(),
            verdicts: Vec::new(),
            waiters: HashMap::new(),
            last_ticket: 0,
        };
        Self { names, metrics, state: Mutex::new(state) }
    }

    pub(crate) fn add_replica(self: &Arc<Self>, seat: Seat) -> Slot {
        let mut state = self.lock();
        let replica = state.scheduler.add_replica(seat.prefill_threads);
        state.replicas.push(Replica { seat, ..Replica::default() });
        state.verdicts.push(watch::Sender::new(None));
        Slot { pool: Arc::clone(self), replica }
    }

    pub(crate) fn snapshot(&self) -> Snapshot<'_> {
        let state = self.lock();
        let replicas =
            state.scheduler.replicas().iter().copied().zip(state.replicas.iter().cloned()).collect();
        Snapshot { model: &self.names[0], replicas, waiting: state.scheduler.waiting() }
    }

    /// The workers that can check a request: idle ones first, and last those that may have stalled.
    pub(crate) fn workers_to_ask(&self) -> Vec<Worker> {
        let state = self.lock();
        let states = state.scheduler.replicas();
        let mut replicas: Vec<_> = (0..states.len()).filter(|&replica| states[replica].can_serve()).collect();
        replicas.sort_by_key(|&replica| {
            (state.scheduler.is_silent(replica), states[replica] != ReplicaState::Idle)
        });
        replicas.into_iter().filter_map(|replica| state.worker(replica)).collect()
    }

    pub(crate) fn admit(self: &Arc<Self>) -> Result<Ticket, ApiError> {
        let mut state = self.lock();
        state.check_room()?;
        state.last_ticket += 1;
        let (id, (waiter, lease)) = (state.last_ticket, oneshot::channel());
        state.waiters.insert(id, waiter);
        state.apply(Event::Admitted(id));
        Ok(Ticket { pool: Arc::clone(self), id, lease, worker_may_be_running: false })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A request's place: while it is checked, in the queue, and then on a replica. Dropping it gives the place up.
pub(crate) struct Ticket {
    pool: Arc<Pool>,
    id: TicketId,
    lease: oneshot::Receiver<Lease>,
    worker_may_be_running: bool,
}

impl Ticket {
    /// Joins the queue, once the request is known to be good.
    pub(crate) fn enqueue(&self) {
        self.pool.lock().apply(Event::Arrived(self.id));
    }

    /// From here on, dropping the ticket without [`Self::worker_stopped`] has the worker killed.
    pub(crate) async fn lease(&mut self) -> Lease {
        let lease = (&mut self.lease).await.expect("a waiter is kept until its ticket is dropped");
        self.worker_may_be_running = true;
        lease
    }

    pub(crate) fn client_left(&self) {
        self.pool.lock().apply(Event::Abandoned(self.id));
    }

    pub(crate) fn worker_stopped(mut self) {
        let mut state = self.pool.lock();
        if let Some(replica) = state.scheduler.holder(self.id) {
            state.replicas[replica].worker.has_answered = true;
        }
        drop(state);
        self.worker_may_be_running = false;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = self.pool.lock();
        state.waiters.remove(&self.id);
        state.apply(if self.worker_may_be_running { Event::Broke(self.id) } else { Event::Ended(self.id) });
    }
}
