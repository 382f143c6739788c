//! What a worker says while it runs a job.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::ErrorDetail;
use crate::request::TokenIds;

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Output(Output),
    /// How many of the request's prompt tokens it has computed or found in the cache.
    Prefilled(usize),
    /// The last event. The worker is free for another job before it sends this.
    End(Box<End>),
}

/// A request's answers are counted from 0, and come one after another.
#[derive(Debug, Serialize, Deserialize)]
pub enum Output {
    /// What one token adds to an answer.
    Token {
        answer: usize,
        pieces: Vec<Piece>,
        logprobs: Option<Logprobs>,
    },
    Finish {
        answer: usize,
        finish: Finish,
    },
    /// An encoder's next embedding or score, and how the inputs were read if they were token ids.
    Vector {
        values: Vec<f32>,
        token_ids: Option<TokenIds>,
    },
}

/// A piece's text is never empty. An answer's calls are counted from 0.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Piece {
    Reasoning(String),
    Text(String),
    CallStart { call: usize, id: String, name: String },
    Arguments { call: usize, text: String },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Finish {
    pub reason: FinishReason,
    /// The one of the request's stop strings that ended the answer.
    pub stop_string: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    #[default]
    Stop,
    Length,
    ToolCalls,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct End {
    pub outcome: JobOutcome,
    /// An encoder has no cache.
    pub cache: Option<CacheReport>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum JobOutcome {
    Completed(Summary),
    Cancelled,
    Failed(ErrorDetail),
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub usage: Usage,
    /// An external runtime may give none.
    pub timings: Option<Timings>,
    pub help: Help,
    /// Finished calls of tools that are not strict, which failed their check.
    pub invalid_calls: u64,
}

/// How long idle replicas computed for a request. With every replica busy, it would have taken about that much longer.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Help {
    pub prefill: Duration,
    pub decode: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub prompt_tokens: usize,
    /// Included in `prompt_tokens`.
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// Included in `completion_tokens`.
    pub reasoning_tokens: usize,
}

impl Usage {
    pub fn total_tokens(&self) -> usize {
        self.prompt_tokens + self.completion_tokens
    }
}

/// What has changed in a worker's prompt cache since its last job.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CacheReport {
    /// The [`crate::Prepared::prefixes`] that the worker can now go on from, and those that it no longer can.
    pub gained: Vec<u64>,
    pub lost: Vec<u64>,
    pub bytes: u64,
    /// Where this prompt departs from all that the cache knows.
    pub known_tokens: usize,
    /// Given once for each run of failed writes.
    pub disk_error: Option<String>,
}

/// A token that was drawn, and then the likeliest in its place. Packed, because an answer can have millions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Logprobs {
    /// Each token's log-probability, and how many of `bytes` spell it.
    tokens: Box<[(f32, u32)]>,
    bytes: Box<[u8]>,
    /// A prompt's first token has no probability, since nothing predicts it.
    pub is_scored: bool,
}

impl Logprobs {
    pub fn new(tokens: &[(Vec<u8>, f32)]) -> Self {
        let length = |bytes: &[u8]| bytes.len().try_into().expect("a token is short");
        Self {
            tokens: tokens.iter().map(|(bytes, logprob)| (*logprob, length(bytes))).collect(),
            bytes: tokens.iter().flat_map(|(bytes, _)| bytes).copied().collect(),
            is_scored: true,
        }
    }

    pub fn unscored(token: Vec<u8>) -> Self {
        Self { is_scored: false, ..Self::new(&[(token, 0.0)]) }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], f32)> {
        self.tokens.iter().scan(&*self.bytes, |rest, &(logprob, length)| {
            Some((rest.split_off(..length as usize)?, logprob))
        })
    }
}

/// llama.cpp's extension. `prompt_n` leaves out cached tokens, and `predicted_ms` starts at the first token.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Timings {
    pub prompt_n: usize,
    pub prompt_ms: f64,
    pub predicted_n: usize,
    pub predicted_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draft_n: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draft_n_accepted: Option<usize>,
}

impl Timings {
    /// The tokens that `predicted_ms` was spent on: the first comes from the prefill.
    pub fn decoded(&self) -> usize {
        self.predicted_n.saturating_sub(1)
    }
}
