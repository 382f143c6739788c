//! The environment variables that say where the hub and the caches are.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::error::{ModelError, Result};

pub struct Environment {
    hub_cache: Option<PathBuf>,
    own_cache: Option<PathBuf>,
    token: Option<String>,
    token_path: Option<PathBuf>,
    pub endpoint: String,
    pub offline: bool,
    /// How long to retry a hub that fails. Its rate limit counts requests in windows of five minutes.
    pub patience: Duration,
}

impl Environment {
    pub fn of_process() -> Self {
        Self::new(|name| std::env::var_os(name), std::env::home_dir())
    }

    pub fn new(variable: impl Fn(&str) -> Option<OsString>, home: Option<PathBuf>) -> Self {
        let set = |name| variable(name).filter(|value| !value.is_empty());
        let text = |name| set(name).map(|value| value.to_string_lossy().trim().to_owned());
        let path = |name| set(name).map(|path| under(home.as_deref(), path.as_ref()));
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(home.as_ref()?.join(".cache")));
        let hub_home = path("HF_HOME").or_else(|| Some(caches.as_ref()?.join("huggingface")));
        Self {
            hub_cache: path("HF_HUB_CACHE").or_else(|| Some(hub_home.as_ref()?.join("hub"))),
            own_cache: caches.map(|caches| caches.join("numaserve")),
            patience: Duration::from_secs(600),
            token: text("HF_TOKEN"),
            token_path: path("HF_TOKEN_PATH").or_else(|| Some(hub_home?.join("token"))),
            endpoint: text("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .to_owned(),
            offline: text("HF_HUB_OFFLINE")
                .is_some_and(|value| ["1", "on", "true", "yes"].contains(&&*value.to_lowercase())),
        }
    }

    /// The cache that is shared with other Hugging Face clients.
    pub fn hub_cache(&self) -> Result<PathBuf> {
        self.hub_cache.clone().ok_or_else(no_home_folder)
    }

    pub fn own_cache(&self) -> Result<PathBuf> {
        self.own_cache.clone().ok_or_else(no_home_folder)
    }

    pub fn token(&self) -> Option<String> {
        let saved = || Some(std::fs::read_to_string(self.token_path.as_ref()?).ok()?.trim().to_owned());
        self.token.clone().or_else(saved).filter(|token| !token.is_empty())
    }
}

/// With the home folder in place of a leading `~`, which no shell expands in a config or in a unit file.
pub fn with_home(path: &Path) -> PathBuf {
    under(std::env::home_dir().as_deref(), path)
}

fn under(home: Option<&Path>, path: &Path) -> PathBuf {
    home.zip(path.strip_prefix("~").ok()).map_or_else(|| path.into(), |(home, rest)| home.join(rest))
}

fn no_home_folder() -> ModelError {
    ModelError::permanent("this user has no home folder to keep models in; set XDG_CACHE_HOME")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::environment;

    #[test]
    fn the_most_specific_variable_places_the_hub_cache() {
        let all =
            [("HF_HUB_CACHE", "/hub"), ("HF_HOME", "~/hf"), ("XDG_CACHE_HOME", "/xdg"), ("HF_HOME", "")];
        let expected = ["/hub", "/home/hf/hub", "/xdg/huggingface/hub", "/home/.cache/huggingface/hub"];
        for (skipped, expected) in expected.into_iter().enumerate() {
            assert_eq!(environment(&all[skipped..], "/home").hub_cache().unwrap(), PathBuf::from(expected));
        }
        assert_eq!(environment(&all, "/home").own_cache().unwrap(), PathBuf::from("/xdg/numaserve"));
        assert!(Environment::new(|_| None, None).own_cache().is_err());
    }

    #[test]
    fn the_token_comes_from_a_variable_or_else_a_file() {
        let home = tempfile::tempdir().unwrap();
        std::fs::write(home.path().join("token"), "saved\n").unwrap();
        std::fs::write(home.path().join("other"), "named").unwrap();
        let all = [("HF_TOKEN", "set"), ("HF_TOKEN_PATH", "~/other"), ("HF_HOME", "~")];
        for (skipped, expected) in [Some("set"), Some("named"), Some("saved"), None].into_iter().enumerate() {
            assert_eq!(environment(&all[skipped..], home.path()).token().as_deref(), expected);
        }
    }
}
