//! What cannot be seen from outside a server, and so is asked of a process of the engine.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{EngineSpec, KernelChoice, Threads};

/// The process's one argument. It prints one line of JSON: a `Result` of the answer or of why there is none.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Measurement {
    /// Answered with an [`Inspection`].
    Inspect(Subject),
    /// Answered with a [`Vocabulary`].
    Vocabulary { model: PathBuf },
    /// Answered with the [`Costs`] at each depth.
    Costs { subject: Subject, depths: Vec<usize>, decoded_tokens: usize },
    /// Answered with the [`CriticalPaths`] for each count of `threads`.
    CriticalPaths { subject: Subject, depth: usize, threads: Vec<usize> },
    /// Answered with [`LentPaths`]. One real thread of a lender stands in for as many as the owner is taken to have.
    Lending { subject: Subject, lender_cpu: usize, socket: PathBuf, depth: usize, threads: usize },
    /// Answered with the [`DraftCosts`] of each of `lengths`.
    Drafts { subject: Subject, depth: usize, lengths: Vec<usize> },
    /// Answered with [`Ceilings`].
    Ceilings { compute_cpus: Vec<usize> },
    /// Answered, without loading, with the [`Footprint`] at `context`, or else at rising contexts.
    Footprints { model: PathBuf, engine: EngineSpec, context: Option<usize> },
}

/// The most memory that a worker takes at one context, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Footprint {
    pub context: usize,
    pub batch_tokens: usize,
    /// Whether it counts prediction heads that the config did not ask for.
    pub with_heads: bool,
    /// One that would be faster, for the plan to take if there is room.
    pub larger_batch: Option<LargerBatch>,
    pub weights: u64,
    /// Of those, what our kernels hold, and so could split by rows.
    pub packed_weights: u64,
    /// Of the rest, what is in a quantized format that our kernels lack.
    pub declined_weights: u64,
    /// The KV cache and any recurrent state.
    pub state: u64,
    pub compute: u64,
    /// As measured, the least that lets a conversation go on from a checkpoint; as planned, the whole budget.
    pub prompt_cache: u64,
    /// The program, the vocabulary and the prompt.
    pub process: u64,
    /// What a worker takes that only checks requests. It is no part of a replica.
    pub reader: u64,
    pub is_encoder: bool,
}

/// What stands in place of a [`Footprint`]'s own figures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LargerBatch {
    pub tokens: usize,
    pub state: u64,
    pub compute: u64,
}

impl Footprint {
    pub fn with_larger_batch(self) -> Option<Self> {
        let LargerBatch { tokens, state, compute } = self.larger_batch?;
        Some(Self { batch_tokens: tokens, larger_batch: None, state, compute, ..self })
    }

    /// The share of its weights that llama.cpp's code multiplies, for lack of kernels of ours.
    pub fn declined_share(&self) -> f64 {
        self.declined_weights as f64 / self.weights.max(1) as f64
    }

    pub fn bytes(&self) -> u64 {
        self.weights + self.state + self.compute + self.prompt_cache + self.process
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subject {
    pub model: PathBuf,
    pub kernels: KernelChoice,
    pub threads: Threads,
    pub batch_tokens: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inspection {
    pub kernels: String,
    pub trained_context: usize,
    pub vocabulary: Vocabulary,
    /// `None` with our kernels off, when there is nothing to compare.
    pub divergence: Option<Divergence>,
    /// `None` on one thread, which passes none.
    pub barriers: Option<Barriers>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Vocabulary {
    pub size: usize,
    pub controls: Vec<i32>,
    /// The tokens that end an answer.
    pub endings: Vec<i32>,
    /// The tokens that are not valid UTF-8 alone.
    pub fragments: Vec<i32>,
}

/// Mean KL divergences from llama.cpp's own code, in nats.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Divergence {
    pub prefill: f64,
    pub decode: f64,
    /// Of its own prediction at the next position: what a wrong answer scores on this model.
    pub unrelated: f64,
}

/// For one token decoded after `depth` others.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Barriers {
    pub depth: usize,
    pub ours: u32,
    pub llama_cpp: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Costs {
    pub prefill: Cost,
    pub decode: Cost,
}

/// The mean for one token.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cost {
    pub weight_bytes: f64,
    pub cache_bytes: f64,
    pub integer_multiply_adds: f64,
    /// Empty with our kernels off.
    pub seconds_by_operator: BTreeMap<String, f64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CriticalPaths {
    pub threads: usize,
    pub prefill: CriticalPath,
    pub decode: CriticalPath,
}

/// What one token's steps would take on more threads than there are, if memory kept up with them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CriticalPath {
    pub seconds: f64,
    /// One thread's time, over that of all the threads together.
    pub efficiency: f64,
    /// Spent besides on one thread, around the graph.
    pub seconds_outside: f64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LentPaths {
    pub prefill: LentPath,
    pub decode: LentPath,
}

/// Of a whole prompt, or of one decoded token.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LentPath {
    /// The critical path and the time around the graph, without a lender and with one.
    pub seconds_alone: f64,
    pub seconds_lent: f64,
    /// Between the replicas, of all the threads together.
    pub exchanges: f64,
    pub bytes: f64,
}

/// Of one step with a draft of some length, which may be zero.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DraftCosts {
    /// What it must read.
    pub bytes: usize,
    /// By round: to check it, and to take back some of it.
    pub seconds: Vec<f64>,
    /// By round, if the model has prediction heads: to make it.
    pub drafting_seconds: Vec<f64>,
}

/// The memory that measuring [`Ceilings`] takes. It must dwarf the caches, which grow with the cores.
pub fn read_buffer_bytes(threads: usize) -> usize {
    (threads * (64 << 20)).max(1 << 30)
}

/// What all the compute CPUs together do in a second.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ceilings {
    pub read_bytes: f64,
    pub integer_multiply_adds: f64,
}
