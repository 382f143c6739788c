//! What the daemon tells its service manager. Without one, it tells nothing.

use std::sync::Arc;
use std::time::Duration;

use libsystemd::daemon::{NotifyState, notify, watchdog_enabled};
use numaserve_router::App;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

const REPORT_EVERY: Duration = Duration::from_secs(2);
/// Loading and draining have limits of their own, so systemd's is kept this far ahead.
const EXTENSION: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Starting,
    Serving,
    Reloading,
    Stopping,
}

#[derive(Clone)]
pub struct ServiceManager(watch::Sender<Phase>);

impl ServiceManager {
    pub fn new() -> Self {
        Self(watch::Sender::new(Phase::Starting))
    }

    pub fn phase(&self) -> Phase {
        *self.0.borrow()
    }

    /// Nothing comes after [`Phase::Stopping`].
    pub fn enter(&self, phase: Phase) {
        if self.phase() != Phase::Stopping {
            self.0.send_replace(phase);
            match phase {
                Phase::Starting => {}
                Phase::Serving => tell(&[NotifyState::Ready]),
                Phase::Reloading => tell(&[NotifyState::Reloading]),
                Phase::Stopping => tell(&[NotifyState::Stopping]),
            }
        }
    }

    /// Gives false if the daemon is to stop first.
    pub async fn until_serving(&self) -> bool {
        self.0
            .subscribe()
            .wait_for(|&phase| phase != Phase::Starting)
            .await
            .is_ok_and(|phase| *phase != Phase::Stopping)
    }

    /// Keeps the status line fresh, for ever.
    pub async fn report(self, app: Arc<App>) {
        let mut changes = self.0.subscribe();
        loop {
            let (phase, (serving, all)) = (*changes.borrow_and_update(), app.fleet.strength());
            let replicas = format!("{serving} of {all} replicas ready");
            let status = NotifyState::Status(match phase {
                Phase::Starting if all == 0 => "Fetching and sizing the models".into(),
                Phase::Starting => format!("Loading: {replicas}"),
                Phase::Serving => format!("Serving: {replicas}"),
                Phase::Reloading => format!("Reloading: {replicas}"),
                Phase::Stopping => "Finishing open requests".into(),
            });
            let extension = NotifyState::Other(format!("EXTEND_TIMEOUT_USEC={}", EXTENSION.as_micros()));
            tell(&Vec::from_iter([status].into_iter().chain((phase != Phase::Serving).then_some(extension))));
            drop(timeout(REPORT_EVERY, changes.changed()).await);
        }
    }
}

/// Checks only the router. Supervisors replace a hung worker, and a busy one must not get the service killed.
pub async fn feed_watchdog(app: Arc<App>) {
    let Some(limit) = watchdog_enabled(false) else { return };
    loop {
        app.prove_alive().await;
        tell(&[NotifyState::Watchdog]);
        sleep(limit / 4).await;
    }
}

fn tell(states: &[NotifyState]) {
    if let Err(error) = notify(false, states) {
        tracing::warn!("cannot reach the service manager: {error}");
    }
}
