//! Every model that is served, each with a pool of replicas and a queue of its own.

use std::sync::Arc;

use prometheus::Registry;

use crate::metrics::{Metrics, RequestCounts};
use crate::pool::{Pool, Slot, Snapshot};
use crate::replica::Seat;
use crate::scheduler::Limits;

pub struct Fleet {
    /// At least one.
    pub(crate) pools: Vec<Arc<Pool>>,
    pub(crate) registry: Registry,
    /// Of requests that were refused before their model was known.
    pub(crate) requests_without_model: RequestCounts,
}

impl Fleet {
    /// Takes each model's id, and then any other names that it answers to.
    pub fn new(models: impl IntoIterator<Item = Vec<String>>, limits: Limits) -> Self {
        let registry = Registry::new();
        let pool = |names: Vec<String>| {
            let metrics = Metrics::new(&registry, &names[0]);
            Arc::new(Pool::new(names, limits, metrics))
        };
        let pools = models.into_iter().map(pool).collect();
        Self { pools, requests_without_model: RequestCounts::new(&registry, ""), registry }
    }

    /// `model` is an index into those that it was made with.
    pub fn add_replica(&self, model: usize, seat: Seat) -> Slot {
        self.pools[model].add_replica(seat)
    }

    /// Refuses all who wait, and from now on lets nobody wait.
    pub fn close(&self) {
        self.pools.iter().for_each(|pool| pool.close());
    }

    /// Without a name, the first. One that is called `*` takes the names that no other has.
    pub(crate) fn find(&self, name: Option<&str>) -> Option<&Arc<Pool>> {
        let answers_to = |pool: &Pool, name| pool.names.iter().any(|own| own.eq_ignore_ascii_case(name));
        let named = self.pools.iter().find(|pool| name.is_none_or(|name| answers_to(pool, name)));
        named.or_else(|| self.pools.iter().find(|pool| answers_to(pool, "*")))
    }

    pub(crate) fn snapshots(&self) -> Vec<Snapshot<'_>> {
        self.pools.iter().map(|pool| pool.snapshot()).collect()
    }
}
