//! A count of computed steps, by which a slow worker is told from a stuck one.

use std::sync::atomic::{AtomicU64, Ordering};

static STEPS: AtomicU64 = AtomicU64::new(0);

/// Rises for as long as this process's computing advances.
pub fn steps_computed() -> u64 {
    STEPS.load(Ordering::Relaxed)
}

pub(crate) fn count_step() {
    STEPS.fetch_add(1, Ordering::Relaxed);
}
