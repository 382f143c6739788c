//! The Prometheus counters and histograms that requests add to.

mod by_key;
mod outcomes;

use std::time::Duration;

use numaserve_protocol::Summary;
use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry};

use by_key::KeyUsage;
pub(crate) use outcomes::{Outcome, Outcomes};

/// Seconds. On a CPU a long prompt takes minutes.
const BUCKETS: [f64; 15] =
    [0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 640.0];
/// From 200 tokens a second down to one in two seconds.
const TOKEN_BUCKETS: [f64; 14] =
    [0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0, 2.0];

/// The metrics of one model.
pub(crate) struct Metrics {
    pub outcomes: Outcomes,
    pub by_key: KeyUsage,
    cancels: IntCounterVec,
    prompt_tokens: IntCounter,
    cached_tokens: IntCounter,
    generated_tokens: IntCounter,
    drafted_tokens: IntCounter,
    accepted_tokens: IntCounter,
    pub retries: IntCounter,
    invalid_calls: IntCounter,
    duration: Histogram,
    time_per_token: Histogram,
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

/// Each value is there from the start, so that its first rise can be seen.
fn counters(registry: &Registry, options: Opts, label: &str, values: &[&str]) -> IntCounterVec {
    let counters = add(registry, IntCounterVec::new(options, &[label]));
    values.iter().for_each(|value| counters.with_label_values(&[value]).reset());
    counters
}

pub(crate) fn reloads(registry: &Registry) -> IntCounterVec {
    let options = options("reloads_total", "Reloads of the config, by how they ended.");
    counters(registry, options, "outcome", &["applied", "failed"])
}

impl Metrics {
    /// Those that name keys go into `private`.
    pub(crate) fn new(registry: &Registry, private: &Registry, model: &str) -> Self {
        let options = |name, help| options(name, help).const_label("model", model);
        let counter = |name, help| add(registry, IntCounter::with_opts(options(name, help)));
        let histogram = |name, help, buckets: &[f64]| {
            add(
                registry,
                Histogram::with_opts(HistogramOpts::from(options(name, help)).buckets(buckets.into())),
            )
        };
        let cancels = options("cancelled_requests_total", "Requests whose clients left, by when they did.");
        Self {
            outcomes: Outcomes::new(registry, model),
            by_key: KeyUsage::new(private, model),
            cancels: counters(registry, cancels, "reason", &["left_waiting", "left_running"]),
            prompt_tokens: counter(
                "prompt_tokens_total",
                "Prompt tokens of completed requests, cached ones too.",
            ),
            cached_tokens: counter(
                "cached_prompt_tokens_total",
                "Prompt tokens that were reused, not computed.",
            ),
            generated_tokens: counter("generated_tokens_total", "Tokens generated for completed requests."),
            drafted_tokens: counter("draft_tokens_total", "Guessed tokens that completed requests checked."),
            accepted_tokens: counter("accepted_draft_tokens_total", "Guessed tokens that proved right."),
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
                &BUCKETS,
            ),
            time_per_token: histogram(
                "time_per_output_token_seconds",
                "A completed request's mean, after its first token.",
                &TOKEN_BUCKETS,
            ),
            queue_wait: histogram("queue_wait_seconds", "From arrival to getting a replica.", &BUCKETS),
            time_to_first_token: histogram(
                "time_to_first_token_seconds",
                "From arrival to the first output.",
                &BUCKETS,
            ),
        }
    }

    pub(crate) fn completed(
        &self,
        &Summary { usage, timings, invalid_calls, .. }: &Summary,
        duration: Duration,
    ) {
        self.invalid_calls.inc_by(invalid_calls);
        self.prompt_tokens.inc_by(usage.prompt_tokens as u64);
        self.cached_tokens.inc_by(usage.cached_tokens as u64);
        self.generated_tokens.inc_by(usage.completion_tokens as u64);
        self.duration.observe(duration.as_secs_f64());
        let timings = timings.unwrap_or_default();
        self.drafted_tokens.inc_by(timings.draft_n.unwrap_or(0) as u64);
        self.accepted_tokens.inc_by(timings.draft_n_accepted.unwrap_or(0) as u64);
        if timings.decoded() > 0 {
            self.time_per_token.observe(timings.predicted_ms / 1e3 / timings.decoded() as f64);
        }
    }

    pub(crate) fn cancelled(&self, had_started: bool) {
        self.cancels.with_label_values(&[if had_started { "left_running" } else { "left_waiting" }]).inc();
    }
}
