//! What the metrics and HAProxy's agent say of the requests.

use std::sync::Arc;

use serde_json::json;
use tokio::net::{TcpListener, TcpStream};

use super::support::*;

#[tokio::test]
async fn the_counters_agree_with_the_answers() {
    let server = Setup::default().start().await;
    server.ask(completion(json!({}))).await;
    for (name, expected) in [
        ("prompt_tokens_total", 4.0),
        ("generated_tokens_total", 3.0),
        ("time_to_first_token_seconds_count", 1.0),
        ("replica_prefill_tokens_total", 4.0),
        ("replica_prefill_seconds_total", 0.08),
        ("replica_decode_tokens_total", 2.0),
        ("time_per_output_token_seconds_sum", 0.02),
    ] {
        assert_eq!(server.metric(name, ""), expected, "{name}");
    }
}

#[tokio::test]
async fn the_counters_say_why_requests_ended() {
    let server = Setup::limiting(|limits| limits.places = 1).start().await;
    let (running, job) = server.start(completion(json!({"prompt": "word ".repeat(CONTEXT / 4)}))).await;
    assert_eq!(server.metric("kv_cache_usage_ratio", ""), 0.25);
    let waiting = server.enqueue(completion(json!({}))).await;
    assert_eq!(server.metric("requests_waiting", ""), 1.0);
    assert_eq!(server.ask(completion(json!({}))).await.status, 429);
    drop(waiting);
    until(|| server.metric("cancelled_requests_total", "left_waiting") == 1.0).await;
    drop(running);
    job.cancelled().await;
    job.stop();
    until(|| server.metric("cancelled_requests_total", "left_running") == 1.0).await;
    assert_eq!(["queue_full", ""].map(|reason| server.metric("refused_requests_total", reason)), [1.0; 2]);
    assert_eq!(server.metric("kv_cache_usage_ratio", ""), 0.0);
}

#[tokio::test]
async fn the_agent_reports_free_capacity_and_draining() {
    let (mut server, listener) =
        (Setup::default().start().await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let agent = listener.local_addr().unwrap();
    server.tasks.spawn(Arc::clone(&server.app).serve_agent(listener));
    let line = async || read_to_end(TcpStream::connect(agent).await.unwrap(), b"").await;

    assert_eq!(line().await, "up ready 100%\n");
    let (_running, job) = server.start(completion(json!({}))).await;
    assert_eq!(line().await, "up ready 50%\n");
    let _waiting = [server.enqueue(completion(json!({}))).await, server.enqueue(completion(json!({}))).await];
    assert_eq!(line().await, "up ready 25%\n");
    server.app.start_draining();
    assert_eq!(line().await, "drain\n");
    server.send(Call::get("/ready")).reply().await.assert_error(503, "draining");
    job.answer();
    assert_eq!(server.ask(completion(json!({}))).await.status, 200, "the port stays open for the notice");
}
