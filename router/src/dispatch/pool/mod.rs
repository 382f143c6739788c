//! One model's replicas, as the router and the supervisor share them. Carries out the scheduler's decisions.

mod lenders;
mod slot;
mod ticket;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use numaserve_protocol::Loaded;
use tokio::sync::{Notify, Semaphore, oneshot, watch};

use crate::dispatch::counters::Metrics;
use crate::dispatch::replica::{Replica, Seat};
use crate::dispatch::scheduler::{Decision, Event, Limits, Refusal, ReplicaState, Scheduler, TicketId};
use crate::dispatch::worker::Worker;
use crate::error::ApiError;
pub use slot::{Probe, Slot, WorkerHandle};
pub(crate) use ticket::{Checkers, Lease, Ticket};

/// What a pool's replicas serve. A reload can change it.
pub(crate) struct Model {
    /// Its id, and then its other names.
    pub names: Vec<String>,
    pub metrics: Arc<Metrics>,
}

impl Model {
    pub(crate) fn id(&self) -> &str {
        &self.names[0]
    }
}

pub(crate) struct Snapshot {
    pub model: Arc<Model>,
    pub replicas: Vec<(ReplicaState, Replica)>,
    pub waiting: usize,
}

impl Snapshot {
    pub(crate) fn serving(&self) -> usize {
        self.replicas.iter().filter(|(state, _)| state.can_serve()).count()
    }

    pub(crate) fn running(&self) -> usize {
        self.replicas.iter().filter(|(state, _)| state.ticket().is_some()).count()
    }
}

pub(crate) struct Pool {
    state: Mutex<State>,
    /// A worker became ready, or none is expected any longer.
    changed: Notify,
}

struct State {
    model: Arc<Model>,
    scheduler: Scheduler,
    replicas: Vec<Replica>,
    /// By replica: tells its supervisor to end the worker.
    verdicts: Vec<watch::Sender<Option<Decision>>>,
    waiters: HashMap<TicketId, oneshot::Sender<Result<Box<Lease>, ApiError>>>,
    /// By tenant: bounds its requests that are being checked, so that others' never wait behind many.
    checks: HashMap<u128, Weak<Semaphore>>,
    last_ticket: TicketId,
    alarm: watch::Sender<Option<Instant>>,
}

impl State {
    fn apply(&mut self, event: Event) {
        // By the clock that also rings the alarms, which a test can move.
        for decision in self.scheduler.handle(event, tokio::time::Instant::now().into_std()) {
            match decision {
                Decision::Start { ticket, replica } => {
                    let worker = self.worker(replica).expect("only a ready replica is idle");
                    let Replica { seat, worker: record, .. } = &self.replicas[replica];
                    let (model, tokens_in_use) = (seat.model.clone(), Arc::clone(&record.tokens_in_use));
                    self.answer(
                        ticket,
                        Ok(Box::new(Lease { replica: seat.id, model, worker, tokens_in_use })),
                    );
                }
                Decision::Refuse { ticket, why, retry_after } => {
                    self.answer(ticket, Err(refusal(why, retry_after)));
                }
                Decision::Kill { replica } | Decision::Retired { replica } => {
                    self.verdicts[replica].send_replace(Some(decision));
                }
            }
        }
        // An alarm that rings early does no harm, so only an earlier one is worth waking the timer for.
        if let Some(due) =
            self.scheduler.alarm().filter(|&due| self.alarm.borrow().is_none_or(|set| due < set))
        {
            self.alarm.send_replace(Some(due));
        }
    }

    fn answer(&mut self, ticket: TicketId, answer: Result<Box<Lease>, ApiError>) {
        let waiter = self.waiters.remove(&ticket).expect("every waiting ticket has a waiter");
        // If the waiter has just left, its ticket is about to free the replica.
        drop(waiter.send(answer));
    }

    fn worker(&self, replica: usize) -> Option<Worker> {
        self.replicas[replica].worker.client.clone()
    }
}

fn refusal(why: Refusal, retry_after: Duration) -> ApiError {
    let (code, cause) = match why {
        Refusal::NoReplica => return ApiError::not_ready(),
        Refusal::QueueFull => ("queue_full", "every replica is busy and the queue is full".into()),
        Refusal::WouldWait(wait) => {
            let seconds = wait.as_secs() + 1;
            ("queue_too_long", format!("the request would wait about {seconds} s, over the server's limit"))
        }
        Refusal::WaitedTooLong => {
            ("queue_timeout", "no replica came free within the server's wait limit".into())
        }
    };
    ApiError::overloaded(code, &format!("{cause}; try again later"), retry_after)
}

impl Pool {
    /// What its workers say of their model. `None` while none has loaded it.
    pub(crate) fn loaded(&self) -> Option<Arc<Loaded>> {
        self.lock().replicas.iter().find_map(|replica| replica.worker.loaded.clone())
    }

    pub(crate) fn new(model: Model, limits: Limits) -> Self {
        let state = State {
            model: Arc::new(model),
            scheduler: Scheduler::new(limits),
            replicas: Vec::new(),
            verdicts: Vec::new(),
            waiters: HashMap::new(),
            checks: HashMap::new(),
            last_ticket: 0,
            alarm: watch::Sender::new(None),
        };
        Self { state: Mutex::new(state), changed: Notify::new() }
    }

    pub(crate) fn model(&self) -> Arc<Model> {
        Arc::clone(&self.lock().model)
    }

    pub(crate) fn metrics(&self) -> Arc<Metrics> {
        Arc::clone(&self.lock().model.metrics)
    }

    pub(crate) fn rename(&self, model: Model) {
        let mut state = self.lock();
        state.replicas.iter_mut().for_each(|replica| replica.seat.model = model.id().into());
        state.model = Arc::new(model);
    }

    pub(crate) fn add_replica(self: &Arc<Self>, seat: Seat) -> Slot {
        let mut state = self.lock();
        let replica = state.scheduler.add_replica(seat.prefill_threads);
        state.replicas.push(Replica { seat, ..Replica::default() });
        state.verdicts.push(watch::Sender::new(None));
        Slot { pool: Arc::clone(self), replica }
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let state = self.lock();
        let replicas = state.scheduler.replicas().zip(state.replicas.iter().cloned()).collect();
        Snapshot { model: Arc::clone(&state.model), replicas, waiting: state.scheduler.waiting() }
    }

    pub(crate) fn tell(&self, event: Event) {
        self.lock().apply(event);
        self.changed.notify_waiters();
    }

    /// Rings the scheduler's alarms, for ever.
    pub(crate) async fn run_alarms(self: Arc<Self>) {
        let mut alarm = self.lock().alarm.subscribe();
        loop {
            let due = *alarm.borrow_and_update();
            let Some(due) = due else {
                drop(alarm.changed().await);
                continue;
            };
            if tokio::time::timeout_at(due.into(), alarm.changed()).await.is_err() {
                let mut state = self.lock();
                state.alarm.send_replace(None);
                state.apply(Event::Alarm);
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
