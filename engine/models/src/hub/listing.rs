//! The files of a repository at one commit. Saved as JSON, so its fields are a stored format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Deserialize, Serialize)]
pub struct Listing {
    pub commit: String,
    /// False if it was made from a snapshot on disk, which may hold only some of the files.
    pub whole: bool,
    pub files: BTreeMap<String, RemoteFile>,
}

#[derive(Deserialize, Serialize)]
pub struct RemoteFile {
    pub size: u64,
    /// The name of its blob in the cache: the SHA-256 of a large file, or Git's id of a small one.
    pub blob: String,
}

impl RemoteFile {
    pub fn sha256(&self) -> Option<&str> {
        (self.blob.len() == 64).then_some(&self.blob)
    }
}

/// Commits and blobs become file names, so nothing but a hash will do.
pub fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}
