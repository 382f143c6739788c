//! One repository's place in the standard cache, and our saved listings of it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use hf_hub::{Cache, CacheRepo, Repo};

use super::listing::{Listing, RemoteFile, is_hash};
use crate::environment::Environment;
use crate::error::{FileContext, Result};
use crate::json;

const LISTINGS: &str = "listings/v1";

pub struct RepositoryCache {
    layout: CacheRepo,
    root: PathBuf,
    locks: PathBuf,
    /// The standard cache does not record which files a repository has, and without that
    /// a part of it cannot be told from the whole.
    listings: PathBuf,
    /// Nor does it record who downloaded a blob, so this has an empty file for each of ours.
    receipts: PathBuf,
}

impl RepositoryCache {
    pub fn new(repository: &str, environment: &Environment) -> Result<Self> {
        let (hub, repository) = (environment.hub_cache()?, Repo::model(repository.to_owned()));
        let folder = repository.folder_name();
        Ok(Self {
            root: hub.join(&folder),
            locks: hub.join(".locks").join(&folder),
            listings: environment.own_cache()?.join(LISTINGS).join(&folder),
            receipts: environment.own_cache()?.join("downloads/v1").join(&folder),
            layout: Cache::new(hub).repo(repository),
        })
    }

    /// Those that we have pulled from.
    pub fn repositories(environment: &Environment) -> Result<Vec<String>> {
        let folders = environment.own_cache()?.join(LISTINGS).read_dir().into_iter().flatten().flatten();
        let name = |folder: fs::DirEntry| {
            Some(folder.file_name().to_str()?.strip_prefix("models--")?.replacen("--", "/", 1))
        };
        Ok(folders.filter_map(name).collect())
    }

    pub fn note_download(&self, file: &RemoteFile) -> Result<()> {
        fs::create_dir_all(&self.receipts)
            .and_then(|()| fs::write(self.receipt(file), ""))
            .writing(&self.receipts)
    }

    /// Whether we downloaded it, and no revision that another client fetched has it too.
    pub fn owns(&self, file: &RemoteFile, name: &str, own_commits: &[&str]) -> bool {
        let written = |path: PathBuf| path.metadata().and_then(|about| about.modified()).ok();
        let snapshots = self.root.join("snapshots").read_dir().into_iter().flatten().flatten();
        let mut others =
            snapshots.filter(|snapshot| !own_commits.iter().any(|&commit| snapshot.file_name() == commit));
        is_hash(&file.blob)
            // A blob that is newer than its receipt was downloaded again, by another.
            && written(self.receipt(file)) >= written(self.blob(file)).max(Some(UNIX_EPOCH))
            && !others.any(|snapshot| {
                snapshot.path().join(name).read_link().is_ok_and(|blob| blob.ends_with(&file.blob))
            })
    }

    pub fn blob(&self, file: &RemoteFile) -> PathBuf {
        self.root.join("blobs").join(&file.blob)
    }

    pub fn receipt(&self, file: &RemoteFile) -> PathBuf {
        self.receipts.join(&file.blob)
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.layout.pointer_path(commit)
    }

    pub fn holds(&self, listing: &Listing, name: &str) -> bool {
        listing
            .files
            .get(name)
            .is_some_and(|file| has_size(&self.snapshot(&listing.commit).join(name), file.size))
    }

    /// Where a file's bytes go, and the lock that all clients take to write them.
    pub fn blob_and_lock(&self, file: &RemoteFile) -> Result<(PathBuf, PathBuf)> {
        let blobs = self.root.join("blobs");
        fs::create_dir_all(&blobs).writing(&blobs)?;
        fs::create_dir_all(&self.locks).writing(&self.locks)?;
        Ok((self.blob(file), self.locks.join(format!("{}.lock", file.blob))))
    }

    /// Puts a finished blob into a snapshot, by a relative link so that the cache can be moved.
    pub fn link(&self, commit: &str, name: &str, file: &RemoteFile) -> Result<()> {
        let link = self.snapshot(commit).join(name);
        let target = format!("{}blobs/{}", "../".repeat(name.split('/').count() + 1), file.blob);
        link.parent().map_or(Ok(()), fs::create_dir_all).writing(&link)?;
        if fs::read_link(&link).ok().as_deref() != Some(Path::new(&target)) {
            match fs::remove_file(&link) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error).writing(&link),
                _ => std::os::unix::fs::symlink(target, &link).writing(&link)?,
            }
        }
        self.layout.create_ref(commit).writing(&self.root.join("refs"))
    }

    pub fn save_listing(&self, listing: &Listing) -> Result<()> {
        let path = self.listings.join(format!("{}.json", listing.commit));
        let save = || -> io::Result<()> {
            fs::create_dir_all(&self.listings)?;
            // A torn listing does not parse, and is then fetched again.
            fs::write(&path, serde_json::to_vec(listing)?)?;
            fs::File::open(&path)?.sync_all()
        };
        save().writing(&path)
    }

    /// Newest first. An older commit may hold a quantization that the newest lacks.
    pub fn saved_listings(&self) -> Vec<Listing> {
        let mut entries: Vec<_> = self.listings.read_dir().into_iter().flatten().flatten().collect();
        entries
            .sort_by_cached_key(|entry| Reverse(entry.metadata().and_then(|status| status.modified()).ok()));
        entries.iter().filter_map(|entry| json::read(&entry.path()).ok()).collect()
    }

    /// The files that are on disk for the main branch, unless we know that commit's true listing.
    pub fn listing_of_snapshot(&self) -> Option<Listing> {
        let commit = fs::read_to_string(self.root.join("refs/main")).ok()?.trim().to_owned();
        if !is_hash(&commit) || self.saved_listings().iter().any(|listing| listing.commit == commit) {
            return None;
        }
        let mut files = BTreeMap::new();
        collect_files(&self.snapshot(&commit), "", &mut files);
        Some(Listing { commit, whole: false, files })
    }
}

pub fn has_size(path: &Path, size: u64) -> bool {
    path.metadata().is_ok_and(|status| status.len() == size)
}

fn collect_files(folder: &Path, prefix: &str, files: &mut BTreeMap<String, RemoteFile>) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            collect_files(&entry.path(), &format!("{name}/"), files);
        } else if let Ok(status) = entry.path().metadata() {
            files.insert(name, RemoteFile { size: status.len(), blob: String::new() });
        }
    }
}
