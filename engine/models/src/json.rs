//! Reads a checkpoint's text files.

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::error::{FileContext, ModelError, Result, refuse_placeholder};

/// Some editors start a file with a byte order mark, which is no part of its text.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).reading(path)?;
    refuse_placeholder(path, &bytes)?;
    let text = std::str::from_utf8(&bytes).map_err(|error| ModelError::damaged(path, error))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|error| ModelError::damaged(path, error))
}

pub fn read_or_default<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if path.exists() { read(path) } else { Ok(T::default()) }
}
