//! Where the threads meet after each step. Unlike ggml's barrier, it does not spin without end.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A longer wait means that a neighbour has some thread's core. Spinning on would spend our own turns on the
/// other cores, and a thread that sleeps is the first to run when it is woken.
const LONGEST_SPIN: Duration = Duration::from_micros(300);
const SPINS_BETWEEN_CLOCKS: usize = 64;

#[derive(Default)]
#[repr(align(128))]
struct OwnLine<T>(T);

#[derive(Default)]
pub(super) struct Barrier {
    arrived: OwnLine<AtomicUsize>,
    /// Twice the meetings so far, plus one if the last found the work cancelled.
    state: OwnLine<AtomicU32>,
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    wake: Condvar,
}

impl Barrier {
    /// Waits for all `threads`, and gives each the same reading of `cancel`, taken after the last has come.
    pub(super) fn wait(&self, threads: usize, cancel: &AtomicBool) -> bool {
        if threads == 1 {
            return cancel.load(Ordering::Relaxed);
        }
        let before = self.state.0.load(Ordering::Relaxed);
        if self.arrived.0.fetch_add(1, Ordering::AcqRel) + 1 == threads {
            self.arrived.0.store(0, Ordering::Relaxed);
            let after = (before | 1).wrapping_add(1) | u32::from(cancel.load(Ordering::Relaxed));
            self.state.0.store(after, Ordering::SeqCst);
            if self.sleepers.load(Ordering::SeqCst) > 0 {
                drop(self.lock.lock());
                self.wake.notify_all();
            }
        } else {
            self.wait_while(|| self.state.0.load(Ordering::SeqCst) == before);
        }
        self.state.0.load(Ordering::Relaxed) & 1 == 1
    }

    fn wait_while(&self, is_closed: impl Fn() -> bool) {
        let mut started = None;
        loop {
            for _ in 0..SPINS_BETWEEN_CLOCKS {
                if !is_closed() {
                    return;
                }
                std::hint::spin_loop();
            }
            if started.get_or_insert_with(Instant::now).elapsed() > LONGEST_SPIN {
                break;
            }
        }
        self.sleepers.fetch_add(1, Ordering::SeqCst);
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        drop(self.wake.wait_while(guard, |()| is_closed()));
        self.sleepers.fetch_sub(1, Ordering::Relaxed);
    }

    /// It wraps around.
    pub(super) fn meetings(&self) -> u32 {
        self.state.0.load(Ordering::Relaxed) / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_thread_passes_early_and_all_see_a_cancel_together() {
        let (barrier, cancel, done) = (Barrier::default(), AtomicBool::new(false), AtomicUsize::new(0));
        let run = |index: usize| {
            (1..).find(|&round| {
                done.fetch_add(1, Ordering::Relaxed);
                cancel.fetch_or((index, round) == (3, 200), Ordering::Relaxed);
                let is_cancelled = barrier.wait(5, &cancel);
                assert!(done.load(Ordering::Relaxed) >= 5 * round);
                is_cancelled
            })
        };
        let last_rounds = std::thread::scope(|scope| {
            [0, 1, 2, 3, 4].map(|index| scope.spawn(move || run(index))).map(|thread| thread.join().unwrap())
        });
        assert_eq!((last_rounds, barrier.meetings()), ([Some(200); 5], 200));
    }

    #[test]
    fn a_thread_that_waits_long_goes_to_sleep_and_is_woken() {
        let (barrier, cancel) = (Barrier::default(), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| barrier.wait(2, &cancel));
            let deadline = Instant::now() + Duration::from_secs(30);
            while barrier.sleepers.load(Ordering::SeqCst) == 0 && Instant::now() < deadline {
                std::thread::yield_now();
            }
            let sleepers = barrier.sleepers.load(Ordering::SeqCst);
            barrier.wait(2, &cancel);
            assert_eq!(sleepers, 1);
        });
    }
}
