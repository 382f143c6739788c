//! One request on a replica, a bounded queue, and clients that leave.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use serde_json::json;

use super::support::*;

fn assert_told_to_come_back(reply: &Reply, code: &str) {
    reply.assert_error(429, code);
    assert!((1..=60).contains(&reply.header("retry-after").unwrap().parse::<u32>().unwrap()));
}

#[tokio::test]
async fn a_burst_of_ten_on_two_replicas_and_four_places_serves_six_and_refuses_four() {
    let server = Setup { replicas: 2, ..Setup::limiting(|limits| limits.places = 4) }.start().await;
    let burst = Vec::from_iter((0..10).map(|_| server.send(completion(json!({})))));
    let running = [server.job().await, server.job().await];
    until(|| burst.iter().filter(|one| one.has_head()).count() == 4 && server.waiting() == 4).await;
    assert_ne!(running[0].replica, running[1].replica);

    let (refused, taken): (Vec<_>, Vec<_>) = burst.into_iter().partition(Exchange::has_head);
    for reply in join_all(refused.into_iter().map(Exchange::reply)).await {
        assert_told_to_come_back(&reply, "queue_full");
    }
    running.into_iter().for_each(Job::answer);
    for reply in server.answering(join_all(taken.into_iter().map(Exchange::reply))).await {
        assert_eq!(reply.json()["choices"][0]["text"], " one two three");
    }
    assert_eq!(server.metric("replica_restarts_total", ""), 0.0, "a second job would have cost a worker");
}

#[tokio::test]
async fn a_replica_is_not_offered_again_until_its_worker_has_really_stopped() {
    let server = Setup::default().start().await;
    let (leaving, job) = server.start(completion(json!({}))).await;
    let waiting = server.enqueue(completion(json!({}))).await;
    drop(leaving);
    job.cancelled().await;
    skip_seconds(10).await;
    assert_eq!((server.states(), server.waiting()), (vec!["stopping"], 1));
    job.stop();
    assert_eq!(server.answering(waiting.reply()).await.status, 200);
    assert_eq!((server.ended("cancelled"), server.metric("replica_restarts_total", "")), (1.0, 0.0));
}

#[tokio::test]
async fn a_waiting_client_that_leaves_does_not_disturb_the_running_one() {
    let server = Setup::default().start().await;
    let (running, mut job) = server.start(completion(json!({}))).await;
    job.say("before");
    drop(server.enqueue(completion(json!({}))).await);
    until(|| server.waiting() == 0).await;
    assert_eq!(server.states(), ["busy"]);
    job.say(" after");
    job.finish();
    assert_eq!(running.reply().await.json()["choices"][0]["text"], "before after");
}

#[tokio::test]
async fn hundreds_of_aborts_at_random_moments_leak_nothing() {
    let server = Setup::default().start().await;
    let abort_some = async |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        for _ in 0..100 {
            let _hangs_up = server.send(completion(json!({"stream": rng.bool()})));
            for _ in 0..rng.u32(..40) {
                tokio::task::yield_now().await;
            }
        }
    };
    let run_until_cancelled = async {
        loop {
            let mut job = server.job().await;
            job.say("a");
            job.cancelled().await;
            job.stop();
        }
    };
    let settled = async {
        join_all((0..8).map(abort_some)).await;
        // Behind them all in the queue, so that it starts only once they have gone.
        drop(server.send(completion(json!({"stream": true}))).response().await);
        server.until_idle().await;
    };
    tokio::select! {
        () = settled => {}
        never = run_until_cancelled => never,
    }
    for reason in ["left_waiting", "left_running"] {
        assert!(server.metric("cancelled_requests_total", reason) > 1.0, "{reason}");
    }
    assert_eq!(server.ask(completion(json!({}))).await.status, 200);
    assert_eq!(
        [server.metric("requests_running", ""), server.metric("replica_restarts_total", "")],
        [0.0; 2]
    );
}

#[tokio::test]
async fn a_silent_stream_gets_keep_alives_and_a_wait_has_a_limit() {
    let server = Setup::limiting(|limits| limits.max_wait = Duration::from_secs(40)).start().await;
    let (mut in_prefill, job) = server.start(completion(json!({"stream": true}))).await;
    let mut in_prefill = in_prefill.response().await.into_body().into_data_stream();
    let mut streamed = server.enqueue(completion(json!({"stream": true}))).await;
    let whole = server.enqueue(completion(json!({}))).await;
    assert!(!streamed.has_head(), "until a proxy would give up, a refusal can still have its status");

    skip_seconds(15).await;
    let mut streamed = streamed.response().await.into_body().into_data_stream();
    skip_seconds(15).await;
    for stream in [&mut in_prefill, &mut streamed] {
        assert!(in_time(stream.next()).await.unwrap().unwrap().starts_with(b":"));
    }
    skip_seconds(10).await;
    assert_told_to_come_back(&whole.reply().await, "queue_timeout");
    job.answer();
    for (stream, ending) in [(streamed, "queue_timeout"), (in_prefill, "data: [DONE]")] {
        let rest = in_time(stream.map(|piece| piece.unwrap().to_vec()).concat()).await;
        assert!(String::from_utf8(rest).unwrap().trim_end().lines().last().unwrap().contains(ending));
    }
}

#[tokio::test]
async fn what_cannot_start_in_time_is_refused_at_once_with_a_status_code() {
    let server = Setup::limiting(|limits| limits.max_wait = Duration::from_secs(10)).start().await;
    assert_eq!(server.ask(completion(json!({}))).await.status, 200, "it shows the replica's speed");
    let (_long, job) = server.start(completion(json!({"max_tokens": CONTEXT, "ignore_eos": true}))).await;
    for stream in [false, true] {
        assert_told_to_come_back(&server.ask(completion(json!({"stream": stream}))).await, "queue_too_long");
    }
    job.answer();
    server.until_idle().await;
    let (_short, job) = server.start(completion(json!({"max_tokens": 30, "ignore_eos": true}))).await;
    let waiting = server.enqueue(completion(json!({}))).await;
    job.answer();
    assert_eq!(server.answering(waiting.reply()).await.status, 200);
}

#[tokio::test]
async fn the_queue_is_bounded_in_bytes() {
    let server = Setup::limiting(|limits| limits.bytes = 1 << 20).start().await;
    let padded = || completion(json!({"user": "x".repeat(600_000)}));
    let _running = server.start(completion(json!({}))).await;
    let _waiting = server.enqueue(padded()).await;
    assert_told_to_come_back(&server.ask(padded()).await, "queue_full");
}

#[tokio::test]
async fn a_client_that_stops_reading_holds_no_replica() {
    let server = Setup::default().start().await;
    let (unread, mut job) = server.start(completion(json!({"stream": true}))).await;
    // More than any socket's buffers hold.
    let word = "n".repeat(10_000);
    (0..CONTEXT).for_each(|_| job.say(&word));
    job.finish();
    until(|| server.ended("completed") == 1.0).await;
    assert_eq!(server.ask(completion(json!({}))).await.status, 200);
    let reply = unread.reply().await;
    assert!(reply.text.len() > CONTEXT * word.len() && reply.text.ends_with("data: [DONE]\n\n"));
}
