//! What operators see: probes, status, metrics, the page and HAProxy's agent check.
//!
//! It only reads `dispatch`, and never waits for a worker.

pub(crate) mod haproxy;
pub(crate) mod metrics;
pub(crate) mod page;
pub(crate) mod status;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use axum::routing::get;

use crate::dispatch::fleet::Fleet;

/// Only an admin sees the keys' names, and the requests that wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Viewer {
    Anyone,
    Admin,
}

pub(crate) struct Observer {
    fleet: Arc<Fleet>,
    is_draining: AtomicBool,
    history: page::History,
}

impl Observer {
    pub(crate) fn new(fleet: Arc<Fleet>) -> Self {
        Self { fleet, is_draining: false.into(), history: page::History::default() }
    }

    pub(crate) fn start_draining(&self) {
        self.is_draining.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::Relaxed)
    }
}

/// Their handlers expect a [`Viewer`] among the request's extensions.
pub(crate) fn probes() -> Router<Arc<Observer>> {
    Router::new()
        .route("/health", get(status::health))
        .route("/ready", get(status::ready))
        .route("/status", get(status::status))
        .route("/metrics", get(status::metrics))
}
