//! Connections, TLS, keys, origins and body limits: all that a request passes before its body is understood.
//!
//! It knows nothing of routes, dialects or replicas.

pub(crate) mod body;
pub(crate) mod connections;
pub(crate) mod cors;
pub(crate) mod keys;
pub(crate) mod tls;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, Semaphore, watch};

use keys::Keys;
use tls::Tls;

/// Each can change while the router runs. A connection keeps those that it began with.
pub struct Settings {
    pub keys: Keys,
    /// The web pages that may call the API. `*` is any.
    pub cors_origins: Vec<String>,
    pub tls: Option<Tls>,
    pub max_connections: usize,
    /// For a handshake, a request's head with the wait before it, a body, and a client that does not read.
    pub client_timeout: Duration,
    /// A worker that has not stopped this long after a cancel is killed.
    pub stop_grace: Duration,
}

/// What all connections to the API's port share.
pub(crate) struct Port {
    settings: watch::Sender<Arc<Settings>>,
    is_closed: watch::Sender<bool>,
    /// A permit for each byte of the bodies that are being received.
    pub body_room: Arc<Semaphore>,
    /// The loop that accepts connections answers a ping with a pong.
    ping: Notify,
    pong: Notify,
}

impl Port {
    pub(crate) fn new(settings: Settings) -> Self {
        Self {
            settings: watch::Sender::new(Arc::new(settings)),
            is_closed: watch::Sender::new(false),
            body_room: Arc::new(Semaphore::new(body::MOST_BYTES_ARRIVING)),
            ping: Notify::new(),
            pong: Notify::new(),
        }
    }

    pub(crate) fn settings(&self) -> Arc<Settings> {
        Arc::clone(&self.settings.borrow())
    }

    pub(crate) fn apply(&self, settings: Settings) {
        self.settings.send_replace(Arc::new(settings));
    }

    /// Completes only if connections are being accepted.
    pub(crate) async fn prove_alive(&self) {
        let pong = self.pong.notified();
        self.ping.notify_one();
        pong.await;
    }
}
