//! A Prometheus scrape, which never touches a worker. Gauges are read off the pools, so that they agree with each other.

use std::collections::HashMap;

use prometheus::{Counter, Gauge, Opts, Registry, TextEncoder};

use crate::dispatch::pool::Snapshot;
use crate::dispatch::replica::{Proof, Replica};
use crate::dispatch::scheduler::ReplicaState;
use crate::observe::{Observer, Viewer};

pub(crate) fn render(observer: &Observer, viewer: Viewer) -> String {
    let scrape = Samples::default();
    scrape.with("version", env!("CARGO_PKG_VERSION")).add("build_info", "The version of numaserve.", 1.0);
    scrape.add("draining", "1 once the daemon has been told to stop.", observer.is_draining());
    for pool in observer.fleet.snapshots() {
        add_pool(&scrape.with("model", pool.model.id()), &pool);
    }
    let by_key = if viewer == Viewer::Admin { observer.fleet.private_registry.gather() } else { Vec::new() };
    let families = [observer.fleet.registry.gather(), by_key, scrape.registry.gather()].concat();
    TextEncoder::new().encode_to_string(&families).expect("every gathered family has a sample")
}

fn add_pool(samples: &Samples, pool: &Snapshot) {
    samples.add("requests_running", "Requests that hold a replica.", pool.running() as f64);
    samples.add("requests_waiting", "Requests in the queue.", pool.waiting as f64);
    let workers = || pool.replicas.iter().map(|(_, replica)| &replica.worker);
    let contexts: usize = workers().filter_map(|worker| Some(worker.loaded.as_ref()?.context)).sum();
    let usage = workers().map(|worker| worker.tokens_in_use()).sum::<usize>() as f64 / contexts.max(1) as f64;
    samples.add(
        "kv_cache_usage_ratio",
        "The share of the replicas' contexts that running requests fill.",
        usage,
    );
    for (state, replica) in &pool.replicas {
        add_replica(&samples.with("replica", replica.seat.id), *state, replica);
    }
}

fn add_replica(samples: &Samples, state: ReplicaState, replica: &Replica) {
    let Replica { seat, loads, restarts, prefill, decode, worker, .. } = replica;
    let add = |name, help, value: f64| samples.add(name, help, value);
    add("replica_restarts_total", "Workers that failed and were started again.", *restarts as f64);
    add("replica_loads_total", "Times that it has loaded its model.", *loads as f64);
    add("replica_prompt_cache_bytes", "The memory that its prompt cache holds.", worker.cache_bytes as f64);
    add(
        "replica_lending",
        "1 while it is idle and computes for another replica.",
        worker.lending_to.is_some().into(),
    );
    add("replica_prefill_tokens_total", "Prompt tokens computed for completed requests.", prefill.tokens);
    add("replica_prefill_seconds_total", "The time that those prompt tokens took.", prefill.seconds);
    add(
        "replica_decode_tokens_total",
        "Tokens of completed requests, after each one's first.",
        decode.tokens,
    );
    add("replica_decode_seconds_total", "The time that those tokens took.", decode.seconds);
    for name in ReplicaState::NAMES {
        let is_current = name == state.name();
        samples.with("state", name).add("replica_state", "1 for the state that a replica is in.", is_current);
    }
    if let Some(loaded) = &worker.loaded {
        samples
            .with("context", loaded.context)
            .with("kernels", &loaded.kernels)
            .with("source", &seat.source)
            .with("tool_mode", &loaded.tool_mode)
            .add("model_info", "What a replica has loaded.", 1.0);
    }
    if let Some(proof) = &worker.proof {
        add_proof(samples, proof);
    }
}

fn add_proof(samples: &Samples, proof: &Proof) {
    let is_misplaced = !proof.problems.is_empty();
    samples.add("replica_misplaced", "1 if its threads or pages are not where they should be.", is_misplaced);
    let add = |name, help, value: f64| samples.add(name, help, value);
    if let Some(ratio) = proof.local_memory_ratio {
        add("replica_local_memory_ratio", "The share of its memory on its own nodes.", ratio);
    }
    add("replica_huge_page_ratio", "The share of its memory on huge pages.", proof.huge_page_ratio);
    add("replica_locked_memory_ratio", "The share of its memory that is locked.", proof.locked_memory_ratio);
    add("replica_resident_bytes", "Its memory in RAM.", proof.resident_bytes as f64);
    add("replica_swapped_bytes", "Its memory in swap.", proof.swapped_bytes as f64);
}

/// Adds samples that share some labels to the registry of one scrape.
#[derive(Clone, Default)]
struct Samples {
    registry: Registry,
    labels: HashMap<String, String>,
}

impl Samples {
    fn with(&self, label: &str, value: impl ToString) -> Self {
        let mut samples = self.clone();
        samples.labels.insert(label.into(), value.to_string());
        samples
    }

    /// A name that ends in `_total` is a counter, and any other a gauge.
    fn add(&self, name: &str, help: &str, value: impl Into<f64>) {
        let options = Opts::new(name, help).namespace("numaserve").const_labels(self.labels.clone());
        // Registering fails for a duplicate series, as when a reload briefly gives two models one id.
        _ = if name.ends_with("_total") {
            let counter = Counter::with_opts(options).expect("the name and labels are valid");
            counter.inc_by(value.into());
            self.registry.register(Box::new(counter))
        } else {
            let gauge = Gauge::with_opts(options).expect("the name and labels are valid");
            gauge.set(value.into());
            self.registry.register(Box::new(gauge))
        };
    }
}
