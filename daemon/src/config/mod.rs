//! The settings: a flag or variable first, then the file, then the default.

mod chat;
mod file;
mod indexes;
mod keys;
mod model;
mod origin;

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use numaserve_models::ModelError;
use numaserve_protocol::{DiskSpec, KernelChoice};
use numaserve_router::{Key, Keys, Limits, Settings, Tls, TlsError};
use serde::Deserialize;

use crate::cli::{DaemonArguments, ServeArguments};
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
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("a reload cannot change {0}; undo that, or restart the daemon")]
    NeedsRestart(&'static str),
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(try_from = "String")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
    Journald,
}

impl TryFrom<String> for LogFormat {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        Self::from_str(&name, true)
            .map_err(|_| format!("unknown log format {name:?}; use \"text\", \"json\" or \"journald\""))
    }
}

/// Only the daemon can be expected to have them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Secrets {
    Read,
    Skip,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Supervision {
    pub placement: Placement,
    pub placement_check: Duration,
    /// How long a worker may go without progress.
    pub stall: Duration,
}

const USUAL_ADDRESS: &str = "127.0.0.1:8080";

pub struct Config {
    pub listen: String,
    pub agent_listen: Option<String>,
    pub tls: Option<Tls>,
    pub cors_origins: Vec<String>,
    pub max_connections: usize,
    pub client_timeout: Duration,
    pub log_format: LogFormat,
    pub queue: Limits,
    pub keys: Vec<Key>,
    pub share_prompt_cache: bool,
    pub prompt_cache_disk: Option<DiskSpec>,
    /// How long load balancers get to notice a stop, before the port closes.
    pub drain_notice: Duration,
    pub drain: Duration,
    pub supervision: Supervision,
    /// Empty if none was named.
    pub models: Vec<ModelConfig>,
    /// What the flags and a table with no source say, which is all that a plan without a model goes by.
    pub unnamed: Overrides,
}

impl Config {
    pub fn resolve(
        ServeArguments { sources, listen, queue, log_format, flags }: ServeArguments,
        secrets: Secrets,
    ) -> Result<Self, ConfigError> {
        let file =
            sources.config.map(|path| ConfigFile::read(&path, secrets)).transpose()?.unwrap_or_default();
        let tls_files = file.tls_certificate_file.zip(file.tls_key_file).filter(|_| secrets == Secrets::Read);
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
            listen: listen.or(file.listen).unwrap_or_else(|| USUAL_ADDRESS.into()),
            drain_notice: seconds(file.drain_notice_seconds, if file.agent_listen.is_some() { 3 } else { 0 }),
            agent_listen: file.agent_listen,
            tls: tls_files
                .map(|(certificate, key)| Tls::read(certificate.get_ref(), key.get_ref()))
                .transpose()?,
            cors_origins: file.cors_origins.into_iter().map(|origin| origin.into_inner().0).collect(),
            max_connections: file.max_connections.map_or(8192, usize::from),
            client_timeout: seconds(file.client_timeout_seconds.map(u32::from), 120),
            log_format: log_format.or(file.log_format).unwrap_or_default(),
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

    /// Where the daemon with these arguments listens.
    pub fn address(DaemonArguments { config, listen, .. }: &DaemonArguments) -> Result<String, ConfigError> {
        let in_file =
            config.as_deref().filter(|_| listen.is_none()).map(ConfigFile::read_listen).transpose()?;
        Ok(listen.clone().or(in_file.flatten()).unwrap_or_else(|| USUAL_ADDRESS.into()))
    }

    pub fn router_settings(&self) -> Settings {
        Settings {
            keys: Keys::new(self.keys.iter().cloned(), self.share_prompt_cache),
            cors_origins: self.cors_origins.clone(),
            tls: self.tls.clone(),
            max_connections: self.max_connections,
            client_timeout: self.client_timeout,
            stop_grace: self.supervision.stall,
        }
    }
}

#[cfg(test)]
mod tests;
