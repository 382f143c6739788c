//! The last five minutes, so that the page has them from the moment that it opens.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use serde::Serialize;
use serde_json::{Value, json};

use crate::dispatch::replica::{Replica, Work};
use crate::observe::Observer;

const STEP: Duration = Duration::from_secs(2);
const POINTS: usize = 150;

#[derive(Serialize)]
struct Point {
    waiting: usize,
    /// A replica's tokens a second, in the requests that ended since the point before.
    prefill: Option<f64>,
    decode: Option<f64>,
    /// The worst replica's.
    local_memory_ratio: Option<f64>,
}

#[derive(Default)]
pub(crate) struct History(Mutex<VecDeque<Point>>);

impl History {
    pub(crate) async fn keep(observer: Arc<Observer>) {
        let (mut ticks, mut prefill, mut decode) =
            (tokio::time::interval(STEP), Work::default(), Work::default());
        loop {
            ticks.tick().await;
            let pools = observer.fleet.snapshots();
            let replicas = || pools.iter().flat_map(|pool| &pool.replicas).map(|(_, replica)| replica);
            let rate_since = |last: &mut Work, work: fn(&Replica) -> Work| {
                let add =
                    |a: Work, b: Work| Work { tokens: a.tokens + b.tokens, seconds: a.seconds + b.seconds };
                let now = replicas().map(work).fold(Work::default(), add);
                let before = std::mem::replace(last, now);
                (now.tokens > before.tokens)
                    .then(|| (now.tokens - before.tokens) / (now.seconds - before.seconds))
            };
            let ratios = replicas().filter_map(|replica| replica.worker.proof.as_ref()?.local_memory_ratio);
            let point = Point {
                waiting: pools.iter().map(|pool| pool.waiting).sum(),
                prefill: rate_since(&mut prefill, |replica| replica.prefill),
                decode: rate_since(&mut decode, |replica| replica.decode),
                local_memory_ratio: ratios.reduce(f64::min),
            };
            let mut points = observer.history.lock();
            if points.len() == POINTS {
                points.pop_front();
            }
            points.push_back(point);
        }
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Point>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) async fn points(State(observer): State<Arc<Observer>>) -> Json<Value> {
    Json(json!({"capacity": POINTS, "points": *observer.history.lock()}))
}
