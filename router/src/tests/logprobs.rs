//! Log-probabilities: their shapes, and the limit on what the router holds of them.

use numaserve_protocol::{Logprobs, Output};
use serde_json::{Value, json};

use super::support::*;

async fn logprobs_of(server: &Server, path: &str, body: Value) -> Vec<Value> {
    let (exchange, job) = server.start(Call::post(path, body)).await;
    for drawn in ["é\"", "b"] {
        let logprobs = Some(Logprobs::new(&[(drawn.into(), -0.1), (vec![0xff], -2.5)]));
        job.pass(Output::Token { answer: 0, pieces: Vec::new(), logprobs });
    }
    job.finish();
    let reply = exchange.reply().await;
    let objects =
        Some(reply.events()).filter(|events| !events.is_empty()).unwrap_or_else(|| vec![reply.json()]);
    objects
        .iter()
        .map(|object| object["choices"][0]["logprobs"].clone())
        .filter(|one| !one.is_null())
        .collect()
}

#[tokio::test]
async fn each_route_has_its_shape_whole_and_streamed() {
    let server = Setup::default().start().await;
    let chat =
        |stream| json!({"messages": [{"role": "user", "content": "Hi"}], "logprobs": true, "stream": stream});
    let other = json!([{"token": "\u{fffd}", "bytes": [255], "logprob": -2.5}]);
    let [first, second] = ["é\"", "b"].map(
        |token| json!({"token": token, "bytes": token.as_bytes(), "logprob": -0.1, "top_logprobs": other}),
    );
    let content = |tokens: &[&Value]| json!({"content": tokens, "refusal": null});
    assert_eq!(
        logprobs_of(&server, "/v1/chat/completions", chat(false)).await,
        [content(&[&first, &second])]
    );
    assert_eq!(
        logprobs_of(&server, "/v1/chat/completions", chat(true)).await,
        [content(&[&first]), content(&[&second])]
    );

    let raw = |stream| json!({"prompt": "Hi", "logprobs": 1, "stream": stream});
    let expected = json!({
        "tokens": ["é\"", "b"],
        "token_logprobs": [-0.1, -0.1],
        "top_logprobs": [{"é\"": -0.1, "\u{fffd}": -2.5}, {"b": -0.1, "\u{fffd}": -2.5}],
        "text_offset": [0, 2],
    });
    assert_eq!(logprobs_of(&server, "/v1/completions", raw(false)).await, [expected]);
    assert_eq!(logprobs_of(&server, "/v1/completions", raw(true)).await[1]["text_offset"], json!([2]));
}

#[tokio::test]
async fn more_than_the_limit_is_refused_before_it_is_computed() {
    let server = Setup::default().start().await;
    let asking = |max_tokens| completion(json!({"logprobs": 20, "n": 16, "max_tokens": max_tokens}));
    assert_eq!(server.ask(asking(32_768)).await.status, 200);
    let reply = server.send(asking(32_769)).reply().await;
    assert!(reply.status == 400 && reply.text.contains("over the limit of 524288"), "{reply:?}");
}
