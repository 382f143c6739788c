//! The replicas, as the router and the supervisor share them. Carries out the scheduler's decisions.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use numaserve_protocol::Loaded;
use serde::Serialize;
use tokio::sync::{Notify, oneshot};

use crate::error::ApiError;
use crate::metrics::Metrics;
use crate::scheduler::{Decision, Event, ReplicaState, Scheduler, TicketId};
use crate::worker::Worker;

/// Where a replica runs, in OS indexes.
#[derive(Clone, Debug, Serialize)]
pub struct Placement {
    pub nodes: Vec<usize>,
    pub cpus: Vec<usize>,
}

/// A worker that can serve.
#[derive(Clone, Debug)]
pub struct Serving {
    pub socket: PathBuf,
    pub loaded: Loaded,
    /// The measured share of its anonymous memory that is on its own nodes.
    pub local_memory_ratio: Option<f64>,
    /// Whether the kernel has a strict memory policy for it.
    pub memory_bound: bool,
}

#[derive(Clone)]
pub(crate) struct Replica {
    pub placement: Placement,
    pub pid: Option<u32>,
    pub serving: Option<Serving>,
    pub starts: u64,
    kill: Arc<Notify>,
}

pub(crate) struct Snapshot {
    pub replicas: Vec<(ReplicaState, Replica)>,
    pub waiting: usize,
}

/// The right to run one request on a worker.
pub(crate) struct Lease {
    pub replica: usize,
    pub worker: Worker,
}

pub struct Fleet {
    state: Mutex<State>,
    pub(crate) metrics: Metrics,
}

struct State {
    scheduler: Scheduler,
    replicas: Vec<Replica>,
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
                drop(waiter.send(Lease { replica, worker }));
            }
            Some(Decision::Kill { replica }) => self.replicas[replica].kill.notify_one(),
            None => {}
        }
    }

    fn worker(&self, replica: usize) -> Option<Worker> {
        self.replicas[replica].serving.as_ref().map(|serving| Worker::at(serving.socket.clone()))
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

impl Fleet {
    pub fn new(placements: Vec<Placement>, queue_places: usize) -> Arc<Self> {
        let replica =
            |placement| Replica { placement, pid: None, serving: None, starts: 0, kill: Arc::default() };
        let state = State {
            scheduler: Scheduler::new(placements.len(), queue_places),
            replicas: placements.into_iter().map(replica).collect(),
            waiters: HashMap::new(),
            last_ticket: 0,
        };
        Arc::new(Self { state: Mutex::new(state), metrics: Metrics::new() })
    }

    /// Records a new worker process. Dropping the handle records its exit.
    pub fn worker_started(self: &Arc<Self>, replica: usize, pid: Option<u32>) -> WorkerHandle {
        let (mut state, kill) = (self.lock(), Arc::<Notify>::default());
        let record = &mut state.replicas[replica];
        (record.pid, record.kill, record.starts) = (pid, Arc::clone(&kill), record.starts + 1);
        state.apply(Event::WorkerStarted(replica));
        WorkerHandle { fleet: Arc::clone(self), replica, kill }
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let state = self.lock();
        let replicas =
            state.scheduler.replicas().iter().copied().zip(state.replicas.iter().cloned()).collect();
        Snapshot { replicas, waiting: state.scheduler.waiting() }
    }

    /// The workers that can check a request, idle ones first.
    pub(crate) fn workers_to_ask(&self) -> Vec<Worker> {
        let state = self.lock();
        let states = state.scheduler.replicas();
        let mut replicas: Vec<_> = (0..states.len()).filter(|&replica| states[replica].can_serve()).collect();
        replicas.sort_by_key(|&replica| states[replica] != ReplicaState::Idle);
        replicas.into_iter().filter_map(|replica| state.worker(replica)).collect()
    }

    pub(crate) fn admit(self: &Arc<Self>) -> Result<Ticket, ApiError> {
        let mut state = self.lock();
        state.check_room()?;
        state.last_ticket += 1;
        let (id, (waiter, lease)) = (state.last_ticket, oneshot::channel());
        state.waiters.insert(id, waiter);
        state.apply(Event::Admitted(id));
        Ok(Ticket { fleet: Arc::clone(self), id, lease, worker_may_be_running: false })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A request's place: while it is checked, in the queue, and then on a replica. Dropping it gives the place up.
pub(crate) struct Ticket {
    fleet: Arc<Fleet>,
    id: TicketId,
    lease: oneshot::Receiver<Lease>,
    worker_may_be_running: bool,
}

impl Ticket {
    /// Joins the queue, once the request is known to be good.
    pub(crate) fn enqueue(&self) {
        self.fleet.lock().apply(Event::Arrived(self.id));
    }

    /// From here on, dropping the ticket without [`Self::worker_stopped`] has the worker killed.
    pub(crate) async fn lease(&mut self) -> Lease {
        let lease = (&mut self.lease).await.expect("a waiter is kept until its ticket is dropped");
        self.worker_may_be_running = true;
        lease
    }

    pub(crate) fn client_left(&self) {
        self.fleet.lock().apply(Event::Abandoned(self.id));
    }

    pub(crate) fn worker_stopped(mut self) {
        self.worker_may_be_running = false;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = self.fleet.lock();
        state.waiters.remove(&self.id);
        state.apply(if self.worker_may_be_running { Event::Broke(self.id) } else { Event::Ended(self.id) });
    }
}

/// The supervisor's hold on one worker process.
pub struct WorkerHandle {
    fleet: Arc<Fleet>,
    replica: usize,
    kill: Arc<Notify>,
}

impl WorkerHandle {
    pub fn ready(&self, serving: Serving) {
        let mut state = self.fleet.lock();
        state.replicas[self.replica].serving = Some(serving);
        state.apply(Event::WorkerReady(self.replica));
    }

    /// Completes when the worker can no longer be trusted to be idle, and must be killed.
    pub async fn condemned(&self) {
        self.kill.notified().await;
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        let mut state = self.fleet.lock();
        let record = &mut state.replicas[self.replica];
        (record.pid, record.serving) = (None, None);
        state.apply(Event::WorkerExited(self.replica));
    }
}
