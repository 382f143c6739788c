//! The worker: one replica of a model, answering one request at a time on a private socket.

#![forbid(unsafe_code)]

mod api;
mod cache;
mod chat;
mod generate;
mod grammar;
mod measure;
mod prompt;
mod sampler;
mod schema;
mod sequence;
#[cfg(test)]
mod testing;
mod text;
mod worker;

pub use cache::{Catalog, Identity, PromptCache, prepare_cache_folder};
pub use measure::{divergence, run_measurement};
pub use sequence::Sequence;
pub use worker::{fastest_kernels, run_worker};
