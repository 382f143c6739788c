//! The API keys.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use numaserve_router::{Key, Rights};
use serde::Deserialize;
use toml::Spanned;

use super::{ConfigError, ConfigText, Credentials, ModelConfig};

const WEIGHTS: RangeInclusive<f64> = 0.001..=1000.0;
const MOST_SECRET_BYTES: usize = 4096;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyTable {
    name: String,
    secret: Option<String>,
    secret_file: Option<PathBuf>,
    weight: Option<f64>,
    #[serde(default)]
    background: bool,
    cache_group: Option<String>,
    models: Option<Vec<String>>,
    max_tokens: Option<NonZeroUsize>,
    queue: Option<usize>,
    #[serde(default)]
    admin: bool,
}

/// No error holds the secret.
pub fn resolve(table: KeyTable, earlier: &[Key], credentials: &Credentials) -> Result<Key, String> {
    let KeyTable {
        name,
        secret,
        secret_file,
        weight,
        background,
        cache_group,
        models,
        max_tokens,
        queue,
        admin,
    } = table;
    let secret = match (secret, secret_file) {
        (Some(secret), None) => secret,
        (None, Some(path)) => credentials
            .read(&path)
            .map_err(|error| format!("cannot read the secret in {}: {error}", path.display()))?,
        _ => return Err(format!("the key {name:?} needs either `secret` or `secret_file`")),
    };
    let (secret, weight) = (trimmed(&secret), weight.unwrap_or(1.0));
    if name.trim().is_empty() || cache_group.as_ref().is_some_and(|group| group.trim().is_empty()) {
        Err("a key's `name` and `cache_group` cannot be blank".into())
    } else if !(1..=MOST_SECRET_BYTES).contains(&secret.len())
        || !secret.bytes().all(|byte| byte.is_ascii_graphic())
    {
        Err(format!("the secret of {name:?} must be one word of 1 to {MOST_SECRET_BYTES} ASCII characters"))
    } else if !WEIGHTS.contains(&weight) {
        Err(format!("the `weight` of {name:?} must be from {} to {}", WEIGHTS.start(), WEIGHTS.end()))
    } else if let Some(other) = earlier.iter().find(|other| other.name == name || other.secret == secret) {
        Err(format!("the key {name:?} has the name or the secret of {:?}; give each its own", other.name))
    } else {
        let rights =
            Rights { models, max_tokens: max_tokens.map(usize::from), places: queue, is_admin: admin };
        Ok(Key { name, secret, weight, is_background: background, cache_group, rights })
    }
}

pub fn check_models(keys: &[Spanned<KeyTable>], models: &[ModelConfig]) -> Result<(), ConfigError> {
    let keys = keys.iter().map(Spanned::get_ref);
    let mut named = keys.flat_map(|key| key.models.iter().flatten().map(move |name| (key, name)));
    match named.find(|(_, name)| !models.iter().any(|model| model.is_called(name))) {
        Some((key, name)) => Err(ConfigError::UnknownModel { key: key.name.clone(), model: name.clone() }),
        None => Ok(()),
    }
}

fn trimmed(secret: &str) -> String {
    secret.trim_start_matches('\u{feff}').trim().to_owned()
}

/// The secrets of a config's keys, even if the rest of it is invalid. `None` if it is not TOML.
pub fn secrets_in(config: &ConfigText, credentials: &Credentials) -> Option<Vec<String>> {
    let file: toml::Table = toml::from_str(config.text.as_ref().ok()?).ok()?;
    let secret = |table: &toml::Value| {
        let text = |key| table.get(key).and_then(toml::Value::as_str);
        text("secret")
            .map(trimmed)
            .or_else(|| Some(trimmed(&credentials.read(text("secret_file")?.as_ref()).ok()?)))
    };
    Some(file.get("key").and_then(toml::Value::as_array).into_iter().flatten().filter_map(secret).collect())
}
