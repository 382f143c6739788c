//! Keeps each measurement as it is made, so that the same command goes on where it was interrupted.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::BenchError;

pub struct Journal {
    path: PathBuf,
    file: File,
    known: HashMap<String, Value>,
}

impl Journal {
    /// Only a run of the same `command`, by the same release on the same host, finds it again.
    pub fn open(folder: &Path, command: &impl Serialize, is_fresh: bool) -> Result<Self, BenchError> {
        let path =
            folder.join(format!("{}.jsonl", crate::digest(&(command, crate::results::HostFacts::of_this()))));
        let open = || -> io::Result<Self> {
            std::fs::create_dir_all(folder)?;
            let mut file = OpenOptions::new().read(true).append(true).create(true).open(&path)?;
            if is_fresh {
                file.set_len(0)?;
            }
            let mut bytes = Vec::new();
            io::Read::read_to_end(&mut file, &mut bytes)?;
            // The last line may be cut short.
            let known = bytes
                .split(|&byte| byte == b'\n')
                .filter_map(|line| serde_json::from_slice(line).ok())
                .collect();
            Ok(Self { path: path.clone(), file, known })
        };
        let journal = open().map_err(|error| BenchError::File("write", path.clone(), error))?;
        if !journal.known.is_empty() {
            eprintln!("going on after {} measurements; --fresh starts again", journal.known.len());
        }
        Ok(journal)
    }

    pub(crate) fn remember<T: Serialize + DeserializeOwned>(
        &mut self,
        key: &impl Serialize,
        measure: impl FnOnce() -> T,
    ) -> Result<T, BenchError> {
        let key = crate::digest(key);
        if let Some(known) = self.known.remove(&key).and_then(|known| serde_json::from_value(known).ok()) {
            return Ok(known);
        }
        let measured = measure();
        let written = self.file.write_all(format!("\n{}", json!([key, measured])).as_bytes());
        written.map_err(|error| BenchError::File("write", self.path.clone(), error))?;
        Ok(measured)
    }

    /// Once the results are out, the same command is to measure anew.
    pub fn finish(self) {
        drop(std::fs::remove_file(self.path));
    }
}
