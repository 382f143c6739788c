//! One model's replicas, as the router and the supervisors share them. Carries out the scheduler's decisions.

mod lenders;
mod slot;
mod state;
mod ticket;

use std::sync::{Arc, MutexGuard};

use numaserve_protocol::Loaded;
use tokio::sync::watch;

use crate::caller::Rights;
use crate::dispatch::counters::Metrics;
use crate::dispatch::replica::{Replica, Seat};
use crate::dispatch::request::Activity;
use crate::dispatch::scheduler::{Event, ModelId, ReplicaState};
pub use slot::{Probe, Slot, WorkerHandle};
pub(crate) use state::Dispatcher;
use state::{Entry, State};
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

    pub(crate) fn is_called(&self, name: &str) -> bool {
        self.names.iter().any(|own| own.eq_ignore_ascii_case(name))
    }

    pub(crate) fn is_open_to(&self, rights: &Rights) -> bool {
        rights.allow(|name| self.is_called(name))
    }
}

pub(crate) struct Snapshot {
    pub model: Arc<Model>,
    /// Without its reader.
    pub replicas: Vec<(ReplicaState, Replica)>,
    /// A request for it would be answered, if need be after a load.
    pub is_ready: bool,
    pub waiting: usize,
    /// The requests of any model that run on its cores or wait for them.
    pub demand_for_cores: usize,
}

impl Snapshot {
    /// The replicas that are loaded, or that a request could have loaded.
    pub(crate) fn serving(&self) -> usize {
        let is_usable = |(state, replica): &&(ReplicaState, Replica)| {
            state.can_serve() || *state != ReplicaState::Down && replica.seat.is_on_demand()
        };
        if self.is_ready { self.replicas.iter().filter(is_usable).count() } else { 0 }
    }

    pub(crate) fn running(&self) -> usize {
        self.replicas.iter().filter(|(state, _)| state.ticket().is_some()).count()
    }

    pub(crate) fn is_loaded(&self) -> bool {
        self.replicas.iter().any(|(state, _)| state.can_serve())
    }
}

pub struct Pool {
    dispatcher: Arc<Dispatcher>,
    id: ModelId,
    model: watch::Sender<Arc<Model>>,
}

impl Pool {
    pub(crate) fn new(dispatcher: &Arc<Dispatcher>, model: Model) -> Self {
        let id = dispatcher.lock().scheduler.add_model();
        Self { dispatcher: Arc::clone(dispatcher), id, model: watch::Sender::new(model.into()) }
    }

    /// Its supervisor is [told when](Slot::until_needed) to start a worker.
    pub fn add_replica(self: &Arc<Self>, seat: Seat) -> Slot {
        let mut state = self.lock();
        if state.replicas_of(self.id).all(|(_, other)| other.seat.edition != seat.edition) {
            state.apply(Event::Changed(self.id));
        }
        state.last_replica += 1;
        let (replica, claim) = (state.last_replica, seat.claim.clone());
        let (order, are_cores_taken) = Default::default();
        let entry =
            Entry { model: self.id, replica: Replica { seat, ..Replica::default() }, order, are_cores_taken };
        state.replicas.insert(replica, entry);
        state.apply(Event::Planned { replica, model: self.id, claim });
        Slot { pool: Arc::clone(self), replica }
    }

    /// While this is set, requests wait for a replica even if none is ready.
    pub fn set_replacing(&self, is_replacing: bool) {
        self.dispatcher.tell(Event::Replacing(self.id, is_replacing));
    }

    /// Completes once it has no request.
    pub async fn drained(&self) {
        loop {
            let ended = self.dispatcher.request_ended.notified();
            if self.lock().requests.values().all(|&(model, _)| model != self.id) {
                return;
            }
            ended.await;
        }
    }

    /// What its workers say of their model, or else what its reader does.
    pub(crate) fn loaded(&self) -> Option<Arc<Loaded>> {
        let state = self.lock();
        let known = state.replicas_of(self.id).filter(|(_, replica)| replica.worker.loaded.is_some());
        known.min_by_key(|(_, replica)| replica.seat.claim.is_reader)?.1.worker.loaded.clone()
    }

    pub(crate) fn model(&self) -> Arc<Model> {
        Arc::clone(&self.model.borrow())
    }

    pub(crate) fn metrics(&self) -> Arc<Metrics> {
        Arc::clone(&self.model.borrow().metrics)
    }

    pub(crate) fn rename(&self, model: Model) {
        self.model.send_replace(model.into());
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let (state, model) = (self.lock(), self.model());
        let scheduler = &state.scheduler;
        let replicas = state.replicas_of(self.id).filter(|(_, replica)| !replica.seat.claim.is_reader);
        let mut replicas =
            Vec::from_iter(replicas.map(|(id, replica)| (scheduler.state_of(id), replica.clone())));
        replicas.sort_by_key(|(_, replica)| replica.seat.id);
        let (is_ready, waiting) = (scheduler.is_ready(self.id), scheduler.waiting(self.id));
        Snapshot { model, replicas, is_ready, waiting, demand_for_cores: scheduler.demand_for_cores(self.id) }
    }

    /// Those that run or wait, oldest first.
    pub(crate) fn requests(&self) -> Vec<Arc<Activity>> {
        let state = self.lock();
        state
            .requests
            .values()
            .filter(|(model, _)| *model == self.id)
            .map(|(_, request)| Arc::clone(request))
            .collect()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.dispatcher.lock()
    }
}
