//! Keeps each measurement as it is made, so that the same command goes on where it was interrupted.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::BenchError;
use crate::results::HostFacts;
use crate::trial::Turn;
use crate::trial::setup::stamp;

pub(crate) struct Journal {
    path: PathBuf,
    file: File,
    known: HashMap<String, Value>,
}

impl Journal {
    /// Only a run of the same `command`, by the same binary on the same host, finds it again.
    pub fn open(folder: &Path, command: &impl Serialize, is_fresh: bool) -> Result<Self, BenchError> {
        let name = crate::digest(&(command, HostFacts::of_this(), stamp("/proc/self/exe")));
        let path = folder.join(format!("{name}.jsonl"));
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

    /// A failure is not kept: its cause may be gone by the next run.
    pub(crate) fn remember<T: Serialize + DeserializeOwned>(
        &mut self,
        key: &impl Serialize,
        measure: impl FnOnce() -> Turn<T>,
    ) -> Result<Turn<T>, BenchError> {
        let key = crate::digest(key);
        if let Some(known) = self.known.remove(&key).and_then(|known| serde_json::from_value(known).ok()) {
            return Ok(known);
        }
        let measured = measure();
        if measured.result.is_ok() {
            let written = self.file.write_all(format!("\n{}", json!([key, measured])).as_bytes());
            written.map_err(|error| BenchError::File("write", self.path.clone(), error))?;
        }
        Ok(measured)
    }

    /// Deletes the journal, so that the same command measures again.
    pub fn finish(self) {
        drop(std::fs::remove_file(self.path));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_run_finds_what_was_measured_but_not_what_failed() {
        let folder = tempfile::tempdir().unwrap();
        let run = |results: [Result<u8, String>; 2], is_fresh| {
            let mut journal = Journal::open(folder.path(), &"command", is_fresh).unwrap();
            let turn = |(key, result)| {
                journal
                    .remember(&key, || Turn { seconds: 0.0, runtime: String::new(), result })
                    .unwrap()
                    .result
            };
            Vec::from_iter(results.into_iter().enumerate().map(turn))
        };
        run([Ok(1), Err("no memory".into())], false);
        assert_eq!(run([Ok(2), Ok(2)], false), [Ok(1), Ok(2)]);
        assert_eq!(run([Ok(3), Ok(3)], true), [Ok(3), Ok(3)]);
    }
}
