//! The settings: a flag or variable first, then the file, then the default.

mod file;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use numaserve_models::{ModelError, ModelSource};
use numaserve_protocol::KernelChoice;
use serde::Deserialize;

use crate::cli::ServeArguments;
use file::ConfigFile;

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

pub struct Config {
    pub listen: String,
    pub queue: usize,
    pub max_wait: Duration,
    pub drain: Duration,
    pub model: ModelConfig,
}

pub struct ModelConfig {
    pub source: ModelSource,
    /// Its id in the API, and then any other name that it answers to.
    pub names: Vec<String>,
    pub replicas: Option<NonZeroUsize>,
    pub context: Option<NonZeroUsize>,
    pub kernels: KernelChoice,
}

impl Config {
    pub fn resolve(arguments: ServeArguments) -> Result<Self, ConfigError> {
        let mut file = arguments.config.as_deref().map(ConfigFile::read).transpose()?.unwrap_or_default();
        let table = file.model.pop().map(toml::Spanned::into_inner).unwrap_or_default();
        let source: ModelSource = arguments.model.or(table.source).ok_or(ConfigError::NoModel)?.parse()?;
        let model = ModelConfig {
            names: table.name.into_iter().chain([source.name(), source.to_string()]).collect(),
            source,
            replicas: arguments.replicas.or(table.replicas),
            context: arguments.context.or(table.context),
            kernels: arguments.kernels.or(table.kernels).unwrap_or(Kernels::Auto).into(),
        };
        Ok(Self {
            listen: arguments.listen.or(file.listen).unwrap_or_else(|| "127.0.0.1:8080".into()),
            queue: arguments.queue.or(file.queue).unwrap_or(64),
            max_wait: Duration::from_secs(file.max_wait_seconds.unwrap_or(300).into()),
            drain: Duration::from_secs(file.drain_seconds.unwrap_or(80).into()),
            model,
        })
    }
}

#[cfg(test)]
mod tests;
