//! Safe wrappers around llama.cpp, and the hooks through which our kernels enter it.
//!
//! Imports point one way: `context` uses `executor`, which uses `operators`, which use `graph`.

mod affinity;
mod chat;
mod context;
mod error;
mod executor;
mod graph;
mod lending;
mod log;
mod model;
mod operators;
mod progress;
mod quantize;
mod settings;
mod shim;
mod split;

use llama_cpp_sys_2 as sys;

pub use affinity::pin_to;
pub use chat::{ChatTemplate, ReplyParser, steps_rendered};
pub use context::{
    Context, DecodeError, Encoder, Heads, PartTimes, Projector, Purpose, StatePart, StateShape,
};
pub use error::LlamaError;
pub use graph::Work;
pub use lending::{Borrowed, INPUT_COPY_BYTES, LANE_BYTES, Lender, MASK_BYTES, Siblings};
pub use model::{Extent, InfillTokens, Model, Token};
pub use progress::steps_computed;
pub use quantize::{Quantization, quantize, tensor_bytes};
pub use settings::{BATCH_TOKENS, CacheType, ContextSettings};
pub use shim::memory_use as MemoryUse;
pub use split::{NodeShare, Split};

/// Converts a count or index for llama.cpp. Every one is bounded by the context or a request's size.
fn c_int(value: usize) -> i32 {
    i32::try_from(value).expect("a count fits in 31 bits")
}

/// Converts a count or index that llama.cpp gave.
fn count(value: impl TryInto<usize>) -> usize {
    value.try_into().unwrap_or_else(|_| panic!("llama.cpp gave a negative count"))
}
