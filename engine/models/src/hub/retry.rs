//! How long to wait before the hub is asked again.

use std::time::{Duration, Instant};

use ureq::http::HeaderMap;

use crate::error::Result;
use crate::progress;

const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(30);

/// One run of failures.
pub struct Retries {
    deadline: Instant,
    delay: Duration,
}

impl Retries {
    pub fn within(patience: Duration) -> Self {
        Self { deadline: Instant::now() + patience, delay: FIRST_DELAY }
    }

    /// Sleeps for as long as the hub has `asked`, and at least for a time that doubles. False, at once, if that
    /// would take too long.
    pub fn wait(&mut self, asked: Option<Duration>) -> bool {
        let delay = self.delay.max(asked.unwrap_or_default());
        let is_in_time = delay < self.deadline.saturating_duration_since(Instant::now());
        if is_in_time {
            let is_noticeable = delay >= Duration::from_secs(1);
            let _spinner =
                is_noticeable.then(|| progress::spinner(&format!("Asking the hub again in {delay:.0?}")));
            std::thread::sleep(delay);
            self.delay = (2 * self.delay).min(LONGEST_DELAY);
        }
        is_in_time
    }
}

/// Starts `work` again when its connection fails.
pub fn reconnecting<T>(patience: Duration, mut work: impl FnMut() -> Result<T>) -> Result<T> {
    let mut retries = Retries::within(patience);
    loop {
        match work() {
            Err(error) if error.is_of_connection && retries.wait(None) => {}
            outcome => return outcome,
        }
    }
}

/// From `Retry-After: 55`, or from `RateLimit: "api";r=0;t=55`, whose `r` is the requests that are left.
pub fn asked_wait(headers: &HeaderMap) -> Option<Duration> {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let spent = header("ratelimit").into_iter().flat_map(|limits| limits.split(',')).filter_map(|limit| {
        let parameter = |name| limit.split(';').find_map(|part| part.trim().strip_prefix(name));
        parameter("t=").filter(|_| parameter("r=").is_none_or(|left| left == "0"))
    });
    spent
        .chain(header("retry-after"))
        .filter_map(|seconds| seconds.trim().parse().ok())
        .max()
        .map(Duration::from_secs)
}
