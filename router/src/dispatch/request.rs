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
    prefill: Option<Stretch>,
    decode: Option<Stretch>,
}

/// From the first report of a phase to its latest.
#[derive(Clone, Copy)]
struct Stretch {
    first: (Instant, usize),
    last: (Instant, usize),
}

impl Stretch {
    fn extend(stretch: &mut Option<Self>, tokens: usize) {
        let last = (Instant::now(), tokens);
        stretch.get_or_insert(Self { first: last, last }).last = last;
    }

    fn rate(self) -> Option<f64> {
        let (seconds, tokens) =
            ((self.last.0 - self.first.0).as_secs_f64(), self.last.1.saturating_sub(self.first.1));
        (tokens > 0 && seconds > 0.0).then(|| tokens as f64 / seconds)
    }
}

impl RunProgress {
    pub(crate) fn new(replica: usize) -> Self {
        Self { replica, started: Instant::now(), prefill: None, decode: None }
    }

    /// Of the prompt, whether computed or found in the cache.
    pub(crate) fn prefilled_tokens(&self) -> usize {
        self.prefill.map_or(0, |stretch| stretch.last.1)
    }

    pub(crate) fn generated_tokens(&self) -> usize {
        self.decode.map_or(0, |stretch| stretch.last.1)
    }

    pub(crate) fn note_prefilled(&mut self, tokens: usize) {
        Stretch::extend(&mut self.prefill, tokens);
    }

    pub(crate) fn note_token(&mut self) {
        let tokens = self.generated_tokens() + 1;
        Stretch::extend(&mut self.decode, tokens);
    }

    /// Tokens a second in prefill and in decode, for the one that it is in.
    pub(crate) fn speeds(&self) -> [Option<f64>; 2] {
        [self.prefill.filter(|_| self.decode.is_none()), self.decode].map(|stretch| stretch?.rate())
    }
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
