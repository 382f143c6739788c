//! The models that we have downloaded or imported: listing, removing and updating them.

#[cfg(test)]
mod tests;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::environment::Environment;
use crate::error::{FileContext, ModelError, Result};
use crate::hub::{self, Leftovers, Wanted};
use crate::{ModelSource, Use, import};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct StoredModel {
    pub name: String,
    pub quantization: String,
    /// The hub's commit. An import of a local checkpoint has none.
    pub revision: Option<String>,
    /// The file that it loads from.
    pub path: PathBuf,
    pub bytes: u64,
    /// Of the files that were downloaded with it, which its revision's quantizations share.
    pub other_bytes: u64,
    #[serde(rename = "use")]
    pub usage: Option<Use>,
}

#[derive(Debug, Default, Serialize)]
pub struct Removal {
    pub freed_bytes: u64,
    /// Files in the hub's cache that we did not download.
    pub kept: Vec<PathBuf>,
}

#[derive(Debug, Serialize)]
pub struct Update {
    pub model: String,
    pub revision: String,
    pub is_new: bool,
    pub freed_bytes: u64,
    /// A daemon still uses an older revision, which therefore stays.
    pub needs_reload: bool,
}

pub struct Store(pub(crate) Environment);

impl StoredModel {
    /// As a config names it.
    pub fn source(&self) -> String {
        format!("{}:{}", self.name, self.quantization)
    }

    fn is_called(&self, wanted: &str) -> bool {
        [&self.name, &self.source()].iter().any(|own| own.eq_ignore_ascii_case(wanted))
    }
}

impl Store {
    pub fn of_this_user() -> Self {
        Self(Environment::of_process())
    }

    /// By name and quantization, the newest revision first.
    pub fn list(&self) -> Result<Vec<StoredModel>, ModelError> {
        let describe = |name, quantization, revision, paths: &[PathBuf], other_bytes| StoredModel {
            name,
            quantization,
            revision,
            path: paths[0].clone(),
            bytes: paths.iter().map(|path| file_bytes(path)).sum(),
            other_bytes,
            usage: Use::of(&paths[0]).unwrap_or_default(),
        };
        let mut models = Vec::new();
        for repository in hub::repositories(&self.0)? {
            models.extend(repository.models.iter().map(|held| {
                let (revision, beside) =
                    (Some(held.revision.clone()), repository.bytes_beside(&held.revision));
                describe(repository.name.clone(), held.quantization.clone(), revision, &held.paths, beside)
            }));
        }
        for import in import::stored_imports(&self.0)? {
            if models.iter().all(|model| model.path != import.path) {
                models.push(describe(import.name, import.quantization, None, &[import.path], 0));
            }
        }
        models.sort_by_key(StoredModel::source);
        Ok(models)
    }

    /// Every revision of the model that `wanted` names, or nothing if a daemon uses one.
    pub fn remove(&self, wanted: &str) -> Result<Removal, ModelError> {
        let models = self.named(wanted)?;
        let mut sources = Vec::from_iter(models.iter().map(StoredModel::source));
        sources.dedup();
        if sources.len() > 1 {
            return Err(ModelError::permanent(format!(
                "`{wanted}` is stored in several quantizations; name one: {}",
                sources.join(", ")
            )));
        }
        let in_use = || {
            ModelError::permanent(format!(
                "a running daemon uses `{wanted}`; take it out of the config and reload first"
            ))
        };
        self.delete(&models)?.ok_or_else(in_use)
    }

    /// Fetches the hub's present revision of the models that `wanted` names, or of all, and removes the older ones.
    pub fn update(&self, wanted: Option<&str>) -> Result<Vec<Update>, ModelError> {
        let mut models = wanted.map_or_else(|| self.list(), |wanted| self.named(wanted))?;
        models.retain(|model| model.revision.is_some());
        if let (Some(wanted), []) = (wanted, &models[..]) {
            return Err(ModelError::permanent(format!(
                "`{wanted}` has no revision on the hub; it is imported anew when its checkpoint changes"
            )));
        }
        models.chunk_by(|a, b| a.source() == b.source()).map(|revisions| self.update_one(revisions)).collect()
    }

    fn update_one(&self, revisions: &[StoredModel]) -> Result<Update> {
        let newest = &revisions[0];
        let revision = hub::update(
            &newest.name,
            Wanted { quant: Some(&newest.quantization), is_draft: false },
            &self.0,
        )?;
        let older = Vec::from_iter(
            revisions.iter().filter(|model| model.revision.as_ref() != Some(&revision)).cloned(),
        );
        let is_new = older.len() == revisions.len();
        if is_new && newest.other_bytes > 0 {
            newest.source().parse::<ModelSource>()?.fetch_companions_in(&self.0)?;
        }
        let removal = self.delete(&older)?;
        let (needs_reload, freed_bytes) = (removal.is_none(), removal.unwrap_or_default().freed_bytes);
        Ok(Update { model: newest.source(), revision, is_new, freed_bytes, needs_reload })
    }

    fn named(&self, wanted: &str) -> Result<Vec<StoredModel>> {
        let mut models = self.list()?;
        models.retain(|model| model.is_called(wanted));
        if models.is_empty() {
            return Err(ModelError::permanent(format!(
                "numaserve has stored no model called `{wanted}`; `numaserve models list` shows those that it has"
            )));
        }
        Ok(models)
    }

    /// `None` if a daemon uses any of their files.
    fn delete(&self, models: &[StoredModel]) -> Result<Option<Removal>> {
        let local = models.iter().filter(|model| model.revision.is_none()).map(|model| model.path.clone());
        let mut all = Leftovers { data: local.collect(), ..Leftovers::default() };
        for repository in hub::repositories(&self.0)? {
            let Leftovers { data, traces, foreign } =
                repository.leftovers(|held| models.iter().any(|model| model.path == held.paths[0]));
            all.data.extend(data);
            all.traces.extend(traces);
            all.foreign.extend(foreign);
        }
        for path in &all.data {
            if Use::of(path).reading(path)?.is_some() {
                return Ok(None);
            }
        }
        let freed_bytes = all.data.iter().map(|path| file_bytes(path)).sum();
        for path in all.data.iter().chain(&all.traces) {
            match std::fs::remove_file(path) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error).writing(path),
                _ => {}
            }
        }
        Ok(Some(Removal { freed_bytes, kept: all.foreign }))
    }
}

fn file_bytes(path: &Path) -> u64 {
    path.metadata().map_or(0, |about| about.len())
}
