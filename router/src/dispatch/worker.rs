//! The router's side of a worker's socket.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CONTENT_TYPE, HOST};
use axum::http::{Request, StatusCode};
use eventsource_stream::Eventsource;
use futures_util::{Stream, StreamExt};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use numaserve_protocol::{
    Assignment, CANCEL_PATH, CONVERT_PATH, Conversion, ErrorDetail, Event, PREPARE_PATH, PROGRESS_PATH,
    Preparation, Prepared, Progress, REQUEST_ID_HEADER, RUN_PATH,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::UnixSocket;
use tokio::sync::watch;

const MOST_REPLY_BYTES: usize = 32 << 20;
/// Enough for an answer, its cancel, and prompts that are checked meanwhile.
const MOST_KEPT_CONNECTIONS: usize = 4;
/// A worker answers a probe on a thread that does nothing slow.
const TIME_TO_ANSWER: Duration = Duration::from_millis(400);

#[derive(Debug)]
pub(crate) enum WorkerError {
    /// The worker is well, and the request is at fault.
    Refused(ErrorDetail),
    /// The request was never sent.
    Unreachable,
    /// It was never sent, because this process has no descriptor left.
    NoSocket,
    /// The worker is gone or makes no sense. Says how, in words that hold nothing of the request.
    Broken(String),
}

fn broken(error: impl std::fmt::Display) -> WorkerError {
    WorkerError::Broken(error.to_string())
}

/// A parse error can quote the text, so only its kind is kept.
fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, WorkerError> {
    serde_json::from_slice(json).map_err(|error| broken(format!("unreadable reply ({:?})", error.classify())))
}

async fn read_json<T: DeserializeOwned>(body: Body) -> Result<T, WorkerError> {
    parse(&axum::body::to_bytes(body, MOST_REPLY_BYTES).await.map_err(broken)?)
}

#[derive(Clone)]
pub(crate) struct Worker {
    connections: Arc<Connections>,
    /// See [`crate::Seat::edition`]. A reader has none, because no replica can run its jobs.
    pub edition: Option<u64>,
    /// Counts the clones.
    in_use: watch::Receiver<()>,
}

struct Connections {
    socket: PathBuf,
    /// Some may still be receiving a reply.
    kept: Mutex<Vec<SendRequest<Body>>>,
    users: watch::Sender<()>,
}

impl Connections {
    async fn take(&self) -> Result<SendRequest<Body>, WorkerError> {
        let ready = self.open_ones().extract_if(.., |connection| connection.is_ready()).next();
        if let Some(connection) = ready {
            return Ok(connection);
        }
        let socket = UnixSocket::new_stream().map_err(|_| WorkerError::NoSocket)?;
        let socket = socket.connect(&self.socket).await.map_err(|_| WorkerError::Unreachable)?;
        let (connection, driver) = handshake(TokioIo::new(socket)).await.map_err(broken)?;
        tokio::spawn(driver);
        Ok(connection)
    }

    fn keep(&self, connection: SendRequest<Body>) {
        let mut kept = self.open_ones();
        if kept.len() < MOST_KEPT_CONNECTIONS {
            kept.push(connection);
        }
    }

    fn open_ones(&self) -> MutexGuard<'_, Vec<SendRequest<Body>>> {
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        kept.retain(|connection| !connection.is_closed());
        kept
    }
}

impl Worker {
    pub(crate) fn at(socket: PathBuf, edition: Option<u64>) -> Self {
        let (users, in_use) = watch::channel(());
        Self { connections: Arc::new(Connections { socket, kept: Mutex::default(), users }), edition, in_use }
    }

    /// Completes when every clone has been dropped.
    pub(crate) async fn released(self) {
        drop(self.in_use);
        self.connections.users.closed().await;
    }

    pub(crate) async fn prepare(&self, preparation: &Preparation<'_>) -> Result<Prepared, WorkerError> {
        read_json(self.post(PREPARE_PATH, "", preparation).await?).await
    }

    pub(crate) async fn convert(&self, conversion: &Conversion) -> Result<Body, WorkerError> {
        self.post(CONVERT_PATH, "", conversion).await
    }

    /// Returns once the worker has taken the job.
    pub(crate) async fn run(
        &self,
        id: &str,
        assignment: &Assignment<'_>,
    ) -> Result<impl Stream<Item = Result<Event, WorkerError>> + use<>, WorkerError> {
        let events = self.post(RUN_PATH, id, assignment).await?.into_data_stream().eventsource();
        Ok(events.map(|event| parse(event.map_err(|_| broken("its stream broke off"))?.data.as_bytes())))
    }

    pub(crate) async fn cancel(&self, id: &str) -> Result<(), WorkerError> {
        self.post(CANCEL_PATH, id, &()).await.map(drop)
    }

    pub(crate) async fn progress(&self) -> Result<Progress, WorkerError> {
        read_json(self.post(PROGRESS_PATH, "", &()).await?).await
    }

    /// Its progress, or `None` if that does not come in time.
    pub(crate) async fn probe(&self) -> Option<Result<Progress, WorkerError>> {
        tokio::time::timeout(TIME_TO_ANSWER, self.progress()).await.ok()
    }

    /// Whether it leaves a probe unanswered, as a frozen one does. One that is gone is not silent.
    pub(crate) async fn is_silent(&self) -> bool {
        self.probe().await.is_none()
    }

    async fn post(&self, path: &str, id: &str, body: &impl Serialize) -> Result<Body, WorkerError> {
        let request = Request::post(path)
            .header(HOST, "worker")
            .header(CONTENT_TYPE, "application/json")
            .header(REQUEST_ID_HEADER, id)
            .body(Body::from(serde_json::to_vec(body).map_err(broken)?))
            .map_err(broken)?;
        let mut connection = self.connections.take().await?;
        let response = connection.try_send_request(request).await.map_err(|mut error| {
            error.take_message().map_or_else(|| broken(error.into_error()), |_| WorkerError::Unreachable)
        });
        let response = response?.map(Body::new);
        self.connections.keep(connection);
        match response.status() {
            status if status.is_success() => Ok(response.into_body()),
            StatusCode::BAD_REQUEST => Err(WorkerError::Refused(read_json(response.into_body()).await?)),
            status => Err(broken(format!("it answered {status}"))),
        }
    }
}
