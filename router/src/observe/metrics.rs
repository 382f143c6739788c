//! A Prometheus scrape, which never touches a worker. Gauges are read off the pools, so that they agree with each other.

use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

use crate::dispatch::pool::Snapshot;
use crate::dispatch::replica::{Proof, Replica};
use crate::dispatch::scheduler::ReplicaState;
use crate::observe::Observer;

/// A name, its help, and how to find its value.
type Reading<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

const OF_POOL: [Reading<Snapshot>; 3] = [
    ("requests_running", "Requests that hold a replica.", |pool| Some(pool.running() as f64)),
    ("requests_waiting", "Requests in the queue.", |pool| Some(pool.waiting as f64)),
    ("kv_cache_usage_ratio", "The share of the replicas' contexts that running requests fill.", |pool| {
        let workers = || pool.replicas.iter().map(|(_, replica)| &replica.worker);
        let contexts: usize = workers().filter_map(|worker| Some(worker.loaded.as_ref()?.context)).sum();
        Some(workers().map(|worker| worker.tokens_in_use()).sum::<usize>() as f64 / contexts.max(1) as f64)
    }),
];

const OF_REPLICA: [Reading<Replica>; 6] = [
    ("replica_restarts_total", "Workers that failed and were started again.", |replica| {
        Some(replica.failures as f64)
    }),
    ("replica_prompt_cache_bytes", "The memory that its prompt cache holds.", |replica| {
        Some(replica.worker.cache_bytes as f64)
    }),
    ("replica_prefill_tokens_total", "Prompt tokens computed for completed requests.", |replica| {
        Some(replica.prefill.tokens)
    }),
    ("replica_prefill_seconds_total", "The time that those prompt tokens took.", |replica| {
        Some(replica.prefill.seconds)
    }),
    ("replica_decode_tokens_total", "Tokens of completed requests, after each one's first.", |replica| {
        Some(replica.decode.tokens)
    }),
    ("replica_decode_seconds_total", "The time that those tokens took.", |replica| {
        Some(replica.decode.seconds)
    }),
];

const OF_PROOF: [Reading<Proof>; 6] = [
    ("replica_misplaced", "1 if its threads or pages are not where they should be.", |proof| {
        Some((!proof.problems.is_empty()).into())
    }),
    ("replica_local_memory_ratio", "The share of its memory on its own nodes.", |proof| {
        proof.local_memory_ratio
    }),
    ("replica_huge_page_ratio", "The share of its memory on huge pages.", |proof| {
        Some(proof.huge_page_ratio)
    }),
    ("replica_locked_memory_ratio", "The share of its memory that is locked.", |proof| {
        Some(proof.locked_memory_ratio)
    }),
    ("replica_resident_bytes", "Its memory in RAM.", |proof| Some(proof.resident_bytes as f64)),
    ("replica_swapped_bytes", "Its memory in swap.", |proof| Some(proof.swapped_bytes as f64)),
];

pub(crate) fn render(observer: &Observer) -> String {
    let mut text = String::with_capacity(32 << 10);
    for families in [observer.fleet.registry.gather(), gather(observer)] {
        TextEncoder::new().encode_utf8(&families, &mut text).expect("every gathered family has a sample");
    }
    text
}

fn gather(observer: &Observer) -> Vec<MetricFamily> {
    let mut families = Families::default();
    families.add("build_info", "The version of numaserve.", &[("version", env!("CARGO_PKG_VERSION"))], 1.0);
    families.add("draining", "1 once the daemon has been told to stop.", &[], observer.is_draining().into());
    for pool in observer.fleet.snapshots() {
        let model = ("model", pool.model.id());
        families.read(&OF_POOL, &pool, &[model]);
        for (state, replica) in &pool.replicas {
            let id = replica.seat.id.to_string();
            let own = [model, ("replica", id.as_str())];
            families.read(&OF_REPLICA, replica, &own);
            replica.worker.proof.iter().for_each(|proof| families.read(&OF_PROOF, proof, &own));
            for name in ReplicaState::NAMES {
                let (labels, is_in) = ([own[0], own[1], ("state", name)], name == state.name());
                families.add("replica_state", "1 for the state that a replica is in.", &labels, is_in.into());
            }
            if let Some(loaded) = &replica.worker.loaded {
                let context = loaded.context.to_string();
                let more = [
                    ("context", &*context),
                    ("kernels", &loaded.kernels),
                    ("source", &replica.seat.source),
                    ("tool_mode", &loaded.tool_mode),
                ];
                families.add("model_info", "What a replica has loaded.", &[&own[..], &more].concat(), 1.0);
            }
        }
    }
    families.0.into_iter().map(|(_, family)| family).collect()
}

#[derive(Default)]
struct Families(Vec<(&'static str, MetricFamily)>);

impl Families {
    fn read<T>(&mut self, readings: &[Reading<T>], subject: &T, labels: &[(&str, &str)]) {
        for (name, help, value) in readings {
            value(subject).into_iter().for_each(|value| self.add(name, help, labels, value));
        }
    }

    fn add(&mut self, name: &'static str, help: &str, labels: &[(&str, &str)], value: f64) {
        let is_counter = name.ends_with("_total");
        let at = self.0.iter().position(|(known, _)| *known == name).unwrap_or_else(|| {
            let mut family = MetricFamily::default();
            family.set_name(format!("numaserve_{name}"));
            family.set_help(help.into());
            family.set_field_type(if is_counter { MetricType::COUNTER } else { MetricType::GAUGE });
            self.0.push((name, family));
            self.0.len() - 1
        });
        let mut metric = Metric::from_label(labels.iter().map(label).collect());
        if is_counter {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
        }
        self.0[at].1.mut_metric().push(metric);
    }
}

fn label(&(name, value): &(&str, &str)) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name.into());
    pair.set_value(value.into());
    pair
}
