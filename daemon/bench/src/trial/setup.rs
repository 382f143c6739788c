//! A config with some of its first model's settings changed.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::str::FromStr;

use toml_edit::{ArrayOfTables, DocumentMut, Item, Table, Value};

use crate::BenchError;

/// A trial is reached over plain loopback, with no key, and must leave no prompt for the next.
const NOT_IN_TRIALS: [&str; 9] = [
    "listen",
    "agent_listen",
    "tls_certificate_file",
    "tls_key_file",
    "key",
    "cors_origins",
    "log_format",
    "prompt_cache_folder",
    "prompt_cache_disk_mib",
];

/// A file's size, and when it was last changed.
pub(crate) type Stamp = (u64, i64, i64);

pub(crate) fn stamp(path: &str) -> Option<Stamp> {
    let file = std::fs::metadata(path).ok().filter(|file| file.is_file())?;
    Some((file.len(), file.mtime(), file.mtime_nsec()))
}

/// `KEY=VALUE`, for a `[[model]]` table. With no value, the key is taken out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    pub(crate) key: String,
    pub(crate) value: String,
}

impl Setting {
    pub fn new(key: &str, value: impl ToString) -> Self {
        Self { key: key.into(), value: value.to_string() }
    }

    /// Several, as a shell would part them.
    pub fn list(text: &str) -> Result<Vec<Self>, String> {
        shlex::split(text).ok_or("a quote is not closed")?.iter().map(|word| word.parse()).collect()
    }
}

impl FromStr for Setting {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE, such as kv_cache=q8_0")?;
        Ok(Self::new(key.trim(), value.trim()))
    }
}

impl std::fmt::Display for Setting {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}={}", self.key, self.value)
    }
}

#[derive(Clone, Default)]
pub struct Setup {
    document: DocumentMut,
    /// What `numaserve bench serving` needs to arrive at it, but for the changes.
    arguments: Vec<String>,
    pub(crate) changes: Vec<Setting>,
}

impl Setup {
    pub fn read(config: Option<&Path>, model: Option<&str>) -> Result<Self, BenchError> {
        let mut setup = Self::default();
        setup.document["version"] = toml_edit::value(1);
        if let Some(path) = config {
            let parse = |text: String| text.parse().map_err(std::io::Error::other);
            let document = std::fs::read_to_string(path).and_then(parse);
            setup.document = document.map_err(|error| BenchError::File("read", path.into(), error))?;
            setup.arguments.extend(["--config".into(), path.display().to_string()]);
        }
        let tables = setup.document.remove("model").and_then(|tables| tables.into_array_of_tables().ok());
        let tables = tables.filter(|tables| !tables.is_empty());
        setup.document["model"] = tables.unwrap_or_else(|| ArrayOfTables::from_iter([Table::new()])).into();
        if let Some(model) = model {
            setup.document["model"][0]["source"] = toml_edit::value(model);
            setup.arguments.insert(0, model.into());
        }
        Ok(setup)
    }

    #[must_use]
    pub fn with(&self, settings: impl IntoIterator<Item = Setting>) -> Self {
        let mut setup = self.clone();
        for setting in settings {
            let table = setup.document["model"][0].as_table_mut().expect("`read` made it one");
            if !setting.value.is_empty() {
                table[&setting.key] =
                    Item::Value(setting.value.parse().unwrap_or_else(|_| Value::from(&setting.value)));
            } else if table.remove(&setting.key).is_none() {
                continue;
            }
            setup.changes.retain(|change| change.key != setting.key);
            setup.changes.push(setting);
        }
        setup
    }

    pub(crate) fn text_of(&self, key: &str) -> Option<&str> {
        self.document["model"][0].get(key)?.as_str()
    }

    pub(crate) fn label(&self) -> String {
        let changes = Vec::from_iter(self.changes.iter().map(Setting::to_string));
        if changes.is_empty() { "as configured".into() } else { changes.join(" ") }
    }

    pub(crate) fn arguments(&self) -> Vec<String> {
        let changes = self.changes.iter().flat_map(|change| ["--set".into(), change.to_string()]);
        self.arguments.iter().cloned().chain(changes).collect()
    }

    /// The user's whole file, comments and all.
    pub fn text(&self) -> String {
        self.document.to_string()
    }

    /// The same for any two files that mean the same.
    pub fn for_trial(&self) -> String {
        let mut table: toml::Table = self.text().parse().expect("it was parsed before");
        table.retain(|key, _| !NOT_IN_TRIALS.contains(&key));
        table.entry("version").or_insert(1.into());
        table.to_string()
    }

    /// Changes when a file that it names does: the model, a runtime, a template.
    pub(crate) fn stamps(&self) -> Vec<Option<Stamp>> {
        let values = self.document["model"][0].as_table().into_iter().flatten();
        values.filter_map(|(_, value)| value.as_str()).map(stamp).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn setup(text: &str) -> Setup {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Setup::read(Some(file.path()), None).unwrap()
    }

    #[test]
    fn changes_keep_the_users_file_and_trials_lose_its_secrets() {
        let text =
            "version = 1\n\n[[model]] # ours\nsource = \"m\"\nthreads = 4\n\n[[key]]\nsecret = \"s\"\n";
        let changed =
            setup(text).with(Setting::list("threads= kv_cache=q8_0 batch_tokens=128 cpus=").unwrap());
        assert_eq!(changed.text(), text.replace("threads = 4", "kv_cache = \"q8_0\"\nbatch_tokens = 128"));
        assert_eq!(changed.label(), "threads= kv_cache=q8_0 batch_tokens=128");
        let same = setup("\u{feff}model = [{batch_tokens=128, source='m', kv_cache='q8_0'}]\r\n");
        assert_eq!(changed.for_trial(), same.for_trial());
        assert_eq!(setup("# Mine\n[[model]]\n").text(), "# Mine\n[[model]]\n");
    }
}
