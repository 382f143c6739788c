//! Brings one file into the cache. It gets its name only once it is whole.

use std::fs::{self, File};
use std::io::{BufReader, Read, Write};
use std::path::Path;

use indicatif::{HumanBytes, ProgressBar};
use ureq::http::StatusCode;

use super::cache::{RepositoryCache, has_size};
use super::client::Client;
use super::listing::RemoteFile;
use super::retry::Retries;
use crate::error::{FileContext, ModelError, Result};
use crate::gguf::Header;
use crate::{digest, progress};

const CHUNK_BYTES: usize = 1 << 20;

pub fn fetch(
    client: &Client,
    cache: &RepositoryCache,
    commit: &str,
    name: &str,
    file: &RemoteFile,
) -> Result<()> {
    let (blob, lock) = cache.blob_and_lock(file)?;
    let _lock = progress::wait_for_lock(&lock, &format!("another download of {name}"))?;
    if !has_size(&blob, file.size) {
        let path = &blob.with_extension("incomplete");
        let partial = File::options().create(true).append(true).open(path).writing(path)?;
        let bar = progress::bytes(&format!("Downloading {name} ({})", HumanBytes(file.size)), file.size);
        let transfer = Transfer { client, commit, name, file, path, partial, bar };
        transfer.complete()?;
        transfer.verify()?;
        transfer.partial.sync_all().writing(path)?;
        fs::rename(path, &blob).writing(&blob)?;
        cache.note_download(file)?;
    }
    cache.link(commit, name, file)
}

/// Writes a file of the GGUF's size that holds its header, and a hole for the rest.
pub fn fetch_header(client: &Client, commit: &str, name: &str, file: &RemoteFile, path: &Path) -> Result<()> {
    const LONGEST_HEADER: u64 = 256 << 20;
    let mut sparse = File::create(path).writing(path)?;
    sparse.set_len(file.size).writing(path)?;
    let mut body = client.open(commit, name, 0)?.into_body().into_reader();
    let (mut received, most) = (0, file.size.min(LONGEST_HEADER));
    while received < most {
        let mut piece = vec![0; CHUNK_BYTES.min((most - received).try_into().unwrap_or(CHUNK_BYTES))];
        body.read_exact(&mut piece).map_err(|error| client.unreachable(error))?;
        sparse.write_all(&piece).writing(path)?;
        received += piece.len() as u64;
        // The hole's zeros can pass for the end of a header.
        if Header::read(path).is_ok_and(|header| header.length <= received) {
            return Ok(());
        }
    }
    Err(ModelError::permanent(format!(
        "`{name}` on the hub has no readable GGUF header; choose another file"
    )))
}

struct Transfer<'a> {
    client: &'a Client,
    commit: &'a str,
    name: &'a str,
    file: &'a RemoteFile,
    path: &'a Path,
    partial: File,
    bar: ProgressBar,
}

impl Transfer<'_> {
    fn complete(&self) -> Result<()> {
        let mut retries = Retries::within(self.client.first_patience());
        let mut furthest = self.received()?;
        while furthest < self.file.size {
            let failure = match self.resume() {
                Err(error) if !error.is_of_connection => return Err(error),
                Err(error) => error,
                Ok(()) => self.client.unreachable(format!("{} ended early", self.name)),
            };
            let received = self.received()?;
            if received > furthest {
                (furthest, retries) = (received, Retries::within(self.client.patience));
            } else if !retries.wait(None) {
                return Err(failure);
            }
        }
        Ok(())
    }

    fn resume(&self) -> Result<()> {
        let response = self.client.open(self.commit, self.name, self.received()?)?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            self.partial.set_len(0).writing(self.path)?;
        }
        let received = self.received()?;
        self.bar.set_position(received);
        self.bar.reset_eta();
        let mut body = response.into_body().into_reader().take(self.file.size.saturating_sub(received));
        let mut chunk = vec![0; CHUNK_BYTES];
        loop {
            let length = body.read(&mut chunk).map_err(|error| self.client.unreachable(error))?;
            if length == 0 {
                return Ok(());
            }
            (&self.partial).write_all(&chunk[..length]).writing(self.path)?;
            self.bar.inc(length as u64);
        }
    }

    fn verify(&self) -> Result<()> {
        let mut sound = self.received()? == self.file.size;
        if let Some(expected) = self.file.sha256() {
            self.bar.reset();
            let bytes = BufReader::with_capacity(
                CHUNK_BYTES,
                self.bar.wrap_read(File::open(self.path).reading(self.path)?),
            );
            sound &= digest::of_stream(bytes).reading(self.path)?.eq_ignore_ascii_case(expected);
        }
        if sound {
            return Ok(());
        }
        fs::remove_file(self.path).writing(self.path)?;
        Err(ModelError::transient(format!("{} arrived damaged and was discarded; try again", self.name)))
    }

    fn received(&self) -> Result<u64> {
        Ok(self.partial.metadata().reading(self.path)?.len())
    }
}
