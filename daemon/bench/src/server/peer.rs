//! Another project's `llama-server`.

use std::path::PathBuf;

use numaserve_protocol::runtime::Help;

use crate::server::process::printed_for;
use crate::{BenchError, Host};

/// ik_llama.cpp's repacking, which helps some models and hurts others.
pub(crate) const REPACK: &str = "-rtr";

pub struct Peer {
    pub(crate) path: PathBuf,
    pub(crate) help: Help,
}

impl Peer {
    pub fn ask_all(host: &dyn Host, paths: &[PathBuf]) -> Result<Vec<Self>, BenchError> {
        paths.iter().map(|path| Self::ask(host, path.clone())).collect()
    }

    fn ask(host: &dyn Host, path: PathBuf) -> Result<Self, BenchError> {
        // A bare name is looked up in PATH.
        let path =
            if path.components().count() > 1 { std::path::absolute(&path).unwrap_or(path) } else { path };
        match printed_for(host, &path, "--help").map_err(|error| error.to_string()).and_then(Help::new) {
            Ok(help) => Ok(Self { path, help }),
            Err(problem) => Err(BenchError::NotAPeer { path, problem }),
        }
    }

    /// The extra flag of each setting that is worth a place in the race.
    pub(crate) fn variants(&self) -> impl Iterator<Item = Option<&'static str>> {
        std::iter::once(None).chain(self.help.lists(REPACK).then_some(Some(REPACK)))
    }
}
