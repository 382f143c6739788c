//! Prometheus metrics. A scrape never touches a worker.

use std::time::Duration;

use numaserve_protocol::Usage;
use prometheus::core::Collector;
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry, TextEncoder,
};

use crate::fleet::Snapshot;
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

pub(crate) struct Metrics {
    registry: Registry,
    requests: IntCounterVec,
    prompt_tokens: IntCounter,
    cached_tokens: IntCounter,
    generated_tokens: IntCounter,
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
    pub(crate) fn new() -> Self {
        let registry = Registry::new();
        let counter = |name, help| add(&registry, IntCounter::with_opts(options(name, help)));
        let histogram = |name, help| {
            add(
                &registry,
                Histogram::with_opts(HistogramOpts::from(options(name, help)).buckets(BUCKETS.into())),
            )
        };
        let requests = options("requests_total", "Generation requests, by how they ended.");
        let requests = add(&registry, IntCounterVec::new(requests, &["outcome"]));
        Outcome::ALL.iter().for_each(|outcome| requests.with_label_values(&[outcome.name()]).reset());
        Self {
            requests,
            prompt_tokens: counter(
                "prompt_tokens_total",
                "Prompt tokens of completed requests, cached ones too.",
            ),
            cached_tokens: counter(
                "cached_prompt_tokens_total",
                "Prompt tokens that were reused, not computed.",
            ),
            generated_tokens: counter("generated_tokens_total", "Tokens generated for completed requests."),
            duration: histogram(
                "request_duration_seconds",
                "From arrival to the end of a completed request.",
            ),
            queue_wait: histogram("queue_wait_seconds", "From arrival to getting a replica."),
            time_to_first_token: histogram(
                "time_to_first_token_seconds",
                "From arrival to the first output.",
            ),
            registry,
        }
    }

    pub(crate) fn count(&self, outcome: Outcome) {
        self.requests.with_label_values(&[outcome.name()]).inc();
    }

    pub(crate) fn completed(&self, usage: Usage, duration: Duration) {
        self.prompt_tokens.inc_by(usage.prompt_tokens as u64);
        self.cached_tokens.inc_by(usage.prompt_tokens_details.cached_tokens as u64);
        self.generated_tokens.inc_by(usage.completion_tokens as u64);
        self.duration.observe(duration.as_secs_f64());
    }

    pub(crate) fn render(&self, snapshot: &Snapshot) -> String {
        let families = [self.registry.gather(), of_fleet(snapshot).gather()].concat();
        TextEncoder::new().encode_to_string(&families).expect("every gathered family has a sample")
    }
}

/// Made anew from one snapshot for each scrape, so these always agree with each other.
fn of_fleet(snapshot: &Snapshot) -> Registry {
    let registry = Registry::new();
    let gauge = |name, help, labels| add(&registry, GaugeVec::new(options(name, help), labels));
    let unlabelled =
        |name, help, value: usize| gauge(name, help, &[]).with_label_values::<&str>(&[]).set(value as f64);
    let running = snapshot.replicas.iter().filter(|(state, _)| state.ticket().is_some()).count();
    unlabelled("requests_running", "Requests that hold a replica.", running);
    unlabelled("requests_waiting", "Requests in the queue.", snapshot.waiting);

    let states = gauge("replica_state", "1 for the state that a replica is in.", &["replica", "state"]);
    let local =
        gauge("replica_local_memory_ratio", "The share of its memory on its own nodes.", &["replica"]);
    let restarts = options("replica_restarts_total", "Workers started after a replica's first.");
    let restarts = add(&registry, IntCounterVec::new(restarts, &["replica"]));
    for (id, (state, replica)) in snapshot.replicas.iter().enumerate() {
        let id = id.to_string();
        for name in ReplicaState::NAMES {
            states.with_label_values(&[&id, name]).set(f64::from(name == state.name()));
        }
        restarts.with_label_values(&[&id]).inc_by(replica.starts.saturating_sub(1));
        if let Some(ratio) = replica.serving.as_ref().and_then(|serving| serving.local_memory_ratio) {
            local.with_label_values(&[&id]).set(ratio);
        }
    }
    registry
}
