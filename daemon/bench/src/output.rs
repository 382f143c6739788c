//! Where a run's measurements, results and config go. A path that will not do is refused before the run.

use std::io::{self, Write};
use std::path::Path;

use tempfile::NamedTempFile;

use crate::arguments::{Formats, RunFlags};
use crate::results::journal::Journal;
use crate::{BenchError, Results};

pub(crate) fn check_config_path(path: &Path, may_replace: bool) -> Result<(), BenchError> {
    if path.symlink_metadata().is_ok() && !may_replace {
        return Err(BenchError::WouldReplace(path.into()));
    }
    check_folder_of(path)
}

/// Writes atomically, and only its owner can read the file: it may hold the user's keys.
pub(crate) fn write_config(path: &Path, may_replace: bool, text: &str) -> Result<(), BenchError> {
    let write = || -> io::Result<()> {
        let mut file = beside(path)?;
        file.write_all(text.as_bytes())?;
        if may_replace { file.persist(path) } else { file.persist_noclobber(path) }?;
        Ok(())
    };
    write().map_err(|error| BenchError::File("write", path.into(), error))?;
    eprintln!("wrote {}", path.display());
    Ok(())
}

fn beside(path: &Path) -> io::Result<NamedTempFile> {
    NamedTempFile::new_in(path.with_file_name("."))
}

fn check_folder_of(path: &Path) -> Result<(), BenchError> {
    beside(path).map(drop).map_err(|error| BenchError::File("write", path.into(), error.kind().into()))
}

/// Runs with a journal in the folder `cache`, and gives the text to print.
pub(crate) fn journaled(
    flags: &RunFlags,
    cache: &Path,
    run: impl FnOnce(&mut Journal) -> Result<Results, BenchError>,
) -> Result<String, BenchError> {
    flags.formats.html.as_deref().map_or(Ok(()), check_folder_of)?;
    let command =
        what_is_measured(std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()));
    let mut journal =
        Journal::open(&cache.join("journals"), &(command, std::env::current_dir().ok()), flags.fresh)?;
    let shown = present(&run(&mut journal)?, &flags.formats)?;
    journal.finish();
    Ok(shown)
}

/// The command without the flags that only say where its results go.
fn what_is_measured(mut words: impl Iterator<Item = String>) -> Vec<String> {
    let mut kept = Vec::new();
    while let Some(word) = words.next() {
        match word.split_once('=').map_or((&*word, false), |(flag, _)| (flag, true)) {
            ("--html" | "--output", false) => _ = words.next(),
            ("--html" | "--output" | "--json" | "--csv" | "--force" | "--fresh", _) => {}
            _ => kept.push(word),
        }
    }
    kept
}

pub fn present(results: &Results, formats: &Formats) -> Result<String, BenchError> {
    if let Some(path) = &formats.html {
        std::fs::write(path, results.to_html())
            .map_err(|error| BenchError::File("write", path.clone(), error))?;
    }
    Ok(match formats {
        Formats { json: true, .. } => results.to_json(),
        Formats { csv: true, .. } => results.to_csv(),
        _ => results.to_string(),
    })
}
