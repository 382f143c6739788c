//! A request whose worker dies.

use serde_json::json;

use super::support::*;

#[tokio::test]
async fn it_is_tried_once_elsewhere_but_not_after_a_second_death() {
    for stream in [false, true] {
        let server = Setup { replicas: 2, ..Setup::default() }.start().await;
        let (exchange, first) = server.start(completion(json!({"stream": stream}))).await;
        let other = (1 - first.replica).to_string();
        drop(first);
        let reply = server.answering(exchange.reply()).await;
        assert!(reply.status == 200 && reply.text.contains(r#""finish_reason":"length""#), "{reply:?}");
        assert!(stream || reply.header("x-numaserve-replica") == Some(&other));
        assert_eq!(server.metric("retried_requests_total", ""), 1.0);

        server.until_idle().await;
        let (exchange, first) = server.start(completion(json!({"stream": stream}))).await;
        drop(first);
        drop(server.job().await);
        let reply = exchange.reply().await;
        assert!(reply.text.contains("two replicas stopped"), "{reply:?}");
        assert!(stream || (reply.status, reply.header("x-should-retry")) == (502, Some("false")));
        server.until_idle().await;
        let counts = ["retried_requests_total", "replica_restarts_total"].map(|name| server.metric(name, ""));
        assert_eq!(counts, [2.0, 3.0]);
    }
}

#[tokio::test]
async fn after_any_output_it_fails_and_is_not_tried_again() {
    for (stream, status) in [(false, 502), (true, 200)] {
        let server = Setup { replicas: 2, ..Setup::default() }.start().await;
        let (exchange, mut job) = server.start(completion(json!({"stream": stream}))).await;
        job.say("half");
        drop(job);
        exchange.reply().await.assert_error(status, "replica_failed");
        assert_eq!((server.metric("retried_requests_total", ""), server.ended("failed")), (0.0, 1.0));
    }
}
