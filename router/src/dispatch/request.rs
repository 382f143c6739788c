//! How far one request has come, for operators to see.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::time::Instant;

pub(crate) struct Activity {
    pub key_name: Option<String>,
    pub arrived: Instant,
    progress: Mutex<Progress>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Progress {
    /// Zero until it has been checked.
    pub prompt_tokens: usize,
    /// `None` while it waits.
    pub run: Option<RunProgress>,
}

#[derive(Clone, Copy)]
pub(crate) struct RunProgress {
    /// The replica's id.
    pub replica: usize,
    pub started: Instant,
    /// Of the prompt, whether computed or found in the cache.
    pub prefilled_tokens: usize,
    pub generated_tokens: usize,
}

impl Activity {
    pub(crate) fn new(key_name: Option<String>) -> Self {
        Self { key_name, arrived: Instant::now(), progress: Mutex::default() }
    }

    pub(crate) fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn advance(&self, change: impl FnOnce(&mut RunProgress)) {
        self.progress().run.as_mut().map(change);
    }
}
