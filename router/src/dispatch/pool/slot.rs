//! The supervisor's side of a pool.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use numaserve_protocol::{Loaded, Progress};
use tokio::sync::watch;
use tokio::time::Instant;

use super::Pool;
use crate::dispatch::replica::{Proof, Replica, Seat, WorkerRecord};
use crate::dispatch::scheduler::{Event, Order, ReplicaId};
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
    pub(super) replica: ReplicaId,
}

impl Slot {
    /// A running worker must still be where `seat` says.
    pub fn reseat(&self, seat: Seat) {
        let claim = seat.claim.clone();
        self.change(|replica| replica.seat = seat);
        self.pool.dispatcher.tell(Event::Planned { replica: self.replica, model: self.pool.id, claim });
    }

    /// Call this only once the replica has no supervisor.
    pub fn remove(self) {
        let mut state = self.pool.lock();
        state.replicas.remove(&self.replica);
        state.apply(Event::Removed(self.replica));
        self.pool.dispatcher.changed.notify_waiters();
    }

    /// What the log calls it.
    pub fn title(&self) -> String {
        self.change(|Replica { seat, .. }| {
            if seat.claim.is_reader {
                format!("the reader of {}", seat.model)
            } else {
                format!("replica {}", seat.id)
            }
        })
    }

    pub fn pid(&self) -> Option<u32> {
        self.change(|replica| replica.worker.pid)
    }

    /// Completes when it has the cores and the memory to load. It keeps them until it has been [vacated](Self::vacated).
    pub async fn until_needed(&self) {
        self.wait_for(Order::Load).await;
    }

    /// Whether another replica computes, loads or lends on its cores, so that it must not lend them.
    pub fn are_cores_taken(&self) -> watch::Receiver<bool> {
        self.pool.lock().replicas[&self.replica].are_cores_taken.subscribe()
    }

    /// Records a new worker process. Dropping the handle records its exit.
    pub fn worker_started(&self, pid: u32) -> WorkerHandle {
        self.change(|replica| replica.worker.pid = Some(pid));
        WorkerHandle(self.clone())
    }

    /// The worker's process is gone, or never started.
    pub fn vacated(&self) {
        self.pool.lock().replicas[&self.replica].order.send_replace(None);
        self.apply(Event::Vacated);
    }

    /// The model is at fault, so its requests should not wait for another try.
    pub fn load_failed(&self) {
        self.change(|replica| replica.last_load_failed = true);
        self.apply(Event::LoadFailed);
    }

    pub fn failed(&self, cause: &'static str) {
        self.change(|replica| {
            replica.last_failure = Some((cause, Instant::now()));
            replica.failures += 1;
        });
    }

    /// After a failure, lets it load again.
    pub fn rested(&self) {
        self.change(|replica| replica.restarts += 1);
        self.apply(Event::Rested);
    }

    async fn wait_for(&self, order: Order) {
        let mut orders = self.pool.lock().replicas[&self.replica].order.subscribe();
        drop(orders.wait_for(|&given| given == Some(order)).await);
    }

    fn change<T>(&self, access: impl FnOnce(&mut Replica) -> T) -> T {
        access(self.pool.lock().replica_mut(self.replica).expect("a replica is removed after its supervisor"))
    }

    fn apply(&self, event: fn(ReplicaId) -> Event) {
        self.pool.lock().apply(event(self.replica));
    }
}

/// The supervisor's hold on one worker process.
pub struct WorkerHandle(Slot);

impl WorkerHandle {
    pub fn ready(&self, socket: PathBuf, loaded: Loaded) {
        self.0.change(|Replica { seat, worker, loads, last_load_failed, .. }| {
            let edition = (!seat.claim.is_reader).then_some(seat.edition);
            (worker.client, worker.loaded) = (Some(Worker::at(socket, edition)), Some(loaded.into()));
            (*loads, *last_load_failed) = (*loads + 1, false);
        });
        self.0.pool.dispatcher.tell(Event::WorkerReady(self.0.replica));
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
        self.0.apply(Event::Probed);
        let probe = match Worker::at(socket.into(), None).progress().await {
            Ok(progress) => Probe::Answer(progress),
            Err(WorkerError::NoSocket) => Probe::NotSent,
            Err(_) => return Probe::Silence,
        };
        self.0.apply(Event::ProbeEnded);
        probe
    }

    /// Completes when the worker can no longer be trusted to be idle, and must be killed.
    pub async fn condemned(&self) {
        self.0.wait_for(Order::Kill).await;
    }

    /// Completes when the worker is to give up its memory, and neither runs nor reads a request.
    pub async fn unloaded(&self) {
        self.0.wait_for(Order::Unload).await;
        self.released().await;
    }

    /// Gives it no more requests, and completes when it neither runs nor reads one.
    pub async fn retire(&self) {
        if self.record(|worker| worker.loaded.is_some()) {
            self.0.apply(Event::Retire);
            self.0.wait_for(Order::Retire).await;
            self.released().await;
        }
    }

    async fn released(&self) {
        if let Some(client) = self.record(|worker| worker.client.take()) {
            client.released().await;
        }
    }

    fn record<T>(&self, access: impl FnOnce(&mut WorkerRecord) -> T) -> T {
        self.0.change(|replica| access(&mut replica.worker))
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        // In this order, so that a replica that can be leased always has a socket.
        self.0.apply(Event::WorkerExited);
        self.record(|worker| *worker = WorkerRecord::default());
    }
}
