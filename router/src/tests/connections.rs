//! The limits on clients' connections and bodies.

use std::time::Duration;

use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::support::*;
use crate::http::body::{MOST_BYTES, MOST_BYTES_ARRIVING};

const HEAD: &str = "POST /v1/completions HTTP/1.1\r\nhost: x\r\n";

async fn connect(server: &Server) -> TcpStream {
    TcpStream::connect(server.address).await.unwrap()
}

#[tokio::test]
async fn slow_senders_are_cut_off_but_a_slow_answer_is_not() {
    let server = Setup { client_timeout: Duration::from_millis(300), ..Setup::default() }.start().await;
    let (slow, job) = server.start(completion(json!({}))).await;
    for sent in ["", HEAD] {
        assert_eq!(read_to_end(connect(&server).await, sent.as_bytes()).await, "");
    }
    let half_a_body = format!("{HEAD}content-length: 9\r\n\r\n{{");
    assert!(read_to_end(connect(&server).await, half_a_body.as_bytes()).await.contains(" 408 "));
    job.answer();
    assert_eq!(slow.reply().await.status, 200);
}

#[tokio::test]
async fn large_senders_are_cut_off() {
    let server = Setup::default().start().await;
    let chunks = format!("{MOST_BYTES:x}\r\n{}\r\n1\r\n \r\n0\r\n\r\n", " ".repeat(MOST_BYTES));
    for (rest, expected) in [
        ("content-length: 17000000\r\n\r\n".to_owned(), " 413 "),
        (format!("x: {}", "a".repeat(70_000)), " 431 "),
        (format!("transfer-encoding: chunked\r\n\r\n{chunks}"), "over the limit of 16 MiB"),
    ] {
        let sent = format!("{HEAD}connection: close\r\n{rest}");
        let received = read_to_end(connect(&server).await, sent.as_bytes()).await;
        assert!(received.contains(expected), "{received}");
    }
}

#[tokio::test]
async fn unfinished_bodies_hold_only_so_much_memory_together() {
    let (server, mut senders) = (Setup::default().start().await, Vec::new());
    let all_but_a_byte = format!("{HEAD}content-length: {MOST_BYTES}\r\n\r\n{}", " ".repeat(MOST_BYTES - 1));
    for _ in 0..MOST_BYTES_ARRIVING / MOST_BYTES {
        senders.push(connect(&server).await);
        senders.last_mut().unwrap().write_all(all_but_a_byte.as_bytes()).await.unwrap();
    }
    until(|| server.app.port.body_room.available_permits() == senders.len()).await;
    server.ask(completion(json!({}))).await.assert_error(429, "too_many_bodies");
    drop(senders);
    until(|| server.app.port.body_room.available_permits() == MOST_BYTES_ARRIVING).await;
    assert_eq!(server.ask(completion(json!({}))).await.status, 200);
}

#[tokio::test]
async fn connections_past_the_limit_are_refused_but_probes_are_answered() {
    let server = Setup { max_connections: 2, ..Setup::default() }.start().await;
    let held = [connect(&server).await, connect(&server).await];
    server.ask(completion(json!({}))).await.assert_error(429, "too_many_connections");
    assert_eq!(server.ask(Call::get("/ready")).await.status, 200);
    assert_eq!(server.metric("refused_requests_total", "too_many_connections"), 1.0);
    drop(held);
    in_time(async { while server.ask(completion(json!({}))).await.status != 200 {} }).await;
}

#[tokio::test]
async fn a_client_that_connected_just_before_a_stop_is_still_answered() {
    let server = Setup::default().start().await;
    let connection = connect(&server).await;
    assert_eq!(server.ask(Call::get("/health")).await.status, 200, "by now the first has been accepted");
    drop(server.stop);
    in_time(async { while TcpStream::connect(server.address).await.is_ok() {} }).await;
    assert!(read_to_end(connection, b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n").await.contains(" 200 "));
}

#[tokio::test]
async fn half_sent_requests_do_not_hold_a_stop_and_a_running_one_does() {
    let server = Setup::default().start().await;
    let (running, job) = server.start(completion(json!({}))).await;
    let whole = "GET /health HTTP/1.1\r\nhost: x\r\n\r\n";
    let mut connections = Vec::new();
    for sent in [HEAD.to_owned(), format!("{whole}{HEAD}"), format!("{HEAD}content-length: 9\r\n\r\n{{")] {
        connections.push(connect(&server).await);
        connections.last_mut().unwrap().write_all(sent.as_bytes()).await.unwrap();
    }
    assert_eq!(server.send(Call::get("/health")).reply().await.status, 200, "by now all have been accepted");
    drop(server.stop);
    for (connection, expected) in connections.into_iter().zip(["", "HTTP/1.1 200", "HTTP/1.1 503"]) {
        assert!(read_to_end(connection, b"").await.starts_with(expected));
    }
    job.answer();
    assert_eq!(running.reply().await.status, 200);
}
