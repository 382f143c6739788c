//! The supervisor's side of a pool.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use numaserve_protocol::{Loaded, Progress};
use tokio::sync::watch;

use super::Pool;
use crate::dispatch::replica::{Proof, Replica, Seat, WorkerRecord};
use crate::dispatch::scheduler::{Decision, Event};
use crate::dispatch::worker::{Worker, WorkerError};

pub enum Probe {
    Answer(Progress),
    Silence,
    /// The router had no socket to spare, which says nothing about the worker.
    NotSent,
}

/// The supervisor's hold on one replica.
#[derive(Clone)]
pub struct Slot {
    pub(super) pool: Arc<Pool>,
    pub(super) replica: usize,
}

impl Slot {
    /// Call this only while the replica has no worker.
    pub fn reseat(&self, seat: Seat) {
        let mut state = self.pool.lock();
        state.scheduler.forget_rates(self.replica, seat.prefill_threads);
        state.replicas[self.replica].seat = seat;
    }

    pub fn pid(&self) -> Option<u32> {
        self.pool.lock().replicas[self.replica].worker.pid
    }

    /// Records a new worker process. Dropping the handle records its exit.
    pub fn worker_started(&self, pid: u32) -> WorkerHandle {
        let mut state = self.pool.lock();
        state.replicas[self.replica].worker.pid = Some(pid);
        state.verdicts[self.replica] = watch::Sender::new(None);
        state.apply(Event::WorkerStarted(self.replica));
        WorkerHandle { slot: self.clone(), verdict: state.verdicts[self.replica].subscribe() }
    }

    pub fn restarting(&self) {
        self.pool.lock().replicas[self.replica].failures += 1;
    }

    pub fn failed(&self, cause: &'static str) {
        self.pool.lock().replicas[self.replica].last_failure = Some(cause);
    }
}

/// The supervisor's hold on one worker process.
pub struct WorkerHandle {
    slot: Slot,
    verdict: watch::Receiver<Option<Decision>>,
}

impl WorkerHandle {
    pub fn ready(&self, socket: PathBuf, loaded: Loaded) {
        let mut state = self.slot.pool.lock();
        let Replica { seat, worker, .. } = &mut state.replicas[self.slot.replica];
        (worker.client, worker.loaded) = (Some(Worker::at(socket, seat.edition)), Some(loaded.into()));
        state.apply(Event::WorkerReady(self.slot.replica));
        self.slot.pool.changed.notify_waiters();
    }

    pub fn proved(&self, proof: Proof) {
        self.record(|worker| worker.proof = Some(proof));
    }

    /// Whether it has seen a request through.
    pub fn has_answered(&self) -> bool {
        self.record(|worker| worker.has_answered)
    }

    /// Until it answers, other replicas get requests first.
    pub async fn probe(&self, socket: &Path) -> Probe {
        self.apply(Event::Probed);
        let probe = match Worker::at(socket.into(), 0).progress().await {
            Ok(progress) => Probe::Answer(progress),
            Err(WorkerError::NoSocket) => Probe::NotSent,
            Err(_) => return Probe::Silence,
        };
        self.apply(Event::ProbeEnded);
        probe
    }

    /// Completes when the worker can no longer be trusted to be idle, and must be killed.
    pub async fn condemned(&self) {
        self.wait_for(Decision::Kill { replica: self.slot.replica }).await;
    }

    /// Gives it no more requests, and completes when it neither runs nor reads one.
    pub async fn retire(&self) {
        if self.record(|worker| worker.loaded.is_none()) {
            return;
        }
        self.apply(Event::Retire);
        self.wait_for(Decision::Retired { replica: self.slot.replica }).await;
        if let Some(client) = self.record(|worker| worker.client.take()) {
            client.released().await;
        }
    }

    async fn wait_for(&self, verdict: Decision) {
        drop(self.verdict.clone().wait_for(|&given| given == Some(verdict)).await);
    }

    fn record<T>(&self, access: impl FnOnce(&mut WorkerRecord) -> T) -> T {
        access(&mut self.slot.pool.lock().replicas[self.slot.replica].worker)
    }

    fn apply(&self, event: fn(usize) -> Event) {
        self.slot.pool.lock().apply(event(self.slot.replica));
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        // In this order, so that a replica that can be leased always has a socket.
        self.apply(Event::WorkerExited);
        self.record(|worker| *worker = WorkerRecord::default());
    }
}
