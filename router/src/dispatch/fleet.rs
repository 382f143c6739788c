//! Every model that is served, each with a pool of replicas. One scheduler covers them all.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use prometheus::{IntCounterVec, Registry};
use tokio::sync::watch;

use crate::caller::Rights;
use crate::dispatch::counters::{self, Metrics, Outcomes};
use crate::dispatch::pool::{Dispatcher, Model, Pool, Snapshot};
use crate::dispatch::scheduler::{Event, Limits};

pub struct Fleet {
    pub(crate) dispatcher: Arc<Dispatcher>,
    /// Those that clients can ask for, the default first.
    pools: watch::Sender<Vec<Arc<Pool>>>,
    pub(crate) registry: Registry,
    /// The metrics that name keys.
    pub(crate) private_registry: Registry,
    /// Counts the requests that were refused before their model was known.
    pub(crate) without_model: Outcomes,
    reloads: IntCounterVec,
    /// By every id that a model has had.
    metrics: Mutex<HashMap<String, Arc<Metrics>>>,
}

impl Fleet {
    pub fn new(limits: Limits) -> Self {
        let registry = Registry::new();
        Self {
            dispatcher: Dispatcher::new(limits).into(),
            pools: watch::Sender::default(),
            without_model: Outcomes::new(&registry, ""),
            reloads: counters::reloads(&registry),
            registry,
            private_registry: Registry::new(),
            metrics: Mutex::default(),
        }
    }

    /// Takes a model's id, and then any other names that it answers to. Clients see it once it is [offered](Self::offer).
    pub fn add_model(&self, names: Vec<String>) -> Arc<Pool> {
        Pool::new(&self.dispatcher, self.model(names)).into()
    }

    pub fn rename(&self, pool: &Pool, names: Vec<String>) {
        pool.rename(self.model(names));
    }

    /// Requests that have come for other models are still answered.
    pub fn offer(&self, pools: Vec<Arc<Pool>>) {
        self.pools.send_replace(pools);
    }

    pub fn offered(&self) -> Vec<Arc<Pool>> {
        self.pools.borrow().clone()
    }

    pub fn limit(&self, limits: Limits) {
        self.dispatcher.tell(Event::Limited(limits));
    }

    /// How many bytes the replicas may hold of each of the memories in their [claims](crate::Claim).
    pub fn budget(&self, bytes: Vec<u64>) {
        self.dispatcher.tell(Event::Budgeted(bytes));
    }

    pub fn count_reload(&self, was_applied: bool) {
        self.reloads.with_label_values(&[if was_applied { "applied" } else { "failed" }]).inc();
    }

    /// Refuses all who wait, and from now on lets nobody wait.
    pub fn close(&self) {
        self.dispatcher.tell(Event::Closed);
    }

    /// A load balancer sends requests for any model, so each must be ready.
    pub fn is_ready(&self) -> bool {
        self.snapshots().iter().all(|pool| pool.is_ready)
    }

    /// How many replicas can serve, and how many there are.
    pub fn strength(&self) -> (usize, usize) {
        let pools = self.snapshots();
        (pools.iter().map(Snapshot::serving).sum(), pools.iter().map(|pool| pool.replicas.len()).sum())
    }

    pub(crate) fn open_to(&self, rights: &Rights) -> Vec<Arc<Pool>> {
        self.pools.borrow().iter().filter(|pool| pool.model().is_open_to(rights)).cloned().collect()
    }

    /// Without a name, gives the first model that is allowed. A model named `*` matches any name that no other has.
    pub(crate) fn find(&self, name: Option<&str>, rights: &Rights) -> Option<Arc<Pool>> {
        let Some(name) = name else { return self.open_to(rights).into_iter().next() };
        let pools = self.pools.borrow();
        let named = |name: &str| pools.iter().find(|pool| pool.model().is_called(name));
        // Ollama's clients add this tag to a name that has none.
        let untagged = || name.rsplit_once(':').filter(|(_, tag)| tag.eq_ignore_ascii_case("latest"));
        let pool = named(name).or_else(|| named(untagged()?.0)).or_else(|| named("*"));
        pool.filter(|pool| pool.model().is_open_to(rights)).cloned()
    }

    pub(crate) fn snapshots(&self) -> Vec<Snapshot> {
        self.offered().iter().map(|pool| pool.snapshot()).collect()
    }

    fn model(&self, names: Vec<String>) -> Model {
        let mut known = self.metrics.lock().unwrap_or_else(PoisonError::into_inner);
        let new = || Metrics::new(&self.registry, &self.private_registry, &names[0]).into();
        Model { metrics: Arc::clone(known.entry(names[0].clone()).or_insert_with(new)), names }
    }
}
