//! The secrets that systemd copies for the service. It does so only at a start, so a reload brings newer ones.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The folder and the name prefix that the unit's `LoadCredential` uses.
pub const SECRETS_FOLDER: &str = "/etc/numaserve/secrets";
const PREFIX: &str = "secret_";
/// systemd's own limit.
const MOST_BYTES: u64 = 1 << 20;

/// Secrets that a reload sent, by the names of systemd's copies. With `None`, the copies are read.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Credentials(Option<BTreeMap<String, String>>);

impl Credentials {
    pub fn of_folder(folder: &Path) -> io::Result<Self> {
        let (mut secrets, mut folders) = (BTreeMap::new(), vec![(folder.to_owned(), PREFIX.to_owned())]);
        folders.retain(|(folder, _)| folder.exists());
        while let Some((folder, prefix)) = folders.pop() {
            for entry in folder.read_dir()? {
                let entry = entry?;
                let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
                if entry.file_type()?.is_dir() {
                    folders.push((entry.path(), format!("{name}_")));
                } else if entry.path().is_file() {
                    secrets.insert(name, read_text(&entry.path())?);
                }
            }
        }
        Ok(Self(Some(secrets)))
    }

    /// Takes `newer` if it has secrets. Returns false if systemd's copies are in use and `newer` has none.
    pub fn renew(&mut self, newer: Self) -> bool {
        let copies =
            copies_folder().and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
        let needs_renewal = self.0.is_some()
            || copies.map(|copy| copy.file_name()).any(|name| name.to_string_lossy().starts_with(PREFIX));
        let is_renewed = newer.0.is_some();
        self.0 = newer.0.or(self.0.take());
        is_renewed || !needs_renewal
    }

    /// Reads a secret's file, or the newer text if the file is one of systemd's copies.
    pub fn read(&self, path: &Path) -> io::Result<String> {
        self.read_in_place_of(copies_folder().as_deref(), &numaserve_models::with_home(path))
    }

    fn read_in_place_of(&self, copies: Option<&Path>, path: &Path) -> io::Result<String> {
        let name = copies.and_then(|folder| path.strip_prefix(folder).ok()?.to_str());
        match self.0.as_ref().zip(name.filter(|name| name.starts_with(PREFIX))) {
            Some((secrets, name)) => secrets.get(name).cloned().ok_or(ErrorKind::NotFound.into()),
            None => read_text(path),
        }
    }
}

fn copies_folder() -> Option<PathBuf> {
    std::env::var_os("CREDENTIALS_DIRECTORY").map(PathBuf::from)
}

fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MOST_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn newer_secrets_replace_systemds_copies_and_nothing_else() {
        let [copies, secrets] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        for name in ["secret_changed", "secret_deleted", "other"] {
            std::fs::write(copies.path().join(name), "old").unwrap();
        }
        std::fs::create_dir(secrets.path().join("team")).unwrap();
        for name in ["changed", "team/added"] {
            std::fs::write(secrets.path().join(name), "new").unwrap();
        }
        let read = |credentials: &Credentials| {
            ["secret_changed", "secret_deleted", "secret_team_added", "other"].map(|name| {
                credentials
                    .read_in_place_of(Some(copies.path()), &copies.path().join(name))
                    .unwrap_or_default()
            })
        };
        let mut credentials = Credentials::default();
        assert_eq!(read(&credentials), ["old", "old", "", "old"]);
        assert!(credentials.renew(Credentials::of_folder(secrets.path()).unwrap()));
        assert!(!credentials.renew(Credentials::default()));
        assert_eq!(read(&credentials), ["new", "", "new", "old"]);
    }
}
