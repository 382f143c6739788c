//! The worker: one replica of a model, answering one request at a time on a private socket.

#![forbid(unsafe_code)]

mod api;
mod cache;
mod generate;
mod measure;
mod prompt;
mod sampler;
mod sequence;
mod text;
mod worker;

pub use cache::{Catalog, Identity, PromptCache, prepare_cache_folder};
pub use measure::{divergence, run_measurement};
pub use sequence::Sequence;
pub use worker::{fastest_kernels, run_worker};
