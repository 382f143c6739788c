//! Tells a slow worker from a dead one, by its progress.

use std::time::Duration;

use procfs::process::Process;
use tokio::time::{Instant, sleep_until, timeout_at};

/// A stall is this many checks without progress. Counting time would kill workers after a suspend.
const CHECKS: u32 = 4;

pub enum Sign<T> {
    /// It has nothing to do, or cannot be blamed.
    Resting,
    /// It has progressed if this differs from the last one.
    Mark(T),
    Silence,
}

/// Completes once `check` has seen no progress for `limit`.
pub async fn stalled<T: PartialEq, F: Future<Output = Sign<T>>>(
    limit: Duration,
    mut check: impl FnMut() -> F,
) {
    let (mut last, mut failed_checks) = (None, 0);
    while failed_checks < CHECKS {
        let next_check = Instant::now() + limit / CHECKS;
        match timeout_at(next_check, check()).await {
            Ok(Sign::Resting) => (last, failed_checks) = (None, 0),
            Ok(Sign::Mark(mark)) if last.as_ref() != Some(&mark) => (last, failed_checks) = (Some(mark), 0),
            Ok(Sign::Mark(_) | Sign::Silence) | Err(_) => failed_checks += 1,
        }
        sleep_until(next_check).await;
    }
}

/// Loading reads and touches new pages. Time in user code does not count: a spinning thread has plenty.
pub fn sign_of_loading(pid: u32) -> Sign<[u64; 5]> {
    let mark = || {
        let process = Process::new(pid.try_into().ok()?).ok()?;
        let (stat, [asked, from_disk]) =
            (process.stat().ok()?, process.io().map_or([0; 2], |io| [io.rchar, io.read_bytes]));
        Some([stat.minflt, stat.majflt, stat.stime, asked, from_disk])
    };
    mark().map_or(Sign::Silence, Sign::Mark)
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn seconds_until_stalled(mut sign: impl FnMut(u64) -> Sign<u64>) -> Option<u64> {
        let start = Instant::now();
        let watch = stalled(Duration::from_secs(40), || std::future::ready(sign(start.elapsed().as_secs())));
        tokio::time::timeout(Duration::from_secs(3600), watch).await.ok().map(|()| start.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_whole_limit_without_progress_is_a_stall() {
        assert_eq!(seconds_until_stalled(|_| Sign::Resting).await, None);
        assert_eq!(seconds_until_stalled(|second| Sign::Mark(second / 40)).await, None);
        assert_eq!(seconds_until_stalled(|second| Sign::Mark(second.min(600))).await, Some(650));
        assert_eq!(seconds_until_stalled(|_| Sign::Silence).await, Some(40));
    }
}
