//! The TOML file.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};

use numaserve_models::with_home;
use numaserve_protocol::{Effort, KvCache, Speculation, TokenIds};
use numaserve_router::Key;
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use super::indexes::Indexes;
use super::keys::{self, KeyTable};
use super::origin::Origin;
use super::{ConfigError, Kernels, LogFormat, Placement, Secrets, names};

const FORMAT_VERSION: u32 = 1;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConfigFile {
    version: Option<Spanned<u32>>,
    pub listen: Option<String>,
    pub agent_listen: Option<String>,
    pub tls_certificate_file: Option<Spanned<PathBuf>>,
    pub tls_key_file: Option<Spanned<PathBuf>>,
    pub cors_origins: Vec<Spanned<Origin>>,
    pub max_connections: Option<NonZeroUsize>,
    pub client_timeout_seconds: Option<NonZeroU32>,
    #[serde(deserialize_with = "names::log_format")]
    pub log_format: Option<LogFormat>,
    pub queue: Option<usize>,
    pub queue_mib: Option<NonZeroU32>,
    pub max_wait_seconds: Option<u32>,
    pub drain_notice_seconds: Option<u32>,
    pub drain_seconds: Option<u32>,
    #[serde(deserialize_with = "names::placement")]
    pub placement: Option<Placement>,
    pub placement_check_seconds: Option<NonZeroU32>,
    pub stall_seconds: Option<NonZeroU32>,
    #[serde(deserialize_with = "path")]
    pub models_folder: Option<PathBuf>,
    #[serde(deserialize_with = "path")]
    pub prompt_cache_folder: Option<PathBuf>,
    pub prompt_cache_disk_mib: Option<NonZeroU32>,
    pub share_prompt_cache: bool,
    pub model: Vec<Spanned<ModelTable>>,
    pub key: Vec<Spanned<KeyTable>>,
    /// The `key` tables, checked and with their secrets read.
    #[serde(skip)]
    pub keys: Vec<Key>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelTable {
    pub source: Option<String>,
    pub name: Option<String>,
    #[serde(default)]
    pub aliases: Vec<String>,
    pub nodes: Option<Indexes>,
    pub cpus: Option<Indexes>,
    pub threads: Option<NonZeroUsize>,
    pub prefill_threads: Option<NonZeroUsize>,
    pub lend: Option<bool>,
    pub split: Option<bool>,
    pub replicas: Option<NonZeroUsize>,
    pub keep_loaded: Option<bool>,
    pub idle_seconds: Option<NonZeroU32>,
    pub context: Option<NonZeroUsize>,
    pub prompt_cache_mib: Option<u32>,
    #[serde(default, deserialize_with = "names::kernels")]
    pub kernels: Option<Kernels>,
    #[serde(default, deserialize_with = "names::kv_cache")]
    pub kv_cache: Option<KvCache>,
    pub batch_tokens: Option<usize>,
    #[serde(default, deserialize_with = "names::speculation")]
    pub speculation: Option<Option<Speculation>>,
    pub draft_model: Option<String>,
    pub draft_tokens: Option<usize>,
    #[serde(default, deserialize_with = "path")]
    pub projector: Option<PathBuf>,
    #[serde(default, deserialize_with = "path")]
    pub runtime: Option<PathBuf>,
    #[serde(default)]
    pub runtime_arguments: Vec<String>,
    #[serde(default, deserialize_with = "path")]
    pub lora: Option<PathBuf>,
    pub lora_scale: Option<f32>,
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub max_tokens: Option<NonZeroUsize>,
    #[serde(default, deserialize_with = "names::token_ids")]
    pub token_ids: Option<TokenIds>,
    pub truncate: Option<bool>,
    #[serde(default, deserialize_with = "path")]
    pub chat_template_file: Option<PathBuf>,
    #[serde(default, deserialize_with = "names::effort")]
    pub reasoning_effort: Option<Effort>,
    pub reasoning_budget: Option<usize>,
    #[serde(default)]
    pub chat_template_kwargs: serde_json::Map<String, serde_json::Value>,
}

fn path<'de, D: Deserializer<'de>>(input: D) -> Result<Option<PathBuf>, D::Error> {
    PathBuf::deserialize(input).map(|path| Some(with_home(&path)))
}

/// One reading of the file. A failure is kept until the text is needed.
#[derive(Clone)]
pub struct ConfigText {
    pub path: PathBuf,
    pub text: Result<String, String>,
}

impl ConfigText {
    pub fn read(path: &Path) -> Self {
        Self {
            path: path.into(),
            text: std::fs::read_to_string(with_home(path)).map_err(|error| error.to_string()),
        }
    }

    fn get(&self) -> Result<&str, ConfigError> {
        self.text.as_deref().map_err(|error| ConfigError::Unreadable(self.path.clone(), error.clone()))
    }
}

impl ConfigFile {
    /// Parses each line alone, so that `reload` finds the daemon even when the rest of the file is broken.
    pub fn read_listen(path: &Path) -> Result<Option<String>, ConfigError> {
        Ok(ConfigText::read(path).get()?.lines().find_map(|line| toml::from_str::<Self>(line).ok()?.listen))
    }

    pub fn parse(source: &ConfigText, secrets: Secrets) -> Result<Self, ConfigError> {
        let text = source.get()?;
        let invalid = |offset: usize, problem: String| {
            let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
            ConfigError::Invalid { path: source.path.clone(), line, problem }
        };
        let mut file: Self = toml::from_str(text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let start = text.get(..offset).and_then(|before| before.rfind('\n')).map_or(0, |at| at + 1);
            let line = text[start..].lines().next();
            invalid(offset, explain(error.message(), line.unwrap_or_default()))
        })?;
        if let Some(version) = file.version.as_ref().filter(|version| *version.get_ref() != FORMAT_VERSION) {
            let problem =
                format!("this release reads version {FORMAT_VERSION}, not {version}; upgrade numaserve");
            return Err(invalid(version.span().start, problem));
        }
        // The first one's source may come from the command line.
        if let Some(table) = file.model.iter().skip(1).find(|table| table.get_ref().source.is_none()) {
            return Err(invalid(table.span().start, "this [[model]] table lacks `source = \"...\"`".into()));
        }
        if let (Some(one), None) | (None, Some(one)) = (&file.tls_certificate_file, &file.tls_key_file) {
            return Err(invalid(
                one.span().start,
                "TLS needs both `tls_certificate_file` and `tls_key_file`".into(),
            ));
        }
        if let Some(any) =
            file.cors_origins.iter().find(|origin| origin.get_ref().0 == "*" && file.key.is_empty())
        {
            let problem = "with no keys, `*` would let every web page use this server; add a [[key]], or list the origins";
            return Err(invalid(any.span().start, problem.into()));
        }
        let Secrets::Read(credentials) = secrets else { return Ok(file) };
        for table in &file.key {
            let start = table.span().start;
            let key = keys::resolve(table.get_ref().clone(), &file.keys, credentials);
            file.keys.push(key.map_err(|problem| invalid(start, problem))?);
        }
        Ok(file)
    }
}

/// Puts serde's complaints in the terms of the file.
fn explain(message: &str, line: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    match quoted.next() {
        Some(key) if message.starts_with("unknown field") => {
            let known: Vec<_> = quoted.collect();
            let likeness = |name: &str| strsim::jaro_winkler(&key.to_lowercase(), name);
            let nearest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or(&"");
            format!(
                "unknown key `{key}`; the nearest is `{nearest}` (here the keys are {})",
                known.join(", ")
            )
        }
        _ if message.ends_with("expected a sequence") && line.contains("aliases") => {
            "`aliases` is a list, as in `aliases = [\"gpt-4o\"]`".into()
        }
        _ if message.ends_with("expected a sequence") && line.contains("runtime_arguments") => {
            "`runtime_arguments` is a list of words, as in `runtime_arguments = [\"--gpu-layers\", \"99\"]`"
                .into()
        }
        _ if message.ends_with("expected a sequence") && line.contains("cors_origins") => {
            "`cors_origins` is a list, as in `cors_origins = [\"https://chat.example.com\"]`".into()
        }
        _ if message.ends_with("expected a sequence") && line.trim_start().starts_with("models") => {
            "a key's `models` is a list, as in `models = [\"chat\"]`".into()
        }
        // For these two, serde would quote a secret.
        _ if message.ends_with("KeyTable") || message.ends_with("a sequence") && !line.contains("model") => {
            "a key is a [[key]] table, with two brackets, that holds a `name` and a `secret`".into()
        }
        _ if message.starts_with("invalid") && line.contains("secret") => {
            "a value here is of the wrong kind; a secret is written in quotes".into()
        }
        _ if message.ends_with("expected a sequence") => {
            "a model is a [[model]] table, with two brackets, that holds `source = \"...\"`".into()
        }
        _ => message
            .replace("a nonzero usize", "a whole number above 0")
            .replace("a nonzero u32", "a whole number above 0")
            .replace("usize", "a whole number")
            .replace("u32", "a whole number")
            .replace("f64", "a number")
            .replace("f32", "a number")
            .replace('\n', "; "),
    }
}
