//! Accepts connections, and holds each to the limits.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Port;
use super::body::TIME_TO_FINISH_SENDING;
use super::tls::Tls;

const MOST_HEAD_BYTES: usize = 64 << 10;
/// Past the limit, this many connections at a time get a refusal, for this long each. Others are closed.
const MOST_REFUSING: usize = 64;
const TIME_TO_REFUSE: Duration = Duration::from_secs(2);
/// At a stop, a new connection gets this long to begin its request.
const TIME_TO_BEGIN: Duration = Duration::from_secs(1);
const WAIT_FOR_DESCRIPTOR: Duration = Duration::from_millis(50);

struct ConnectionSetup {
    routes: Router,
    client_timeout: Duration,
    /// Set when the server stops. It is dropped with the connection, and so counts it.
    stop: watch::Receiver<bool>,
    is_refused: bool,
}

pub(crate) struct Routes {
    pub all: Router,
    /// For connections past the limit.
    pub when_full: Router,
}

pub(crate) async fn serve(
    port: &Port,
    Routes { all, when_full }: Routes,
    listener: TcpListener,
    mut shutdown: oneshot::Receiver<()>,
) {
    let (admitted, refused) = (watch::Sender::new(false), watch::Sender::new(false));
    loop {
        let stream = tokio::select! {
            _ = &mut shutdown => break,
            () = port.ping.notified() => {
                port.pong.notify_waiters();
                continue;
            }
            stream = accept(&listener) => stream,
        };
        let settings = port.settings();
        let tls = settings.tls.clone();
        let setup = |routes: &Router, stop, is_refused| ConnectionSetup {
            routes: routes.clone(),
            client_timeout: settings.client_timeout,
            stop,
            is_refused,
        };
        if admitted.receiver_count() < settings.max_connections {
            tokio::spawn(open(stream, tls, setup(&all, admitted.subscribe(), false)));
        } else if refused.receiver_count() < MOST_REFUSING {
            let connection = open(stream, tls, setup(&when_full, refused.subscribe(), true));
            tokio::spawn(timeout(TIME_TO_REFUSE, connection));
        }
    }
    drop(listener);
    port.is_closed.send_replace(true);
    admitted.send_replace(true);
    admitted.closed().await;
}

/// Waits out errors, all of which pass: a client that has already left, or no descriptor to spare.
pub(crate) async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
            Err(_) => sleep(WAIT_FOR_DESCRIPTOR).await,
        }
    }
}

async fn open(stream: TcpStream, tls: Option<Tls>, mut setup: ConnectionSetup) {
    // Nagle's algorithm would hold each token back for the last one's acknowledgement.
    drop(stream.set_nodelay(true));
    drop(SockRef::from(&stream).set_tcp_user_timeout(Some(setup.client_timeout)));
    let Some(Tls(acceptor)) = tls else { return answer(stream, setup).await };
    // Boxed, or every plain connection would carry room for it.
    Box::pin(async move {
        let handshake = tokio::select! {
            handshake = timeout(setup.client_timeout, acceptor.accept(stream)) => handshake,
            () = stopping(&mut setup.stop) => return,
        };
        if let Ok(Ok(stream)) = handshake {
            answer(stream, setup).await;
        }
    })
    .await;
}

async fn answer(stream: impl AsyncRead + AsyncWrite + Unpin, setup: ConnectionSetup) {
    let ConnectionSetup { routes, client_timeout, mut stop, is_refused } = setup;
    let (routes, has_request) = (TowerToHyperService::new(routes), AtomicBool::new(false));
    let service = service_fn(|request| {
        has_request.store(true, Ordering::Relaxed);
        routes.call(request)
    });
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(client_timeout)
            .max_buf_size(MOST_HEAD_BYTES)
            .keep_alive(!is_refused)
            .serve_connection(TokioIo::new(stream), service)
    );
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = stopping(&mut stop) => connection.as_mut().graceful_shutdown(),
    }
    // hyper would wait for the rest of a first head. It closes on half of a later one.
    if Box::pin(timeout(TIME_TO_FINISH_SENDING, &mut connection)).await.is_err()
        && has_request.load(Ordering::Relaxed)
    {
        drop(connection.await);
    }
}

async fn stopping(stop: &mut watch::Receiver<bool>) {
    let earliest = Instant::now() + TIME_TO_BEGIN;
    drop(stop.wait_for(|&is_set| is_set).await);
    Box::pin(sleep_until(earliest)).await;
}
