//! API keys, and fairness between them.

use serde_json::json;

use super::support::*;
use crate::Key;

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
