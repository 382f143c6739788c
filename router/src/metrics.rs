//! Prometheus metrics. A scrape never touches a worker.

use std::time::Duration;

use numaserve_protocol::Usage;
use prometheus::core::Collector;
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry, TextEncoder,
};

use crate::pool::Snapshot;
use crate::replica::Proof;
use crate::scheduler::ReplicaState;

/// Seconds. On a CPU a long prompt takes minutes.
const BUCKETS: [f64; 15] =
    [0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 640.0];

#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    Completed,
    Cancelled,
    Invalid,
    Refused,
    Failed,
}

impl Outcome {
    const ALL: [Self; 5] = [Self::Completed, Self::Cancelled, Self::Invalid, Self::Refused, Self::Failed];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Completed => "completed",
            Self::Cancelled => "cancelled",
            Self::Invalid => "invalid",
            Self::Refused => "refused",
            Self::Failed => "failed",
        }
    }
}

pub(crate) struct RequestCounts(IntCounterVec);

impl RequestCounts {
    pub(crate) fn new(registry: &Registry, model: &str) -> Self {
        let options =
            options("requests_total", "Generation requests, by how they ended.").const_label("model", model);
        let counts = add(registry, IntCounterVec::new(options, &["outcome"]));
        Outcome::ALL.iter().for_each(|outcome| counts.with_label_values(&[outcome.name()]).reset());
        Self(counts)
    }

    pub(crate) fn count(&self, outcome: Outcome) {
        self.0.with_label_values(&[outcome.name()]).inc();
    }
}

/// One model's.
pub(crate) struct Metrics {
    pub requests: RequestCounts,
    prompt_tokens: IntCounter,
    cached_tokens: IntCounter,
    generated_tokens: IntCounter,
    pub retries: IntCounter,
    pub invalid_calls: IntCounter,
    duration: Histogram,
    pub queue_wait: Histogram,
    pub time_to_first_token: Histogram,
}

fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("numaserve")
}

fn add<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("the name and labels are valid");
    registry.register(Box::new(metric.clone())).expect("the name is unique");
    metric
}

impl Metrics {
    pub(crate) fn new(registry: &Registry, model: &str) -> Self {
        let options = |name, help| options(name, help).const_label("model", model);
        let counter = |name, help| add(registry, IntCounter::with_opts(options(name, help)));
        let histogram = |name, help| {
            add(
                registry,
                Histogram::with_opts(HistogramOpts::from(options(name, help)).buckets(BUCKETS.into())),
            )
        };
        Self {
            requests: RequestCounts::new(registry, model),
            prompt_tokens: counter(
                "prompt_tokens_total",
                "Prompt tokens of completed requests, cached ones too.",
            ),
            cached_tokens: counter(
                "cached_prompt_tokens_total",
                "Prompt tokens that were reused, not computed.",
            ),
            generated_tokens: counter("generated_tokens_total", "Tokens generated for completed requests."),
            retries: counter(
                "retried_requests_total",
                "Requests that were tried again after a worker failed.",
            ),
            invalid_calls: counter(
                "invalid_tool_calls_total",
                "Calls of ordinary tools that failed their check.",
            ),
            duration: histogram(
                "request_duration_seconds",
                "From arrival to the end of a completed request.",
            ),
            queue_wait: histogram("queue_wait_seconds", "From arrival to getting a replica."),
            time_to_first_token: histogram(
                "time_to_first_token_seconds",
                "From arrival to the first output.",
            ),
        }
    }

    pub(crate) fn completed(&self, usage: Usage, duration: Duration) {
        self.prompt_tokens.inc_by(usage.prompt_tokens as u64);
        self.cached_tokens.inc_by(usage.prompt_tokens_details.cached_tokens as u64);
        self.generated_tokens.inc_by(usage.completion_tokens as u64);
        self.duration.observe(duration.as_secs_f64());
    }
}

pub(crate) fn render(registry: &Registry, pools: &[Snapshot]) -> String {
    let families = [registry.gather(), of_pools(pools).gather()].concat();
    TextEncoder::new().encode_to_string(&families).expect("every gathered family has a sample")
}

type ProofGauge = (&'static str, &'static str, fn(&Proof) -> Option<f64>);

const PROOF_GAUGES: [ProofGauge; 6] = [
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

/// Made anew from the snapshots for each scrape, so one model's always agree with each other.
fn of_pools(pools: &[Snapshot]) -> Registry {
    let registry = Registry::new();
    let gauge = |name, help, labels| add(&registry, GaugeVec::new(options(name, help), labels));
    let running = gauge("requests_running", "Requests that hold a replica.", &["model"]);
    let waiting = gauge("requests_waiting", "Requests in the queue.", &["model"]);
    let states =
        gauge("replica_state", "1 for the state that a replica is in.", &["model", "replica", "state"]);
    let proved = PROOF_GAUGES.map(|(name, help, value)| (gauge(name, help, &["model", "replica"]), value));
    let cached =
        gauge("replica_prompt_cache_bytes", "The memory that its prompt cache holds.", &["model", "replica"]);
    let restarts = options("replica_restarts_total", "Workers started after a replica's first.");
    let restarts = add(&registry, IntCounterVec::new(restarts, &["model", "replica"]));
    for &Snapshot { model, ref replicas, waiting: queued } in pools {
        let busy = replicas.iter().filter(|(state, _)| state.ticket().is_some()).count();
        running.with_label_values(&[model]).set(busy as f64);
        waiting.with_label_values(&[model]).set(queued as f64);
        for (state, replica) in replicas {
            let id = replica.seat.id.to_string();
            for name in ReplicaState::NAMES {
                states.with_label_values(&[model, &id, name]).set(f64::from(name == state.name()));
            }
            cached.with_label_values(&[model, &id]).set(replica.worker.cache_bytes as f64);
            restarts.with_label_values(&[model, &id]).inc_by(replica.starts.saturating_sub(1));
            for (gauge, value) in &proved {
                if let Some(value) = replica.worker.proof.as_ref().and_then(value) {
                    gauge.with_label_values(&[model, &id]).set(value);
                }
            }
        }
    }
    registry
}
