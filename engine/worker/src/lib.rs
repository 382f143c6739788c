//! The worker: one replica of a model, answering one request at a time on a private socket.

#![forbid(unsafe_code)]

mod api;
mod cache;
mod encode;
mod external;
mod generate;
mod image_file;
mod job;
mod lending;
mod measure;
mod models;
mod prepare;
mod reader;
mod sampler;
mod sequence;
mod speculation;
mod start;
mod worker;

pub use cache::{Catalog, Identity, PromptCache, prepare_cache_folder};
pub use measure::{divergence, run_measurement};
pub use models::Models;
pub use sequence::{Drafted, Sequence};
pub use speculation::{Drafting, DraftingModel};
pub use start::{StartError, fastest_kernels};
pub use worker::run_worker;
