//! A request's side of a pool.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use numaserve_protocol::{Generation, Prepared};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{Instant, timeout_at};

use super::{Pool, State};
use crate::error::ApiError;
use crate::scheduler::{Event, Report, Tenant, TicketId, Work};
use crate::worker::Worker;

/// The right to run one request on a worker.
pub(crate) struct Lease {
    /// Its id.
    pub replica: usize,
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
    /// For a replica to come, if there is none.
    deadline: Instant,
    pub turns: Arc<Semaphore>,
}

impl Checkers {
    pub(crate) fn new(pool: &Arc<Pool>, tenant: Tenant) -> Self {
        let mut state = pool.lock();
        state.checks.retain(|_, turns| turns.strong_count() > 0);
        let turns = state.checks.get(&tenant.id).and_then(Weak::upgrade);
        let turns = turns.unwrap_or_else(|| Arc::new(Semaphore::new(state.replicas.len())));
        state.checks.insert(tenant.id, Arc::downgrade(&turns));
        let deadline = Instant::now() + state.scheduler.limits().max_wait;
        Self { pool: Arc::clone(pool), rotation: state.last_ticket, deadline, turns }
    }

    /// The best first. While a reload replaces the only one, it waits for the next as long as a request may.
    pub(crate) async fn workers(&self) -> Vec<Worker> {
        loop {
            let changed = self.pool.changed.notified();
            {
                let state = self.pool.lock();
                let replicas = state.scheduler.checkers(self.rotation).into_iter();
                let workers = Vec::from_iter(replicas.filter_map(|replica| state.worker(replica)));
                if !workers.is_empty() || !state.scheduler.expects_replica() {
                    return workers;
                }
            }
            if timeout_at(self.deadline, changed).await.is_err() {
                return Vec::new();
            }
        }
    }
}

fn expect_answer(state: &mut State, ticket: TicketId) -> Answer {
    let (waiter, answer) = oneshot::channel();
    state.waiters.insert(ticket, waiter);
    answer
}

impl Ticket {
    /// A refusal comes from [`Self::lease`], at once or later.
    pub(crate) fn new(pool: &Arc<Pool>, tenant: Tenant, bytes: usize) -> (Self, Checkers) {
        let mut state = pool.lock();
        state.last_ticket += 1;
        let id = state.last_ticket;
        let answer = expect_answer(&mut state, id);
        state.apply(Event::Came { ticket: id, tenant, bytes });
        let ticket = Self { pool: Arc::clone(pool), id, answer, report: Some(Report::default()) };
        drop(state);
        (ticket, Checkers::new(pool, tenant))
    }

    /// Joins the queue, once the request is known to be good.
    pub(crate) fn enqueue(&self, request: &mut Generation, prepared: Prepared) {
        let work = Work {
            prompt_tokens: prepared.prompt.tokens.len(),
            prefixes: prepared.prefixes,
            tokens_on_disk: prepared.tokens_on_disk,
            most_output: prepared.most_output,
            extra_answers: request.choices() - 1,
            runs_to_limit: request.sampling.ignore_eos && request.stop.is_empty(),
            is_batch: request.max_tokens == Some(0),
        };
        request.tokenized = Some(prepared.prompt);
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
        if let Some(replica) = state.scheduler.holder(self.id) {
            report.measured.inspect(|&(_, timings)| state.replicas[replica].note(timings));
            let worker = &mut state.replicas[replica].worker;
            worker.has_answered = true;
            worker.cache_bytes = report.cache.as_ref().map_or(worker.cache_bytes, |cache| cache.bytes);
        }
        drop(state);
        self.report = Some(report);
    }

    /// Has the worker killed, and waits for another.
    pub(crate) fn try_again(&mut self) {
        let mut state = self.pool.lock();
        (self.answer, self.report) = (expect_answer(&mut state, self.id), Some(Report::default()));
        state.apply(Event::Broke { ticket: self.id, again: true });
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = self.pool.lock();
        state.waiters.remove(&self.id);
        state.apply(match self.report.take() {
            Some(report) => Event::Ended(self.id, report),
            None => Event::Broke { ticket: self.id, again: false },
        });
    }
}
