//! The router, as the daemon runs it.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::api::Api;
use crate::dispatch::fleet::Fleet;
use crate::http::{Port, Settings, connections};
use crate::observe::page::History;
use crate::observe::{Observer, Viewer, haproxy, status};
use crate::routes;

pub struct App {
    pub fleet: Arc<Fleet>,
    pub(crate) port: Arc<Port>,
    pub(crate) observer: Arc<Observer>,
}

impl App {
    pub fn new(fleet: Fleet, settings: Settings) -> Arc<Self> {
        let fleet = Arc::new(fleet);
        let observer = Arc::new(Observer::new(Arc::clone(&fleet)));
        Arc::new(Self { fleet, port: Arc::new(Port::new(settings)), observer })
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
            let mut background_tasks = JoinSet::new();
            background_tasks.spawn(Arc::clone(&self.fleet.dispatcher).run_alarms());
            background_tasks.spawn(History::keep(Arc::clone(&self.observer)));
            let api = Arc::new(Api::new(Arc::clone(&self.fleet), Arc::clone(&self.port)));
            connections::serve(&self.port, routes::new(&api, &self.observer), listener, shutdown).await;
        })
    }

    /// Answers HAProxy's agent checks, for ever.
    pub async fn serve_agent(self: Arc<Self>, listener: TcpListener) {
        haproxy::serve(&self.observer, listener).await;
    }

    pub fn apply(&self, settings: Settings) {
        self.port.apply(settings);
    }

    /// Tells load balancers to go elsewhere. Requests that come all the same are served.
    pub fn start_draining(&self) {
        self.observer.start_draining();
    }

    pub fn is_draining(&self) -> bool {
        self.observer.is_draining()
    }

    /// Completes only if connections are being accepted, and no queue is stuck behind its lock.
    pub async fn prove_alive(&self) {
        self.port.prove_alive().await;
        drop(self.fleet.snapshots());
    }

    /// With the keys' names.
    pub fn status(&self) -> serde_json::Value {
        status::describe(&self.observer, Viewer::Admin)
    }
}
