//! The TOML file.

use std::num::NonZeroUsize;
use std::path::Path;

use serde::Deserialize;
use toml::Spanned;

use super::{ConfigError, Kernels};

const FORMAT_VERSION: u32 = 1;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConfigFile {
    version: Option<Spanned<u32>>,
    pub listen: Option<String>,
    pub queue: Option<usize>,
    pub max_wait_seconds: Option<u32>,
    pub drain_seconds: Option<u32>,
    pub model: Vec<Spanned<ModelTable>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelTable {
    pub source: Option<String>,
    pub name: Option<String>,
    pub replicas: Option<NonZeroUsize>,
    pub context: Option<NonZeroUsize>,
    pub kernels: Option<Kernels>,
}

impl ConfigFile {
    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        let text =
            std::fs::read_to_string(path).map_err(|error| ConfigError::Unreadable(path.into(), error))?;
        let invalid = |offset: usize, problem: String| {
            let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
            ConfigError::Invalid { path: path.into(), line, problem }
        };
        let file: Self = toml::from_str(&text)
            .map_err(|error| invalid(error.span().map_or(0, |span| span.start), explain(error.message())))?;
        if let Some(version) = file.version.as_ref().filter(|version| *version.get_ref() != FORMAT_VERSION) {
            let problem =
                format!("this release reads version {FORMAT_VERSION}, not {version}; upgrade numaserve");
            return Err(invalid(version.span().start, problem));
        }
        if let Some(second) = file.model.get(1) {
            return Err(invalid(
                second.span().start,
                "a daemon serves one model; keep one [[model]] table".into(),
            ));
        }
        Ok(file)
    }
}

/// Puts serde's complaints in the terms of the file.
fn explain(message: &str) -> String {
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
        _ if message.ends_with("expected a sequence") => {
            "a model is a [[model]] table, with two brackets, that holds `source = \"...\"`".into()
        }
        _ => message
            .replace("a nonzero usize", "a whole number above 0")
            .replace("usize", "a whole number")
            .replace("u32", "a whole number")
            .replace('\n', "; "),
    }
}
