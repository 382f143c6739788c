//! A running router, whose workers do what the test tells them to.

mod client;
mod worker;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::task::JoinSet;

use crate::{App, Claim, Fleet, Key, Keys, Limits, Seat, Settings};
pub(super) use client::{Call, Exchange, Reply, read_to_end};
pub(super) use worker::{CONTEXT, Job};

/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Setup {
    /// The names of each, with its id first.
    pub models: Vec<Vec<&'static str>>,
    /// Of each model.
    pub replicas: usize,
    pub limits: Limits,
    pub keys: Vec<Key>,
    pub cors_origins: Vec<String>,
    pub max_connections: usize,
    pub client_timeout: Duration,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            models: vec![vec!["org/model"]],
            replicas: 1,
            limits: Limits { places: 64, bytes: 256 << 20, max_wait: Duration::from_secs(300) },
            keys: Vec::new(),
            cors_origins: Vec::new(),
            max_connections: 8192,
            client_timeout: Duration::from_secs(120),
        }
    }
}

impl Setup {
    pub(super) fn limiting(change: impl FnOnce(&mut Limits)) -> Self {
        let mut setup = Self::default();
        change(&mut setup.limits);
        setup
    }

    pub(super) async fn start(self) -> Server {
        let Self { models, replicas, limits, keys, cors_origins, max_connections, client_timeout } = self;
        let keys = Keys::new(keys, false);
        let settings =
            Settings { keys, cors_origins, tls: None, max_connections, client_timeout, stop_grace: PATIENCE };
        let (app, folder) = (App::new(Fleet::new(limits), settings), tempfile::tempdir().unwrap());
        let ((jobs, next_job), mut tasks) = (mpsc::unbounded_channel(), JoinSet::new());
        let pool = |names: &Vec<&str>| app.fleet.add_model(names.iter().map(|&name| name.into()).collect());
        let pools = Vec::from_iter(models.iter().map(pool));
        for (id, model) in (0..models.len() * replicas).map(|id| (id, id / replicas)) {
            let claim = Claim { cpus: vec![id], ..Claim::default() };
            let slot = pools[model].add_replica(Seat {
                id,
                model: models[model][0].into(),
                claim,
                ..Seat::default()
            });
            tasks.spawn(worker::supervise(slot, id, folder.path().join(id.to_string()), jobs.clone()));
        }
        app.fleet.offer(pools);
        let (listener, (stop, shutdown)) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), oneshot::channel());
        let address = listener.local_addr().unwrap();
        tasks.spawn(Arc::clone(&app).serve(listener, shutdown));
        let server = Server { app, address, stop, next_job: next_job.into(), tasks, _folder: folder };
        server.until_idle().await;
        server
    }
}

/// Its secret is `sk-` and its name.
pub(super) fn key(name: &str) -> Key {
    Key::new(name.into(), format!("sk-{name}"))
}

pub(super) struct Server {
    pub app: Arc<App>,
    pub address: SocketAddr,
    pub stop: oneshot::Sender<()>,
    pub tasks: JoinSet<()>,
    next_job: Mutex<mpsc::UnboundedReceiver<Job>>,
    _folder: TempDir,
}

impl Server {
    /// The test must then answer its [job](Self::job).
    pub(super) fn send(&self, call: Call) -> Exchange {
        call.send(self.address)
    }

    /// Gives the usual answer to any job that comes meanwhile.
    pub(super) async fn ask(&self, call: Call) -> Reply {
        self.answering(self.send(call).reply()).await
    }

    pub(super) async fn answering<T>(&self, until: impl Future<Output = T>) -> T {
        let answer_all = async {
            loop {
                self.job().await.answer();
            }
        };
        tokio::select! {
            result = until => result,
            never = answer_all => never,
        }
    }

    /// The next that any worker is given.
    pub(super) async fn job(&self) -> Job {
        in_time(self.next_job.lock().await.recv()).await.expect("the supervisors never end")
    }

    /// Sends a request, and waits until it holds a replica.
    pub(super) async fn start(&self, call: Call) -> (Exchange, Job) {
        (self.send(call), self.job().await)
    }

    /// Sends a request, and waits until it is in the queue.
    pub(super) async fn enqueue(&self, call: Call) -> Exchange {
        let (before, exchange) = (self.waiting(), self.send(call));
        until(|| self.waiting() > before).await;
        exchange
    }

    pub(super) fn states(&self) -> Vec<&'static str> {
        let pools = self.app.fleet.snapshots();
        pools.iter().flat_map(|pool| &pool.replicas).map(|(state, _)| state.name()).collect()
    }

    pub(super) fn waiting(&self) -> usize {
        self.app.fleet.snapshots().iter().map(|pool| pool.waiting).sum()
    }

    pub(super) async fn until_idle(&self) {
        until(|| self.waiting() == 0 && self.states().iter().all(|&state| state == "idle")).await;
    }

    /// The sum of the series that have `label`, as in `outcome="failed"`.
    pub(super) fn metric(&self, name: &str, label: &str) -> f64 {
        let (text, start) = (
            crate::observe::metrics::render(&self.app.observer, crate::observe::Viewer::Admin),
            format!("numaserve_{name}{{"),
        );
        let series = text.lines().filter(|line| line.starts_with(&start) && line.contains(label));
        let values = series.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap());
        values.reduce(|sum, value| sum + value).unwrap_or_else(|| panic!("no {name} has {label}"))
    }

    pub(super) fn ended(&self, outcome: &str) -> f64 {
        self.metric("requests_total", &format!("outcome=\"{outcome}\""))
    }
}

pub(super) async fn in_time<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it never happened")
}

pub(super) async fn until(mut holds: impl FnMut() -> bool) {
    in_time(async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    })
    .await;
}

/// Moves the router's clock on. The clock runs otherwise, since a stopped one jumps while sockets are waited for.
pub(super) async fn skip_seconds(seconds: u64) {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(seconds)).await;
    tokio::time::resume();
}

/// A short completion, with `fields` in place of its own.
pub(super) fn completion(fields: Value) -> Call {
    Call::post("/v1/completions", merged(json!({"prompt": "Once upon a time", "max_tokens": 3}), fields))
}

pub(super) fn merged(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}
