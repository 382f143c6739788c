//! A request's side of a pool.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use tokio::sync::{Semaphore, oneshot};
use tokio::time::{Instant, timeout_at};

use super::{Pool, State};
use crate::caller::Tenant;
use crate::dispatch::request::Activity;
use crate::dispatch::scheduler::{Event, ReplicaId, Report, TicketId, Work};
use crate::dispatch::worker::Worker;
use crate::error::ApiError;

/// How many of a tenant's prompts may be checked at once, for each replica. Clients may share a key, so one
/// slow prompt must not block the others.
const CHECKS_A_REPLICA: usize = 2;

/// The right to run one request on a worker.
pub(crate) struct Lease {
    pub replica: ReplicaId,
    /// As operators know the replica.
    pub id: usize,
    pub model: String,
    pub worker: Worker,
    pub tokens_in_use: Arc<AtomicUsize>,
}

type Answer = oneshot::Receiver<Result<Box<Lease>, ApiError>>;

/// A request's place: while it is checked, in the queue, and then on a replica. Dropping it gives the place up.
pub(crate) struct Ticket {
    pool: Arc<Pool>,
    id: TicketId,
    answer: Answer,
    /// `None` while a worker may be running the request.
    report: Option<Report>,
}

/// What a request needs to have its prompt checked.
pub(crate) struct Checkers {
    pool: Arc<Pool>,
    /// Spreads requests over the replicas.
    rotation: TicketId,
    /// When to stop waiting for a replica, if there is none.
    deadline: Instant,
    pub turns: Arc<Semaphore>,
}

impl Checkers {
    pub(crate) fn new(pool: &Arc<Pool>, tenant: Tenant) -> Self {
        let mut state = pool.lock();
        state.checks.retain(|_, turns| turns.strong_count() > 0);
        let turns = state.checks.get(&(pool.id, tenant.id)).and_then(Weak::upgrade);
        let replicas =
            state.replicas_of(pool.id).filter(|(_, replica)| !replica.seat.claim.is_reader).count();
        let turns = turns.unwrap_or_else(|| Arc::new(Semaphore::new(CHECKS_A_REPLICA * replicas.max(1))));
        state.checks.insert((pool.id, tenant.id), Arc::downgrade(&turns));
        let deadline = Instant::now() + state.scheduler.limits().max_wait;
        Self { pool: Arc::clone(pool), rotation: state.last_ticket, deadline, turns }
    }

    /// The best first. If there is none but one is expected, it waits for that.
    pub(crate) async fn workers(&self) -> Vec<(ReplicaId, Worker)> {
        loop {
            let changed = self.change();
            {
                let state = self.pool.lock();
                let replicas = state.scheduler.checkers(self.pool.id, self.rotation).into_iter();
                let workers =
                    Vec::from_iter(replicas.filter_map(|replica| Some((replica, state.worker(replica)?))));
                if !workers.is_empty() || !state.scheduler.expects_replica(self.pool.id) {
                    return workers;
                }
            }
            if !changed.await {
                return Vec::new();
            }
        }
    }

    /// Whether the workers change after this call, within the time that a request may wait.
    pub(crate) fn change(&self) -> impl Future<Output = bool> {
        let changed = self.pool.dispatcher.changed.notified();
        async { timeout_at(self.deadline, changed).await.is_ok() }
    }

    pub(crate) fn expects_worker(&self) -> bool {
        self.pool.lock().scheduler.expects_replica(self.pool.id)
    }

    pub(crate) fn report_silence(&self, replica: ReplicaId, worker: Worker) {
        self.pool.lock().apply(Event::Probed(replica));
        wait_until_responsive(&self.pool, replica, worker);
    }
}

/// Gives a silent replica requests again as soon as its worker answers.
fn wait_until_responsive(pool: &Arc<Pool>, replica: ReplicaId, worker: Worker) {
    let pool = Arc::clone(pool);
    tokio::spawn(async move {
        if worker.progress().await.is_ok() {
            pool.lock().apply(Event::ProbeEnded(replica));
        }
    });
}

fn expect_answer(state: &mut State, ticket: TicketId) -> Answer {
    let (waiter, answer) = oneshot::channel();
    state.waiters.insert(ticket, waiter);
    answer
}

impl Ticket {
    /// A refusal comes from [`Self::lease`], at once or later.
    pub(crate) fn new(
        pool: &Arc<Pool>,
        tenant: Tenant,
        bytes: usize,
        activity: &Arc<Activity>,
    ) -> (Self, Checkers) {
        let mut state = pool.lock();
        state.last_ticket += 1;
        let id = state.last_ticket;
        let answer = expect_answer(&mut state, id);
        state.requests.insert(id, (pool.id, Arc::clone(activity)));
        state.apply(Event::Came { ticket: id, model: pool.id, tenant, bytes });
        let ticket = Self { pool: Arc::clone(pool), id, answer, report: Some(Report::default()) };
        drop(state);
        (ticket, Checkers::new(pool, tenant))
    }

    /// Joins the queue, once the request is known to be good.
    pub(crate) fn enqueue(&self, work: Work) {
        self.pool.lock().apply(Event::Checked(self.id, work));
    }

    /// From a lease on, dropping the ticket without [`Self::worker_stopped`] has the worker killed.
    pub(crate) async fn lease(&mut self) -> Result<Box<Lease>, ApiError> {
        let lease = (&mut self.answer).await.expect("a waiter is kept until it is answered")?;
        self.report = None;
        Ok(lease)
    }

    pub(crate) fn client_left(&self) {
        self.pool.lock().apply(Event::Abandoned(self.id));
    }

    pub(crate) fn worker_stopped(mut self, report: Report) {
        let mut state = self.pool.lock();
        if let Some(replica) = state.scheduler.holder(self.id).and_then(|replica| state.replica_mut(replica))
        {
            report.measured.inspect(|&(_, timings)| replica.note(timings));
            let worker = &mut replica.worker;
            worker.has_answered = true;
            worker.cache_bytes = report.cache.as_ref().map_or(worker.cache_bytes, |cache| cache.bytes);
        }
        drop(state);
        self.report = Some(report);
    }

    /// Has the worker killed, and waits for another.
    pub(crate) fn try_again(&mut self) {
        self.wait_again(Event::Broke { ticket: self.id, again: true });
    }

    /// Gives back a silent worker that was never sent the request, and waits for a lease again.
    pub(crate) fn decline(&mut self, worker: Worker) {
        let replica = self.pool.lock().scheduler.holder(self.id);
        self.wait_again(Event::Declined(self.id));
        if let Some(replica) = replica {
            wait_until_responsive(&self.pool, replica, worker);
        }
    }

    fn wait_again(&mut self, event: Event) {
        let mut state = self.pool.lock();
        (self.answer, self.report) = (expect_answer(&mut state, self.id), Some(Report::default()));
        state.apply(event);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = self.pool.lock();
        state.waiters.remove(&self.id);
        state.requests.remove(&self.id);
        self.pool.dispatcher.request_ended.notify_waiters();
        state.apply(match self.report.take() {
            Some(report) => Event::Ended(self.id, report),
            None => Event::Broke { ticket: self.id, again: false },
        });
    }
}
