//! Turns what a user calls a model into a checked GGUF file: finds it, downloads it or imports it.

#![forbid(unsafe_code)]

mod companion;
mod digest;
mod environment;
mod error;
mod files;
mod gguf;
mod hub;
mod import;
mod json;
mod local;
mod progress;
mod source;
mod stored;
#[cfg(test)]
mod testing;
mod usage;

pub use environment::with_home;
pub use error::ModelError;
pub use files::GgufFiles;
pub use source::ModelSource;
pub use stored::{Removal, Store, StoredModel, Update};
pub use usage::Use;

/// Where numaserve keeps what it can make again.
pub fn cache_folder() -> Result<std::path::PathBuf, ModelError> {
    environment::Environment::of_process().own_cache()
}
