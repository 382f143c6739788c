//! The requests of a race, and the rates that their answers show.

use std::collections::BTreeSet;

use numaserve_protocol::Timings;
use numaserve_protocol::measure::Vocabulary;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

pub(crate) const NEW_TOKENS: usize = 48;
/// The first new token comes from the prefill, and every server starts its decode clock there.
pub(crate) const DECODED_TOKENS: usize = NEW_TOKENS - 1;

/// llama.cpp pads a context to a multiple of 256, and some servers stop a token short of its end.
pub fn context_for(depth: usize) -> usize {
    depth.saturating_add(NEW_TOKENS + 2).div_ceil(256).saturating_mul(256)
}

/// Makes the same requests in every run, and no two in a row with a common prefix.
pub(crate) struct Workload {
    random: fastrand::Rng,
    ordinary_tokens: Vec<i32>,
    biases: Map<String, Value>,
    made: usize,
}

impl Workload {
    pub(crate) fn new(Vocabulary { size, controls, endings, fragments }: &Vocabulary) -> Self {
        // Some servers' `ignore_eos` bans only one ending, and some fail on an answer that is not UTF-8.
        let banned: BTreeSet<_> = endings.iter().chain(fragments).collect();
        let is_ordinary = |token: &i32| !controls.contains(token) && !banned.contains(token);
        Self {
            random: fastrand::Rng::with_seed(0),
            ordinary_tokens: (0..).take(*size).filter(is_ordinary).collect(),
            biases: banned.iter().map(|token| (token.to_string(), json!(-100))).collect(),
            made: 0,
        }
    }

    pub(crate) fn next_request(&mut self, depth: usize) -> Value {
        self.made += 1;
        let tokens = &self.ordinary_tokens;
        let mut prompt = vec![tokens[self.made % tokens.len()]];
        prompt.resize_with(depth, || tokens[self.random.usize(..tokens.len())]);
        json!({
            "prompt": prompt,
            "max_tokens": NEW_TOKENS,
            "ignore_eos": true,
            "logit_bias": self.biases,
            // An answer that repeated one token would find its experts in the cache.
            "temperature": 2,
            "seed": self.made,
            // Without `top_k`, llama.cpp would spend its time sorting the vocabulary.
            "top_k": 40,
            "top_p": 1,
            "min_p": 0,
            "repeat_penalty": 1,
        })
    }
}

/// In tokens a second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rates {
    pub prefill: f64,
    pub decode: f64,
}

impl Rates {
    /// Refuses an answer that skipped some of the work.
    pub(crate) fn of(timings: Timings, depth: usize) -> Result<Self, String> {
        let Timings { prompt_n, prompt_ms, predicted_n, predicted_ms, .. } = timings;
        if prompt_n != depth {
            Err(format!("it computed {prompt_n} tokens of a prompt of {depth}"))
        } else if predicted_n != NEW_TOKENS {
            Err(format!("it generated {predicted_n} tokens of {NEW_TOKENS}"))
        } else if prompt_ms <= 0.0 || predicted_ms <= 0.0 {
            Err("its timings hold no time".into())
        } else {
            Ok(Self {
                prefill: 1e3 * depth as f64 / prompt_ms,
                decode: 1e3 * DECODED_TOKENS as f64 / predicted_ms,
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn workload() -> Workload {
        Workload::new(&Vocabulary { size: 5, controls: vec![0], endings: vec![3], fragments: vec![4] })
    }

    #[test]
    fn an_answer_can_neither_end_early_nor_break_a_character() {
        assert_eq!(workload().next_request(1)["logit_bias"], json!({"3": -100, "4": -100}));
    }

    #[test]
    fn prompts_repeat_between_runs_but_never_start_alike() {
        let prompts = || {
            let mut workload = workload();
            let mut prompt = || serde_json::from_value(workload.next_request(9)["prompt"].take()).unwrap();
            (0..20).map(|_| prompt()).collect::<Vec<Vec<i32>>>()
        };
        assert_eq!(prompts(), prompts());
        assert!(prompts().windows(2).all(|pair| pair[0][0] != pair[1][0] && pair[0].len() == 9));
        assert!(prompts().concat().iter().all(|token| [1, 2].contains(token)));
    }

    #[test]
    fn rates_leave_out_the_first_token_and_need_all_the_work() {
        let timings = Timings {
            prompt_n: 100,
            prompt_ms: 500.0,
            predicted_n: 48,
            predicted_ms: 1000.0,
            ..Timings::default()
        };
        assert_eq!(Rates::of(timings, 100), Ok(Rates { prefill: 200.0, decode: 47.0 }));
        assert!(Rates::of(timings, 101).is_err());
        assert!(Rates::of(Timings { predicted_n: 47, ..timings }, 100).is_err());
        assert!(Rates::of(Timings { predicted_ms: 0.0, ..timings }, 100).is_err());
    }
}
