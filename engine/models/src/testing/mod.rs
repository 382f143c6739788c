//! What the tests share.

mod bert;
mod checkpoint;
mod hub;

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

pub use checkpoint::Checkpoint;
pub use hub::{COMMIT, MockHub};

use crate::ModelSource;
use crate::environment::Environment;
use crate::error::Result;
use crate::gguf::{Float, Metadata, TensorEntry, Value, write_header, write_padded};

pub fn environment(variables: &[(&str, &str)], home: impl AsRef<Path>) -> Environment {
    let variable = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into());
    let mut environment = Environment::new(variable, Some(home.as_ref().to_owned()));
    environment.patience = std::time::Duration::from_secs(1);
    environment
}

/// A user's home folder, with empty caches.
pub struct Home(tempfile::TempDir);

impl Home {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    pub fn environment(&self) -> Environment {
        environment(&[("HF_HUB_OFFLINE", "1")], &self.0)
    }

    pub fn resolve_with(&self, model: &str, variables: &[(&str, &str)]) -> Result<PathBuf> {
        model.parse::<ModelSource>()?.resolve_in(&environment(variables, &self.0))
    }

    pub fn resolve_offline(&self, model: &str) -> Result<PathBuf> {
        model.parse::<ModelSource>()?.resolve_in(&self.environment())
    }

    pub fn pull(&self, model: &str, hub: &MockHub) -> Result<PathBuf> {
        self.resolve_with(model, &[("HF_ENDPOINT", &hub.endpoint)])
    }

    /// Resolves a path inside this folder.
    pub fn resolve_local(&self, name: &str) -> Result<PathBuf> {
        self.resolve_offline(self.path(name).to_str().unwrap())
    }
}

/// A GGUF of one tensor, as part `index` (from 0) of `count`.
pub fn gguf_part(index: u32, count: u32) -> Vec<u8> {
    let mut metadata = Metadata::default();
    metadata.set("split.no", Value::U32(index));
    metadata.set("split.count", Value::U32(count));
    metadata.set("words", Value::Texts(vec!["one".to_owned(), "two".to_owned()]));
    let entry = TensorEntry { name: format!("tensor{index}"), shape: vec![8, 8], format: Float::F32 };
    let mut bytes = Vec::new();
    write_header(&mut bytes, &metadata, &[entry]).unwrap();
    write_padded(&mut bytes, &Vec::from_iter(0..=255)).unwrap();
    bytes
}

pub fn gguf() -> Vec<u8> {
    gguf_part(0, 1)
}

#[track_caller]
pub fn assert_refused(outcome: Result<impl Debug>, words: &str) {
    assert_error(outcome, words, true);
}

#[track_caller]
pub fn assert_may_mend(outcome: Result<impl Debug>, words: &str) {
    assert_error(outcome, words, false);
}

#[track_caller]
fn assert_error(outcome: Result<impl Debug>, words: &str, permanent: bool) {
    let error = outcome.expect_err(words);
    let message = error.to_string();
    assert!(message.contains(words) && !message.contains('\n'), "expected `{words}` in one line: {message}");
    assert_eq!(error.is_permanent(), permanent, "{message}");
}
