//! Turns flags, variables and the file into one checked [`Config`]. A flag or variable wins over the file.
//! It uses no other folder, only the types that the other crates take as settings.

mod chat;
mod credentials;
mod engine;
mod file;
mod flags;
mod indexes;
mod keys;
mod model;
mod names;
mod origin;
mod sampling;

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use numaserve_models::ModelError;
use numaserve_protocol::DiskSpec;
use numaserve_router::{Key, Keys, Limits, Settings, Tls, TlsError};

pub use credentials::{Credentials, SECRETS_FOLDER};
pub use engine::EngineConfig;
use file::ConfigFile;
pub use file::ConfigText;
pub use flags::{DaemonArguments, ModelFlags, ServeArguments, Sources};
pub use keys::secrets_in;
pub use model::{Keeping, ModelConfig, Overrides};
pub use names::{LogFormat, Placement, Unbind};
pub use numaserve_bench::Kernels;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read the config {}: {}", .0.display(), .1)]
    Unreadable(PathBuf, String),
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
    #[error("{0}")]
    Settings(&'static str),
    #[error("`{key}` runs from {least} to {most}")]
    OutOfRange { key: &'static str, least: f32, most: f32 },
    #[error("the key {key:?} has `{model}` among its `models`, but no model is called that")]
    UnknownModel { key: String, model: String },
    #[error("the `models_folder` {} has no GGUF that can be served", .0.display())]
    EmptyFolder(PathBuf),
    #[error("cannot use the `chat_template_file` {}: {}", .0.display(), .1)]
    Template(PathBuf, std::io::Error),
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("a reload cannot change {0}; undo that, or restart the daemon")]
    NeedsRestart(&'static str),
}

/// Whether to read keys and certificates. Usually only the daemon has permission to.
#[derive(Clone, Copy)]
pub enum Secrets<'a> {
    Read(&'a Credentials),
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
    pub unbind: Option<Unbind>,
    /// Empty if none was named.
    pub models: Vec<ModelConfig>,
    /// The overrides of the flags and the first table. A plan uses them when no model is named.
    pub unnamed: Overrides,
}

impl Config {
    pub fn resolve(arguments: ServeArguments, secrets: Secrets) -> Result<Self, ConfigError> {
        Self::from_text(arguments.sources.config.as_deref().map(ConfigText::read), arguments, secrets)
    }

    /// As [`Self::resolve`], with a file that has been read already.
    pub fn from_text(
        text: Option<ConfigText>,
        ServeArguments { sources, listen, queue, log_format, unbind, flags }: ServeArguments,
        secrets: Secrets,
    ) -> Result<Self, ConfigError> {
        let file = text.map(|text| ConfigFile::parse(&text, secrets)).transpose()?.unwrap_or_default();
        let tls = match (file.tls_certificate_file, file.tls_key_file, secrets) {
            (Some(certificate), Some(key), Secrets::Read(credentials)) => {
                Some(Tls::read(certificate.get_ref(), key.get_ref(), |path| credentials.read(path))?)
            }
            _ => None,
        };
        let mut tables = Vec::from_iter(file.model.into_iter().map(toml::Spanned::into_inner));
        if let Some(source) = sources.model {
            tables.resize_with(tables.len().max(1), Default::default);
            tables[0].source = Some(source);
        }
        let unnamed = Overrides::of(tables.first().unwrap_or(&Default::default()), &flags);
        let models = match (&tables[..], &file.models_folder) {
            ([only], None) if only.source.is_none() => Vec::new(),
            (_, folder) => ModelConfig::resolve_all(tables, folder.as_deref(), &flags)?,
        };
        match &file.models_folder {
            Some(folder) if models.is_empty() => return Err(ConfigError::EmptyFolder(folder.clone())),
            // Its files come and go, so there a key may name a model that is absent.
            Some(_) => {}
            None if models.is_empty() => {}
            None => keys::check_models(&file.key, &models)?,
        }
        for model in models.iter().filter(|model| model.engine.spec.runtime.is_some()) {
            if file.prompt_cache_folder.is_some()
                && models.iter().all(|model| model.engine.spec.runtime.is_some())
            {
                return Err(ConfigError::Settings(
                    "a `runtime` keeps no prompts on disk; take `prompt_cache_folder` out",
                ));
            } else if model.overrides.prompt_cache_bytes > Some(0)
                && !file.keys.is_empty()
                && !file.share_prompt_cache
            {
                return Err(ConfigError::Settings(
                    "a `runtime` cannot keep one key's prompts from another's; set `share_prompt_cache`, or take `prompt_cache_mib` out",
                ));
            }
        }
        let seconds = |given: Option<u32>, default| Duration::from_secs(given.unwrap_or(default).into());
        let bytes = |mib: Option<NonZeroU32>, default| u64::from(mib.map_or(default, u32::from)) << 20;
        Ok(Self {
            listen: listen.or(file.listen).unwrap_or_else(|| USUAL_ADDRESS.into()),
            drain_notice: seconds(file.drain_notice_seconds, if file.agent_listen.is_some() { 3 } else { 0 }),
            agent_listen: file.agent_listen,
            tls,
            cors_origins: file.cors_origins.into_iter().map(|origin| origin.into_inner().0).collect(),
            max_connections: file.max_connections.map_or(8192, usize::from),
            client_timeout: seconds(file.client_timeout_seconds.map(u32::from), 120),
            log_format: log_format.or(file.log_format).unwrap_or_default(),
            queue: Limits {
                places: queue.or(file.queue).unwrap_or(1024),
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
            unbind,
            models,
            unnamed,
        })
    }

    /// For a command that serves nothing, and so may not be able to read the secrets.
    pub fn without_secrets(sources: Sources, flags: ModelFlags) -> Result<Self, ConfigError> {
        Self::resolve(ServeArguments { sources, flags, ..Default::default() }, Secrets::Skip)
    }

    pub fn require_model(self) -> Result<Self, ConfigError> {
        if self.models.is_empty() { Err(ConfigError::NoModel) } else { Ok(self) }
    }

    /// Where the daemon with these arguments listens.
    pub fn address(DaemonArguments { config, listen, .. }: &DaemonArguments) -> Result<String, ConfigError> {
        let in_file =
            config.as_deref().filter(|_| listen.is_none()).map(ConfigFile::read_listen).transpose()?;
        Ok(listen.clone().or(in_file.flatten()).unwrap_or_else(|| USUAL_ADDRESS.into()))
    }

    /// Without `keys`, anyone is served.
    pub fn router_settings(&self, keys: Option<&[Key]>) -> Settings {
        let known = Keys::new(keys.unwrap_or_default().iter().cloned(), self.share_prompt_cache);
        Settings {
            keys: if keys.is_some() { known.required() } else { known },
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
