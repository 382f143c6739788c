//! The settings: a flag or variable first, then the file, then the default.

mod chat;
mod file;
mod indexes;
mod keys;
mod model;

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use numaserve_models::ModelError;
use numaserve_protocol::{DiskSpec, KernelChoice};
use numaserve_router::{Key, Limits};
use serde::Deserialize;

use crate::cli::ServeArguments;
use file::ConfigFile;
pub use model::{ModelConfig, Overrides};

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read the config {}: {}", .0.display(), .1)]
    Unreadable(PathBuf, std::io::Error),
    #[error("{}:{line}: {problem}", path.display())]
    Invalid { path: PathBuf, line: usize, problem: String },
    #[error(
        "no model was given; name one, as in `numaserve serve ibm-granite/granite-3.1-1b-a400m-instruct`"
    )]
    NoModel,
    #[error("two models are called `{0}`; give each [[model]] table a `name` and `aliases` of its own")]
    SameName(String),
    #[error("a model's `name` and `aliases` cannot be blank")]
    BlankName,
    #[error("cannot keep prompts in {}: {}; choose another `prompt_cache_folder`", .0.display(), .1)]
    CacheFolder(PathBuf, std::io::Error),
    #[error("cannot use the `chat_template_file` {}: {}", .0.display(), .1)]
    Template(PathBuf, std::io::Error),
    #[error(transparent)]
    Model(#[from] ModelError),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(try_from = "String")]
pub enum Kernels {
    /// The fastest of our kernels that this CPU can run
    Auto,
    /// Our AVX2 kernels, even where AVX-512 is there
    Avx2,
    /// llama.cpp's own code, for comparison
    Off,
}

impl TryFrom<String> for Kernels {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        Self::from_str(&name, true)
            .map_err(|_| format!("unknown kernels {name:?}; use \"auto\", \"avx2\" or \"off\""))
    }
}

impl From<Kernels> for KernelChoice {
    fn from(kernels: Kernels) -> Self {
        match kernels {
            Kernels::Auto => Self::Auto,
            Kernels::Avx2 => Self::Avx2,
            Kernels::Off => Self::Off,
        }
    }
}

/// What becomes of a replica that is not where it should be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(try_from = "String")]
pub enum Placement {
    Warn,
    Strict,
}

impl TryFrom<String> for Placement {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        Self::from_str(&name, true)
            .map_err(|_| format!("unknown placement {name:?}; use \"warn\" or \"strict\""))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Supervision {
    pub placement: Placement,
    pub placement_check: Duration,
    /// How long a worker may go without progress.
    pub stall: Duration,
}

pub struct Config {
    pub listen: String,
    pub queue: Limits,
    pub keys: Vec<Key>,
    pub share_prompt_cache: bool,
    pub prompt_cache_disk: Option<DiskSpec>,
    pub drain: Duration,
    pub supervision: Supervision,
    /// Empty if none was named.
    pub models: Vec<ModelConfig>,
    /// What the flags and a table with no source say, which is all that a plan without a model goes by.
    pub unnamed: Overrides,
}

impl Config {
    pub fn resolve(
        ServeArguments { sources, listen, queue, flags }: ServeArguments,
    ) -> Result<Self, ConfigError> {
        let file = sources.config.as_deref().map(ConfigFile::read).transpose()?.unwrap_or_default();
        let mut tables = file.model.into_iter().map(toml::Spanned::into_inner);
        let mut first = tables.next().unwrap_or_default();
        first.source = sources.model.or(first.source);
        let unnamed = Overrides::of(&first, &flags);
        let models = match first.source {
            None if tables.len() == 0 => Vec::new(),
            _ => ModelConfig::resolve_all(std::iter::once(first).chain(tables), &flags)?,
        };
        let seconds = |given: Option<u32>, default| Duration::from_secs(given.unwrap_or(default).into());
        let bytes = |mib: Option<NonZeroU32>, default| u64::from(mib.map_or(default, u32::from)) << 20;
        Ok(Self {
            listen: listen.or(file.listen).unwrap_or_else(|| "127.0.0.1:8080".into()),
            queue: Limits {
                places: queue.or(file.queue).unwrap_or(64),
                bytes: bytes(file.queue_mib, 256).try_into().unwrap_or(usize::MAX),
                max_wait: seconds(file.max_wait_seconds, 300),
            },
            keys: file.keys,
            share_prompt_cache: file.share_prompt_cache,
            prompt_cache_disk: file
                .prompt_cache_folder
                .map(|folder| DiskSpec { folder, bytes: bytes(file.prompt_cache_disk_mib, 32 << 10) }),
            drain: seconds(file.drain_seconds, 80),
            supervision: Supervision {
                placement: file.placement.unwrap_or(Placement::Warn),
                placement_check: seconds(file.placement_check_seconds.map(u32::from), 60),
                stall: seconds(file.stall_seconds.map(u32::from), 30),
            },
            models,
            unnamed,
        })
    }
}

#[cfg(test)]
mod tests;
