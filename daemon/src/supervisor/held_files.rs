//! A model's files, held open, so that a worker that starts later loads what its siblings have.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use numaserve_models::Use;
use numaserve_protocol::{EngineSpec, WorkerSpec};

pub struct HeldFiles(Vec<HeldFile>);

struct HeldFile {
    path: PathBuf,
    file: File,
    /// As it was opened.
    stamp: Stamp,
}

type Stamp = ([u64; 3], [i64; 2]);

fn stamp(about: Metadata) -> Stamp {
    ([about.dev(), about.ino(), about.len()], [about.mtime(), about.mtime_nsec()])
}

fn descriptor_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

impl HeldFiles {
    pub fn open<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> io::Result<Self> {
        let hold = |path: &PathBuf| {
            let file = File::open(path)?;
            // A file system without locks still serves.
            drop(Use::Served.mark(&file));
            Ok(HeldFile { path: path.clone(), stamp: stamp(file.metadata()?), file })
        };
        // A projector that cannot be opened is the worker's to explain.
        paths.filter(|path| path.is_file()).map(hold).collect::<io::Result<_>>().map(Self)
    }

    /// Whether their paths still lead to them, unchanged.
    pub fn are_current(&self) -> bool {
        self.0.iter().all(|held| held.path.metadata().is_ok_and(|about| stamp(about) == held.stamp))
    }

    /// Whether none has been written to. Deleting or replacing one does no harm.
    pub fn are_intact(&self) -> bool {
        self.0.iter().all(|held| held.file.metadata().is_ok_and(|about| stamp(about) == held.stamp))
    }

    /// Whether `path` leads to one of them.
    pub fn has(&self, path: &Path) -> bool {
        path.metadata().map(stamp).is_ok_and(|found| self.0.iter().any(|held| held.stamp == found))
    }

    /// Other processes see them as loaded until the result is dropped.
    pub(super) fn mark_loaded(&self) -> Vec<File> {
        let again = |held: &HeldFile| File::open(descriptor_path(&held.file)).ok();
        self.0.iter().filter_map(again).filter(|file| Use::Loaded.mark(file).is_ok()).collect()
    }

    pub(super) fn links_folder(spec: &WorkerSpec) -> PathBuf {
        spec.socket.with_extension("files")
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.iter().map(|held| held.file.as_fd())
    }

    /// For a worker that inherits the [descriptors](Self::descriptors). Its paths are links to those, under the
    /// files' own names, by which llama.cpp finds a model's parts.
    pub(super) fn in_place_of_paths(&self, spec: &WorkerSpec) -> io::Result<WorkerSpec> {
        let (mut spec, links) = (spec.clone(), Self::links_folder(spec));
        drop(fs::remove_dir_all(&links));
        let EngineSpec { draft_model, projector, adapter, .. } = &mut spec.engine;
        let others =
            [draft_model.as_mut(), projector.as_mut(), adapter.as_mut().map(|adapter| &mut adapter.file)]
                .into_iter()
                .flatten();
        let mut paths = Vec::from_iter(spec.model_files.iter_mut().chain([&mut spec.header]).chain(others));
        for HeldFile { path, file, .. } in &self.0 {
            let link = self.link_in(&links, path);
            if !link.is_symlink() {
                fs::create_dir_all(link.parent().expect("it is in a folder"))?;
                std::os::unix::fs::symlink(descriptor_path(file), &link)?;
            }
            paths.iter_mut().filter(|given| ***given == *path).for_each(|given| given.clone_from(&link));
        }
        Ok(spec)
    }

    /// Files of one folder stay together.
    fn link_in(&self, links: &Path, path: &Path) -> PathBuf {
        let folder = self.0.iter().position(|held| held.path.parent() == path.parent()).unwrap_or_default();
        links.join(folder.to_string()).join(path.file_name().unwrap_or_default())
    }
}
