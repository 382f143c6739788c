//! The entries on disk: a file for each, in a folder that all replicas share.
//!
//! A file is a header and then the entry. The header holds `numaspc1`, the key, the entry's length in 8 bytes
//! and its CRC-32, little-endian. Nothing is synced: what a crash leaves torn fails that check, and is a miss.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::SystemTime;

use memmap2::MmapMut;
use numaserve_protocol::DiskSpec;

use super::keys::Key;

const SUBFOLDER: &str = "prompts-v1";
const MAGIC: &[u8; 8] = b"numaspc1";
const HEADER_BYTES: usize = 36;
/// Locked by whoever writes. It holds the bytes in the folder, or more after a crash.
const LEDGER: &str = "ledger";
const INCOMING: &str = "incoming";
const FILE_BLOCK_BYTES: u64 = 4096;
/// Past this many, a disk that cannot keep up goes without.
const MOST_JOBS: usize = 1 << 14;

/// Makes the folder that the entries go in, for this user alone.
pub fn prepare_cache_folder(folder: &Path) -> io::Result<()> {
    prepare(&folder.join(SUBFOLDER)).map(drop)
}

/// Gives its ledger.
fn prepare(own: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(own)?;
    if belongs_to_another_user(own) {
        return Err(io::Error::other(format!("{} belongs to another user", own.display())));
    }
    fs::set_permissions(own, Permissions::from_mode(0o700))?;
    open_ledger(own)
}

fn belongs_to_another_user(folder: &Path) -> bool {
    fs::metadata(folder).is_ok_and(|about| about.uid() != nix::unistd::geteuid().as_raw())
}

fn open_ledger(folder: &Path) -> io::Result<File> {
    OpenOptions::new()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .open(folder.join(LEDGER))
}

fn header(key: Key, entry: &[u8]) -> Vec<u8> {
    [&MAGIC[..], &key.0, &(entry.len() as u64).to_le_bytes(), &crc32fast::hash(entry).to_le_bytes()].concat()
}

struct Job {
    key: Key,
    /// Weak, so that waiting here keeps nothing in memory past the budget.
    entry: Weak<MmapMut>,
    used: SystemTime,
}

pub(super) struct Disk {
    folder: Arc<Folder>,
    jobs: mpsc::SyncSender<Job>,
}

struct Folder {
    path: PathBuf,
    limit: u64,
    unfinished_jobs: AtomicUsize,
    unreported_error: Mutex<Option<String>>,
}

impl Disk {
    /// Starts the thread that writes. `None` for a folder in which another user could have put any state.
    pub(super) fn open(spec: &DiskSpec) -> io::Result<Option<Self>> {
        if belongs_to_another_user(&spec.folder.join(SUBFOLDER)) {
            return Ok(None);
        }
        let folder = Arc::new(Folder {
            path: spec.folder.join(SUBFOLDER),
            limit: spec.bytes,
            unfinished_jobs: 0.into(),
            unreported_error: Mutex::default(),
        });
        let ((jobs, next_job), for_writer) = (mpsc::sync_channel(MOST_JOBS), Arc::clone(&folder));
        std::thread::Builder::new().name("cache-writer".into()).spawn(move || for_writer.work(next_job))?;
        Ok(Some(Self { folder, jobs }))
    }

    /// The length that the entry claims to have.
    pub(super) fn length(&self, key: Key) -> Option<usize> {
        self.folder.entry_length(key)
    }

    #[must_use]
    pub(super) fn read(&self, key: Key, entry: &mut [u8]) -> bool {
        let mut stored = [0; HEADER_BYTES];
        let read = File::open(self.folder.file(key))
            .and_then(|mut file| file.read_exact(&mut stored).and_then(|()| file.read_exact(entry)));
        read.is_ok() && stored[..] == header(key, entry)
    }

    pub(super) fn remove(&self, key: Key) {
        let _perhaps_gone = fs::remove_file(self.folder.file(key));
    }

    /// Later, notes that it was used, and writes it if it is missing.
    pub(super) fn keep(&self, key: Key, entry: Weak<MmapMut>, used: SystemTime) {
        self.folder.unfinished_jobs.fetch_add(1, Ordering::SeqCst);
        if self.jobs.try_send(Job { key, entry, used }).is_err() {
            self.folder.unfinished_jobs.fetch_sub(1, Ordering::SeqCst);
        }
    }

    pub(super) fn is_writing(&self) -> bool {
        self.folder.unfinished_jobs.load(Ordering::SeqCst) > 0
    }

    pub(super) fn take_error(&self) -> Option<String> {
        self.folder.unreported_error.lock().ok()?.take()
    }
}

impl Folder {
    fn file(&self, key: Key) -> PathBuf {
        self.path.join(format!("{:032x}", u128::from_be_bytes(key.0)))
    }

    fn entry_length(&self, key: Key) -> Option<usize> {
        usize::try_from(fs::metadata(self.file(key)).ok()?.len()).ok()?.checked_sub(HEADER_BYTES)
    }

    fn work(&self, jobs: mpsc::Receiver<Job>) {
        let (mut has_counted, mut is_failing) = (false, false);
        for job in jobs {
            // A crash can leave a file empty, and no reader gets as far as removing such a one.
            let is_there = self.entry_length(job.key).is_some()
                && File::open(self.file(job.key)).and_then(|file| file.set_modified(job.used)).is_ok();
            if !is_there && job.entry.strong_count() > 0 {
                let error = self.write(&job, has_counted).err();
                has_counted = error.is_none();
                if !std::mem::replace(&mut is_failing, error.is_some())
                    && let (Some(error), Ok(mut unreported)) = (error, self.unreported_error.lock())
                {
                    *unreported = Some(format!("cannot write in {}: {error}", self.path.display()));
                }
            }
            self.unfinished_jobs.fetch_sub(1, Ordering::SeqCst);
        }
    }

    fn write(&self, Job { key, entry, used }: &Job, trusts_ledger: bool) -> io::Result<()> {
        // Someone may have emptied the cache by deleting it.
        let ledger = prepare(&self.path)?;
        ledger.lock()?;
        let Some(entry) = entry.upgrade() else { return Ok(()) };
        let size = ((HEADER_BYTES + entry.len()) as u64).next_multiple_of(FILE_BLOCK_BYTES);
        let Some(room) = self.limit.checked_sub(size) else { return Ok(()) };
        let mut total = [0; 8];
        let known = ledger.read_exact_at(&mut total, 0).is_ok() && trusts_ledger;
        let total = match u64::from_le_bytes(total) {
            total if known && total <= room => total,
            _ => self.trim(room)?,
        };
        let add = |total: u64| {
            ledger.write_all_at(&(total + size).to_le_bytes(), 0).and_then(|()| self.add(*key, &entry, *used))
        };
        match add(total) {
            // The disk has filled before the budget, so what the folder holds now is all that it can.
            Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                add(self.trim(self.trim(room)?.checked_sub(size).ok_or(error)?)?)
            }
            added => added,
        }
    }

    fn add(&self, key: Key, entry: &[u8], used: SystemTime) -> io::Result<()> {
        let incoming = self.path.join(INCOMING);
        let mut file =
            OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&incoming)?;
        let written = file.write_all(&header(key, entry)).and_then(|()| file.write_all(entry));
        written
            .and_then(|()| file.set_modified(used))
            .and_then(|()| fs::rename(&incoming, self.file(key)))
            .inspect_err(|_| drop(fs::remove_file(&incoming)))
    }

    /// If the folder holds more than `room`, deletes the longest unused, and enough that the next time is far off.
    fn trim(&self, room: u64) -> io::Result<u64> {
        let mut files = Vec::new();
        for file in fs::read_dir(&self.path)?.flatten().filter(|file| file.file_name() != LEDGER) {
            if let Ok(about) = file.metadata() {
                files.push((about.modified()?, about.len().next_multiple_of(FILE_BLOCK_BYTES), file.path()));
            }
        }
        files.sort_unstable_by(|a, b| b.cmp(a));
        let mut total: u64 = files.iter().map(|(_, size, _)| size).sum();
        let target = if total > room { room - room / 16 } else { room };
        while total > target
            && let Some((_, size, path)) = files.pop()
        {
            if fs::remove_file(&path).is_ok() || !path.exists() {
                total -= size;
            }
        }
        if total <= room { Ok(total) } else { Err(io::Error::other("it is full of what cannot be deleted")) }
    }
}
