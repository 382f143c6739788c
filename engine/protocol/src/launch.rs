//! Starting a worker.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{EngineSpec, Reasoning, Sampling, TokenIds};

/// A worker's one argument.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerSpec {
    /// At least one; the first is the one to load.
    pub model_files: Vec<PathBuf>,
    /// For a runtime: the model's header, in a form that our own llama.cpp can read.
    #[serde(default)]
    pub header: PathBuf,
    pub socket: PathBuf,
    pub context: usize,
    /// As planned.
    pub batch_tokens: usize,
    pub threads: Threads,
    pub engine: EngineSpec,
    /// The files' page cache would crowd the replica's own memory, and is dropped as they load.
    pub drops_page_cache: bool,
    pub prompt_cache: CacheSpec,
    pub chat: ChatSpec,
    pub defaults: RequestDefaults,
    /// `None` if it neither lends nor borrows.
    pub lending: Option<LendingSpec>,
    /// Empty unless its weights are split by rows over its nodes.
    #[serde(default)]
    pub split: Vec<Share>,
    /// It loads no weights, and only checks requests.
    #[serde(default)]
    pub is_reader: bool,
    /// What an earlier worker of the replica [reported](Loaded::streaming), which spares this one the trial.
    #[serde(default)]
    pub streaming: Option<String>,
}

/// One node's part of a split model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    pub node: usize,
    /// The replica's, on that node.
    pub cpus: Vec<usize>,
    /// Of weights.
    pub bytes: u64,
}

/// The most memory that lending takes, besides the copies of the siblings' KV caches.
pub const fn lending_bytes(threads: usize, siblings: usize) -> u64 {
    (4 * threads as u64 + siblings as u64 * (64 + 2 * threads as u64)) << 20
}

/// How every mailbox's name in /proc begins. It ends in its lender's place.
pub const MAILBOX_NAME: &str = "numaserve-mailbox-";

/// A replica's place among those that can lend each other their cores.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LendingSpec {
    pub edition: u64,
    /// By the place of each of its model's replicas, where that offers its help.
    pub sockets: Vec<PathBuf>,
    /// Likewise, a file whose one byte is 1 while another model has that replica's cores.
    pub core_flags: Vec<PathBuf>,
    pub own_place: usize,
    /// The other places, nearest first.
    pub siblings: Vec<usize>,
    /// How much of each one's KV cache it has room for.
    pub cache_bytes: u64,
}

/// What a model assumes where a request does not say.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RequestDefaults {
    #[serde(default)]
    pub sampling: Sampling,
    pub max_tokens: usize,
    /// The vocabulary of an embedding's token ids, unless the model's special tokens frame them.
    pub token_ids: TokenIds,
    /// Whether an encoder's input that is too long loses its end.
    pub truncates: bool,
}

impl Default for RequestDefaults {
    fn default() -> Self {
        Self {
            sampling: Sampling::default(),
            max_tokens: 32_768,
            token_ids: TokenIds::Cl100k,
            truncates: false,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ChatSpec {
    /// In place of the model's own.
    pub template: Option<String>,
    pub reasoning: Reasoning,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CacheSpec {
    pub memory_bytes: u64,
    pub disk: Option<DiskSpec>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskSpec {
    pub folder: PathBuf,
    /// For all who share the folder.
    pub bytes: u64,
}

/// The CPUs that compute threads are pinned to, one to each.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Threads {
    pub prefill: Vec<usize>,
    pub decode: Vec<usize>,
    /// Only their number counts, and the kernel places the threads.
    #[serde(default)]
    pub are_loose: bool,
}

/// The one line of JSON that a worker prints: when it can serve, or why it cannot.
pub type StartReport = Result<Loaded, StartFailure>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StartFailure {
    pub reason: String,
    /// The model or the settings are at fault, not the state of the machine.
    pub permanent: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Loaded {
    pub kernels: String,
    /// The way of reading weights that its trial found fastest.
    pub streaming: Option<String>,
    /// Where its drafts come from, as the config names them.
    pub speculation: Vec<String>,
    pub context: usize,
    pub batch_tokens: usize,
    pub tool_mode: String,
    pub reasons: bool,
    pub sees: bool,
    /// It has the tokens that mark a gap in code.
    pub fills_in: bool,
    pub kind: ModelKind,
    pub architecture: String,
    /// The length of an embedding.
    pub width: usize,
    pub file_bytes: u64,
    /// What it serves without, and why. Each completes a sentence about the replica.
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ModelKind {
    #[default]
    Chat,
    Embedding,
    Rerank,
}

/// What a worker is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Progress {
    Idle,
    /// Idle, but it is computing for the replica in this place.
    Lending {
        to: usize,
    },
    /// Idle, but for prompts that it has yet to write to disk.
    Saving,
    /// `steps` rises with every prompt, and within long ones.
    ReadingPrompt {
        steps: u64,
    },
    /// `steps` rises with every operator, and within long ones.
    Generating {
        steps: u64,
    },
}
