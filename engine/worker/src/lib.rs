//! The worker: one replica of a model, answering one request at a time on a private socket.

#![forbid(unsafe_code)]

mod api;
mod cache;
mod chat;
mod encode;
mod external;
mod generate;
mod grammar;
mod image_file;
mod job;
mod measure;
mod models;
mod prepare;
mod prompt;
mod sampler;
mod schema;
mod sequence;
mod speculation;
mod start;
#[cfg(test)]
mod testing;
mod text;
mod worker;

pub use cache::{Catalog, Identity, PromptCache, prepare_cache_folder};
pub use measure::{divergence, run_measurement};
pub use models::Models;
pub use prompt::TokenizedPrompt;
pub use sequence::{Drafted, Sequence};
pub use speculation::Drafting;
pub use start::{StartError, fastest_kernels};
pub use worker::run_worker;
