//! API keys, and fairness between them.

use serde_json::json;

use super::support::*;
use crate::{Key, Rights};

fn limited(name: &str, rights: Rights) -> Key {
    Key { rights, ..key(name) }
}

#[tokio::test]
async fn only_a_known_key_is_served() {
    let server = Setup { keys: vec![key("modest")], ..Setup::default() }.start().await;
    for call in [Call::get("/v1/models"), completion(json!({})), completion(json!({})).by("wrong")] {
        server.ask(call).await.assert_error(401, "invalid_api_key");
    }
    for (name, value) in [("authorization", "bearer  sk-modest"), ("x-api-key", "sk-modest")] {
        assert_eq!(server.ask(Call::get("/v1/models").header(name, value)).await.status, 200);
    }
    assert_eq!(server.ask(completion(json!({})).by("modest")).await.status, 200);
    for path in ["/metrics", "/status"] {
        let reply = server.ask(Call::get(path)).await;
        assert!(reply.status == 200 && !reply.text.contains("sk-"));
    }
}

#[tokio::test]
async fn behind_a_flood_another_key_waits_only_for_those_that_run_and_background_work_goes_last() {
    let keys = vec![key("flood"), key("modest"), Key { is_background: true, ..key("batch") }];
    let server = Setup { replicas: 2, keys, ..Setup::limiting(|limits| limits.places = 8) }.start().await;
    let asking = |name| completion(json!({"prompt": name, "max_tokens": 1000, "ignore_eos": true})).by(name);
    let (_first, freed) = server.start(asking("flood")).await;
    let _second = server.start(asking("flood")).await;
    let mut flood = Vec::new();
    for _ in 0..8 {
        flood.push(server.enqueue(asking("flood")).await);
    }
    let [batch, modest] = ["batch", "modest"].map(|name| server.send(asking(name)));
    until(|| server.ended("refused") == 2.0 && server.waiting() == 8).await;
    assert!(!batch.has_head() && !modest.has_head(), "the flood gave up two places");

    freed.answer();
    let next = server.job().await;
    assert_eq!(next.prompt(), "modest");
    next.answer();
    assert_eq!(modest.reply().await.status, 200);
    let next = server.job().await;
    assert_eq!(next.prompt(), "flood");
    drop(flood);
    next.cancelled().await;
    next.stop();
    assert_eq!(server.answering(batch.reply()).await.status, 200);
}

#[tokio::test]
async fn keys_share_a_cache_scope_only_within_a_group() {
    let grouped = |name| Key { cache_group: Some("team".into()), ..key(name) };
    for keys in [vec![key("a"), key("b"), grouped("left"), grouped("right")], Vec::new()] {
        let are_configured = !keys.is_empty();
        let (server, mut scopes) = (Setup { keys, ..Setup::default() }.start().await, Vec::new());
        for name in ["a", "a", "b", "left", "right"] {
            let (exchange, job) = server.start(completion(json!({})).by(name)).await;
            scopes.push(job.cache_scope.clone());
            job.answer();
            exchange.reply().await;
        }
        let first_with_it = |scope| scopes.iter().position(|other| other == scope).unwrap();
        let expected = [0, 0, 2, 3, if are_configured { 3 } else { 4 }];
        assert_eq!(Vec::from_iter(scopes.iter().map(first_with_it)), expected);
    }
}

#[tokio::test]
async fn a_key_sees_and_uses_only_its_models() {
    let keys =
        vec![limited("narrow", Rights { models: Some(vec!["SECOND-ALIAS".into()]), ..Rights::default() })];
    let models = vec![vec!["first", "*"], vec!["second", "second-alias"]];
    let server = Setup { keys, models, ..Setup::default() }.start().await;
    for (asked, status) in
        [(json!(null), 200), (json!("second"), 200), (json!("first"), 404), (json!("any"), 404)]
    {
        let reply = server.ask(completion(json!({"model": asked})).by("narrow")).await;
        assert!(reply.status == status && reply.text.contains("second"), "{}", reply.text);
    }
    for path in ["/v1/models", "/api/tags", "/api/ps", "/props"] {
        let text = server.ask(Call::get(path).by("narrow")).await.text;
        assert!(text.contains("second") && !text.contains("first"), "{text}");
    }
    assert_eq!(server.ask(Call::get("/v1/models/first").by("narrow")).await.status, 404);
    assert_eq!(server.ask(Call::post("/api/show", json!({"name": "first"})).by("narrow")).await.status, 404);
}

#[tokio::test]
async fn a_key_has_only_so_many_waiting_requests_over_all_models() {
    let keys = vec![limited("few", Rights { places: Some(1), ..Rights::default() }), key("other")];
    let server = Setup { keys, models: vec![vec!["a"], vec!["b"]], ..Setup::default() }.start().await;
    let asking = |model, key| completion(json!({"model": model})).by(key);
    let _running = [server.start(asking("a", "few")).await, server.start(asking("b", "few")).await];
    let _waiting = [server.enqueue(asking("a", "few")).await, server.enqueue(asking("a", "other")).await];
    server.send(asking("b", "few")).reply().await.assert_error(429, "key_queue_full");
}

#[tokio::test]
async fn only_an_admin_sees_whose_requests_there_are_and_what_each_key_has_used() {
    let keys = vec![key("alice"), limited("boss", Rights { is_admin: true, ..Rights::default() })];
    let server = Setup { keys, ..Setup::default() }.start().await;
    server.ask(completion(json!({})).by("alice")).await;
    let (exchange, mut job) = server.start(completion(json!({})).by("alice")).await;
    let _waiting = server.enqueue(completion(json!({})).by("boss")).await;
    job.prefill(3);
    job.say(" one");
    until(|| server.app.status()["requests"][0]["generated_tokens"] == 1).await;
    let seen = async |path, key| server.send(Call::get(path).by(key)).reply().await;
    let requests = seen("/status", "boss").await.json()["requests"].take();
    let rows = [0, 1].map(|at| {
        json!(["key", "state", "prompt_tokens", "prefilled_tokens"].map(|field| &requests[at][field]))
    });
    assert_eq!(rows, [json!(["alice", "running", 4, 3]), json!(["boss", "waiting", 4, 0])]);
    for (path, key) in [("/status", "alice"), ("/metrics", "alice"), ("/metrics", "wrong")] {
        let reply = seen(path, key).await;
        assert!(reply.status == 200 && !reply.text.contains("alice") && !reply.text.contains("boss"));
    }

    drop(exchange);
    job.cancelled().await;
    job.stop();
    until(|| server.ended("cancelled") == 1.0).await;
    let used = |name| server.metric(name, "key=\"alice\"");
    assert_eq!([used("key_prompt_tokens_total"), used("key_generated_tokens_total")], [4.0 + 3.0, 3.0 + 1.0]);
    assert!(used("key_replica_seconds_total") > 0.0 && seen("/metrics", "boss").await.text.contains("alice"));
}
