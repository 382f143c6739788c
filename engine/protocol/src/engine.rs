//! The settings that decide what a model takes in memory and how fast it runs.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EngineSpec {
    pub kernels: KernelChoice,
    pub kv_cache: KvCache,
    /// The most tokens of a prompt that are computed together, if the plan is not to choose.
    pub batch_tokens: Option<usize>,
    pub speculation: Option<Speculation>,
    /// The most tokens in a draft.
    pub draft_tokens: Option<usize>,
    /// Whether [`Speculation::Auto`] uses prediction heads. The plan decides.
    pub with_heads: bool,
    /// A smaller model, or a file that holds the model's prediction heads.
    pub draft_model: Option<PathBuf>,
    /// Lets the model see images.
    pub projector: Option<PathBuf>,
    /// The projector was found beside the model and may not fit it. If it does not, the model serves text only.
    pub is_projector_a_guess: bool,
    pub adapter: Option<Adapter>,
    /// In place of the built-in engine.
    pub runtime: Option<Runtime>,
}

/// A LoRA adapter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adapter {
    pub file: PathBuf,
    pub scale: f32,
}

const USUAL_BATCH_TOKENS: usize = 512;

/// With the token before it, a longer draft would round differently than single tokens do.
pub const MOST_DRAFT_TOKENS: usize = 15;

impl EngineSpec {
    /// The batch that any plan allows. An image must fit it.
    pub fn least_batch(&self) -> usize {
        self.batch_tokens.unwrap_or(USUAL_BATCH_TOKENS)
    }

    /// The longest draft that the built-in engine checks.
    pub fn most_drafted(&self) -> usize {
        self.speculation
            .map_or(0, |_| self.draft_tokens.map_or(MOST_DRAFT_TOKENS, |most| most.min(MOST_DRAFT_TOKENS)))
    }

    pub fn uses_heads(&self) -> bool {
        self.with_heads || self.speculation == Some(Speculation::Mtp)
    }

    /// For [`Speculation::Auto`], whose `draft_model` can only be heads that were found beside the model.
    pub fn choosing_heads(&self, with_heads: bool) -> Self {
        let is_auto = self.speculation == Some(Speculation::Auto);
        let draft_model = self.draft_model.clone().filter(|_| with_heads || !is_auto);
        Self { with_heads: with_heads && is_auto, draft_model, ..self.clone() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum KernelChoice {
    /// The fastest of ours that the CPU can run.
    #[default]
    Auto,
    WithoutAmx,
    /// Those that every CPU of the architecture runs: AVX2, or NEON without i8mm.
    Baseline,
    /// llama.cpp's own code.
    Off,
}

/// How keys and values are stored. Only a fork of llama.cpp has the turbo types.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum KvCache {
    #[default]
    F16,
    Q8_0,
    Q4_0,
    Turbo2,
    Turbo3,
    Turbo4,
}

impl KvCache {
    /// As the config and llama.cpp's flags spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
            Self::Turbo2 => "turbo2",
            Self::Turbo3 => "turbo3",
            Self::Turbo4 => "turbo4",
        }
    }
}

/// Where drafts come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Speculation {
    /// Whatever the model allows without changing a bit of its answers.
    Auto,
    Ngram,
    Draft,
    Mtp,
}

impl Speculation {
    /// As the config spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Ngram => "ngram",
            Self::Draft => "draft",
            Self::Mtp => "mtp",
        }
    }
}

/// Another project's `llama-server`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Runtime {
    pub program: PathBuf,
    /// They come last, and so win.
    pub arguments: Vec<String>,
    /// Set by a worker that has become the runtime, for the child that stands between it and the router.
    #[serde(default)]
    pub running: Option<Running>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Running {
    pub pid: u32,
    /// On the loopback address, if it cannot listen on a Unix socket.
    pub port: Option<u16>,
}
