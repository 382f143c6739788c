//! What the supervisors of one model's replicas share: whether the model has ever loaded.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use tokio::sync::watch;

use super::failure::Failure;

pub struct Siblings {
    one_has_loaded: AtomicBool,
    one_is_ready: watch::Sender<bool>,
    yet_to_fail: AtomicUsize,
    is_on_trial: bool,
}

impl Siblings {
    /// They give up when the model is plainly bad, or has failed on all of them.
    pub fn starting(count: usize) -> Self {
        let one_is_ready = watch::Sender::new(false);
        Self { one_has_loaded: false.into(), one_is_ready, yet_to_fail: count.into(), is_on_trial: false }
    }

    /// One that gives up if its first worker fails, however it does.
    pub fn on_trial() -> Self {
        Self { is_on_trial: true, ..Self::starting(1) }
    }

    /// One that never gives up.
    pub fn proven() -> Self {
        Self { one_has_loaded: true.into(), ..Self::starting(1) }
    }

    pub async fn until_one_is_ready(&self) {
        drop(self.one_is_ready.subscribe().wait_for(|&is_ready| is_ready).await);
    }

    pub(super) fn loaded(&self) {
        self.one_has_loaded.store(true, Ordering::Relaxed);
    }

    pub(super) fn ready(&self) {
        self.one_is_ready.send_replace(true);
    }

    /// `has_failed` is the calling replica's own, so that it counts once.
    pub(super) fn give_up_after(&self, failure: &Failure, has_failed: &mut bool) -> bool {
        if self.is_on_trial {
            return !*self.one_is_ready.borrow();
        }
        let is_last_to_fail = failure.may_be_the_models_fault()
            && !std::mem::replace(has_failed, true)
            && self.yet_to_fail.fetch_sub(1, Ordering::Relaxed) == 1;
        (is_last_to_fail || failure.is_permanent()) && !self.one_has_loaded.load(Ordering::Relaxed)
    }
}
