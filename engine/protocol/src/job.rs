//! A request on its way to a worker. Any worker of its model prepares it, and the one that it is given to runs it.

use std::borrow::Cow;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use crate::request::Request;

#[derive(Serialize, Deserialize)]
pub struct Preparation<'a> {
    pub request: Cow<'a, Request>,
    /// Only requests of one scope reuse each other's prompts.
    pub cache_scope: Cow<'a, str>,
}

/// A request whose prompt has been read: its job, and what the scheduler must know of it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Prepared<J = Job> {
    pub job: J,
    pub prompt_tokens: usize,
    /// A hash of the prompt up to the end of each whole block.
    pub prefixes: Vec<u64>,
    /// How many of its tokens any replica could read from disk.
    pub tokens_on_disk: usize,
    /// How many tokens each answer may have.
    pub most_output: usize,
}

impl<J> Prepared<J> {
    pub fn map<K>(self, change: impl FnOnce(J) -> K) -> Prepared<K> {
        let Self { job, prompt_tokens, prefixes, tokens_on_disk, most_output } = self;
        Prepared { job: change(job), prompt_tokens, prefixes, tokens_on_disk, most_output }
    }
}

/// All that a worker needs to run a request. Each kind of worker has a type of its own for that, which the router
/// holds as text and never reads.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Job(Box<RawValue>);

impl Job {
    pub fn new(job: impl Serialize) -> Self {
        Self(to_raw_value(&job).expect("a job is plain data"))
    }

    pub fn read<J: DeserializeOwned>(self) -> serde_json::Result<J> {
        serde_json::from_str(self.0.get())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Assignment<'a> {
    pub job: Cow<'a, Job>,
    /// The request's [`crate::Images::files`], which are too large to copy into the job.
    pub images: Cow<'a, [String]>,
}
