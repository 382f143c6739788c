//! HTTP to a runtime, with a connection for each request: closing it is how a runtime hears of a cancel.

use std::io;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use axum::http::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{sleep, timeout};

use super::Files;

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Some accept a connection while they load, and say nothing.
const WAIT_FOR_HEALTH: Duration = Duration::from_secs(2);
const MOST_REPLY_BYTES: usize = 32 << 20;

pub(super) struct Link {
    socket: PathBuf,
    port: Option<u16>,
    authorization: String,
}

impl Link {
    pub(super) fn new(files: &Files, port: Option<u16>) -> io::Result<Self> {
        let authorization = format!("Bearer {}", std::fs::read_to_string(&files.key)?);
        Ok(Self { socket: files.socket.clone(), port, authorization })
    }

    pub(super) async fn send(&self, path: &str, body: Option<&Value>) -> io::Result<Response<Body>> {
        let request = Request::builder()
            .method(if body.is_some() { Method::POST } else { Method::GET })
            .uri(path)
            .header(HOST, "localhost")
            .header(CONTENT_TYPE, "application/json")
            .header(AUTHORIZATION, &self.authorization)
            .body(body.map(|body| body.to_string().into()).unwrap_or_default())
            .map_err(io::Error::other)?;
        match self.port {
            None => exchange(UnixStream::connect(&self.socket).await?, request).await,
            Some(port) => exchange(TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?, request).await,
        }
    }

    pub(super) async fn until_loaded(&self) {
        loop {
            match timeout(WAIT_FOR_HEALTH, self.send("/health", None)).await {
                Ok(Ok(response)) if response.status().is_success() => return,
                _ => sleep(POLL_INTERVAL).await,
            }
        }
    }

    /// Returns at once if the runtime does not show its slots. Such a runtime still queues its requests.
    pub(super) async fn until_idle(&self) {
        let is_busy = |slot: &Value| slot["is_processing"] == true || slot["state"].as_u64() > Some(0);
        while let Ok(response) = self.send("/slots", None).await {
            if !json_of(response).await.as_array().is_some_and(|slots| slots.iter().any(is_busy)) {
                return;
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}

/// Null if the body is not JSON.
pub(super) async fn json_of(response: Response<Body>) -> Value {
    let bytes = axum::body::to_bytes(response.into_body(), MOST_REPLY_BYTES).await.unwrap_or_default();
    serde_json::from_slice(&bytes).unwrap_or_default()
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<Body>,
) -> io::Result<Response<Body>> {
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await;
    let (mut connection, driver) = handshake.map_err(io::Error::other)?;
    tokio::spawn(driver);
    Ok(connection.send_request(request).await.map_err(io::Error::other)?.map(Body::new))
}
