//! A worker's answers: the parts of OpenAI's chunks and errors that the router reads.

use serde::{Deserialize, Serialize};

use crate::{TokenIds, TokenizedPrompt};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Prepared {
    pub prompt: TokenizedPrompt,
    /// A hash of the prompt up to the end of each whole block.
    pub prefixes: Vec<u64>,
    /// How many of its tokens any replica could read from disk.
    pub tokens_on_disk: usize,
    pub most_output: usize,
}

/// The last chunk of every stream, finished or not.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CacheReport {
    /// The [`Prepared::prefixes`] that the worker can now go on from, and those that it no longer can.
    pub gained: Vec<u64>,
    pub lost: Vec<u64>,
    pub bytes: u64,
    /// Where this prompt departs from all that the cache knows.
    pub known_tokens: usize,
    /// Given once for each run of failed writes.
    pub disk_error: Option<String>,
}

/// One event of a stream.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Chunk {
    pub choices: Vec<ChunkChoice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timings: Option<Timings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<ErrorDetail>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache: Option<CacheReport>,
    /// Finished calls of ordinary tools that failed their check.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub invalid_calls: Option<u64>,
}

/// A chat's text is in `delta`, and a completion's in `text`. An encoder gives a `vector` for each input.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ChunkChoice {
    pub index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delta: Option<Delta>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vector: Option<Vec<f32>>,
    /// How the input of that `vector` was read, if it was ids.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_ids: Option<TokenIds>,
    pub logprobs: Option<Logprobs>,
    pub finish_reason: Option<FinishReason>,
    /// The one of the request's `stop` that ended a chat's answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_string: Option<String>,
}

impl ChunkChoice {
    pub fn has_output(&self) -> bool {
        self.delta.as_ref().is_some_and(|delta| *delta != Delta::default())
            || self.text.as_ref().is_some_and(|text| !text.is_empty())
            || self.logprobs.is_some()
            || self.vector.is_some()
            || self.stop_string.is_some()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Delta {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub content: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<CallDelta>,
}

/// Only a call's first has its id and its name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallDelta {
    pub index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    pub function: FunctionDelta,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FunctionDelta {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub arguments: String,
}

/// A token that was drawn, and then the likeliest in its place. Packed, because an answer can have millions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Logprobs {
    /// Each token's log-probability, and how many of `bytes` spell it.
    tokens: Box<[(f32, u32)]>,
    bytes: Box<[u8]>,
}

impl Logprobs {
    pub fn new(tokens: &[(Vec<u8>, f32)]) -> Self {
        let length = |bytes: &[u8]| bytes.len().try_into().expect("a token is short");
        Self {
            tokens: tokens.iter().map(|(bytes, logprob)| (*logprob, length(bytes))).collect(),
            bytes: tokens.iter().flat_map(|(bytes, _)| bytes).copied().collect(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], f32)> {
        self.tokens.iter().scan(&*self.bytes, |rest, &(logprob, length)| {
            Some((rest.split_off(..length as usize)?, logprob))
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    Stop,
    Length,
    ToolCalls,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub total_tokens: usize,
    pub prompt_tokens_details: PromptDetails,
    #[serde(default)]
    pub completion_tokens_details: CompletionDetails,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CompletionDetails {
    pub reasoning_tokens: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PromptDetails {
    pub cached_tokens: usize,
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: ErrorDetail,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ErrorDetail {
    pub message: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub param: Option<String>,
    pub code: Option<String>,
}

const INVALID: &str = "invalid_request_error";

impl ErrorDetail {
    /// The request is at fault.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self { message: message.into(), kind: INVALID.into(), param: None, code: None }
    }

    /// The server is at fault.
    pub fn server(message: impl Into<String>) -> Self {
        Self { kind: "server_error".into(), ..Self::invalid(message) }
    }

    pub fn is_requests_fault(&self) -> bool {
        self.kind == INVALID
    }

    pub fn with_param(self, param: impl Into<String>) -> Self {
        Self { param: Some(param.into()), ..self }
    }

    pub fn with_code(self, code: &str) -> Self {
        Self { code: Some(code.into()), ..self }
    }
}
