//! What all pools share: the scheduler, and all that its decisions are carried out on.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, Semaphore, oneshot, watch};

use super::Lease;
use crate::dispatch::replica::Replica;
use crate::dispatch::request::Activity;
use crate::dispatch::scheduler::{
    Decision, Event, Limits, ModelId, Order, Refusal, ReplicaId, Scheduler, TicketId,
};
use crate::dispatch::worker::Worker;
use crate::error::ApiError;

pub(crate) struct Dispatcher {
    state: Mutex<State>,
    /// A worker became ready, or none is expected any longer.
    pub(super) changed: Notify,
    pub(super) request_ended: Notify,
}

pub(super) struct State {
    pub scheduler: Scheduler,
    pub replicas: BTreeMap<ReplicaId, Entry>,
    pub requests: BTreeMap<TicketId, (ModelId, Arc<Activity>)>,
    pub waiters: HashMap<TicketId, oneshot::Sender<Result<Box<Lease>, ApiError>>>,
    /// By model and tenant: bounds its requests that are being checked, so that others' never wait behind many.
    pub checks: HashMap<(ModelId, u128), Weak<Semaphore>>,
    pub last_ticket: TicketId,
    pub last_replica: ReplicaId,
    alarm: watch::Sender<Option<Instant>>,
}

pub(super) struct Entry {
    pub model: ModelId,
    pub replica: Replica,
    /// The newest one for its supervisor, until its worker is gone.
    pub order: watch::Sender<Option<Order>>,
    /// So that it must not lend them.
    pub are_cores_taken: watch::Sender<bool>,
}

impl State {
    pub(super) fn apply(&mut self, event: Event) {
        // By the clock that also rings the alarms, which a test can move.
        let decisions = self.scheduler.handle(event, tokio::time::Instant::now().into_std());
        // First, so that lenders give way before the work that takes their cores begins.
        for (&replica, entry) in &self.replicas {
            let are_taken = !self.scheduler.may_lend(replica);
            entry.are_cores_taken.send_if_modified(|were| std::mem::replace(were, are_taken) != are_taken);
        }
        for decision in decisions {
            match decision {
                Decision::Start { ticket, replica } => {
                    let worker = self.worker(replica).expect("only a ready replica is idle");
                    let Replica { seat, worker: record, .. } = &self.replicas[&replica].replica;
                    let (model, tokens_in_use) = (seat.model.clone(), Arc::clone(&record.tokens_in_use));
                    self.answer(
                        ticket,
                        Ok(Box::new(Lease { replica, id: seat.id, model, worker, tokens_in_use })),
                    );
                }
                Decision::Refuse { ticket, why, retry_after } => {
                    self.answer(ticket, Err(refusal(why, retry_after)))
                }
                Decision::Supervise { replica, order } => {
                    _ = self.replicas[&replica].order.send_replace(Some(order))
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

    pub(super) fn worker(&self, replica: ReplicaId) -> Option<Worker> {
        self.replicas.get(&replica)?.replica.worker.client.clone()
    }

    /// With its reader.
    pub(super) fn replicas_of(&self, model: ModelId) -> impl Iterator<Item = (ReplicaId, &Replica)> {
        self.replicas
            .iter()
            .filter(move |(_, entry)| entry.model == model)
            .map(|(&id, entry)| (id, &entry.replica))
    }

    /// `None` once it has been removed.
    pub(super) fn replica_mut(&mut self, replica: ReplicaId) -> Option<&mut Replica> {
        self.replicas.get_mut(&replica).map(|entry| &mut entry.replica)
    }
}

fn refusal(why: Refusal, retry_after: Duration) -> ApiError {
    let (code, cause) = match why {
        Refusal::NoReplica => return ApiError::not_ready(),
        Refusal::LoadFailed => return ApiError::load_failed(),
        Refusal::QueueFull => ("queue_full", "every replica is busy and the queue is full".into()),
        Refusal::KeysQueueFull => {
            ("key_queue_full", "this API key has as many waiting requests as it may".into())
        }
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

impl Dispatcher {
    pub(crate) fn new(limits: Limits) -> Self {
        let state = State {
            scheduler: Scheduler::new(limits),
            replicas: BTreeMap::new(),
            requests: BTreeMap::new(),
            waiters: HashMap::new(),
            checks: HashMap::new(),
            last_ticket: 0,
            last_replica: 0,
            alarm: watch::Sender::new(None),
        };
        Self { state: Mutex::new(state), changed: Notify::new(), request_ended: Notify::new() }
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

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
