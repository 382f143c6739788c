//! The router, as the daemon runs it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::net::TcpListener;
use tokio::sync::{Notify, Semaphore, oneshot, watch};
use tokio::task::JoinSet;

use crate::api::responses::Store;
use crate::http::body::MOST_BYTES_ARRIVING;
use crate::http::connections;
use crate::observe::page::History;
use crate::observe::{haproxy, status};
use crate::{Fleet, Keys, Tls, unix_seconds};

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

pub struct App {
    pub fleet: Fleet,
    settings: watch::Sender<Arc<Settings>>,
    is_draining: AtomicBool,
    /// Set once the port has closed.
    pub(crate) is_closed: watch::Sender<bool>,
    /// A permit for each byte of the bodies that are being received.
    pub(crate) body_room: Arc<Semaphore>,
    pub(crate) history: History,
    pub(crate) responses: Arc<Store>,
    pub(crate) started_unix_seconds: u64,
    /// The loop that accepts connections answers a knock with a pulse.
    pub(crate) knock: Notify,
    pub(crate) pulse: Notify,
}

impl App {
    pub fn new(fleet: Fleet, settings: Settings) -> Arc<Self> {
        Arc::new(Self {
            fleet,
            settings: watch::Sender::new(Arc::new(settings)),
            is_draining: false.into(),
            is_closed: watch::Sender::new(false),
            body_room: Arc::new(Semaphore::new(MOST_BYTES_ARRIVING)),
            history: History::default(),
            responses: Arc::default(),
            started_unix_seconds: unix_seconds(),
            knock: Notify::new(),
            pulse: Notify::new(),
        })
    }

    /// Serves until `shutdown` is sent or dropped, and then until every open request has its answer.
    ///
    /// Boxed, so that it is compiled here and not in the caller's crate, which is optimized less.
    pub fn serve(
        self: Arc<Self>,
        listener: TcpListener,
        shutdown: oneshot::Receiver<()>,
    ) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let mut chores: JoinSet<()> =
                self.fleet.pools.iter().map(|pool| Arc::clone(pool).keep_time()).collect();
            chores.spawn(History::keep(Arc::clone(&self)));
            connections::serve(&self, listener, shutdown).await;
        })
    }

    /// Answers HAProxy's agent checks, for ever.
    pub async fn serve_agent(self: Arc<Self>, listener: TcpListener) {
        haproxy::serve(&self, listener).await;
    }

    pub fn apply(&self, settings: Settings) {
        self.settings.send_replace(Arc::new(settings));
    }

    /// Tells load balancers to go elsewhere. Requests that come all the same are served.
    pub fn start_draining(&self) {
        self.is_draining.store(true, Ordering::Relaxed);
    }

    /// Completes only if connections are being accepted, and no queue is stuck behind its lock.
    pub async fn prove_alive(&self) {
        let pulse = self.pulse.notified();
        self.knock.notify_one();
        pulse.await;
        drop(self.fleet.snapshots());
    }

    pub fn status(&self) -> serde_json::Value {
        status::describe(self)
    }

    pub(crate) fn settings(&self) -> Arc<Settings> {
        Arc::clone(&self.settings.borrow())
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::Relaxed)
    }
}
