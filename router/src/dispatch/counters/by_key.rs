//! What each API key has used of one model.

use numaserve_protocol::Usage;
use prometheus::{CounterVec, Registry};

use super::{add, options};
use crate::dispatch::request::RunProgress;

pub(crate) struct KeyUsage {
    prompt_tokens: CounterVec,
    generated_tokens: CounterVec,
    seconds: CounterVec,
}

impl KeyUsage {
    pub(super) fn new(registry: &Registry, model: &str) -> Self {
        let counters = |name, help| {
            add(registry, CounterVec::new(options(name, help).const_label("model", model), &["key"]))
        };
        Self {
            prompt_tokens: counters(
                "key_prompt_tokens_total",
                "Prompt tokens of a key's requests, cached ones too.",
            ),
            generated_tokens: counters(
                "key_generated_tokens_total",
                "Tokens generated for a key's requests.",
            ),
            seconds: counters("key_replica_seconds_total", "The time that a key's requests held a replica."),
        }
    }

    /// A run that did not complete has no `usage`, and counts for as far as it came.
    pub(crate) fn count(&self, key: &str, run: RunProgress, usage: Option<Usage>) {
        let (prompt, generated) = usage.map_or((run.prefilled_tokens(), run.generated_tokens()), |usage| {
            (usage.prompt_tokens, usage.completion_tokens)
        });
        self.prompt_tokens.with_label_values(&[key]).inc_by(prompt as f64);
        self.generated_tokens.with_label_values(&[key]).inc_by(generated as f64);
        self.seconds.with_label_values(&[key]).inc_by(run.started.elapsed().as_secs_f64());
    }
}
