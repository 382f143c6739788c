//! The last five minutes, so that the page has them from the moment that it opens.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use serde::Serialize;
use serde_json::{Value, json};

use crate::dispatch::pool::{Pool, Snapshot};
use crate::dispatch::replica::Work;
use crate::observe::Observer;

const STEP: Duration = Duration::from_secs(2);
const POINTS: usize = 150;

#[derive(Default, Serialize)]
struct Point {
    waiting: usize,
    /// Since the point before.
    refused: u64,
    /// By model, a replica's tokens a second in prefill and in decode. A model that did neither is left out.
    speeds: BTreeMap<String, [Option<f64>; 2]>,
    /// The worst replica's.
    local_memory_ratio: Option<f64>,
}

/// One model's counters, or what they were at the point before.
#[derive(Clone, Copy, Default)]
struct Totals {
    refused: u64,
    /// Of the finished requests, in prefill and in decode.
    work: [Work; 2],
}

impl Totals {
    fn of(pool: &Snapshot) -> Self {
        let mut totals = Self { refused: pool.model.metrics.outcomes.refused(), ..Self::default() };
        for (_, replica) in &pool.replicas {
            for (total, own) in totals.work.iter_mut().zip([replica.prefill, replica.decode]) {
                *total = Work { tokens: total.tokens + own.tokens, seconds: total.seconds + own.seconds };
            }
        }
        totals
    }

    /// Of the requests that run, or else of those that have ended since `before`.
    fn speeds(self, before: Self, pool: &Pool) -> [Option<f64>; 2] {
        let running = Vec::from_iter(
            pool.requests().iter().filter_map(|request| Some(request.progress().run?.speeds())),
        );
        [0, 1].map(|phase| {
            let live = Vec::from_iter(running.iter().filter_map(|speeds| speeds[phase]));
            let (now, before) = (self.work[phase], before.work[phase]);
            let (tokens, seconds) = (now.tokens - before.tokens, now.seconds - before.seconds);
            let ended = (tokens > 0.0 && seconds > 0.0).then(|| tokens / seconds);
            (!live.is_empty()).then(|| live.iter().sum::<f64>() / live.len() as f64).or(ended)
        })
    }
}

#[derive(Default)]
pub(crate) struct History(Mutex<VecDeque<Point>>);

impl History {
    pub(crate) async fn keep(observer: Arc<Observer>) {
        let (mut ticks, mut past, mut refused_early) =
            (tokio::time::interval(STEP), BTreeMap::<String, Totals>::new(), 0);
        loop {
            ticks.tick().await;
            let without_model = observer.fleet.without_model.refused();
            let mut point = Point {
                refused: without_model - std::mem::replace(&mut refused_early, without_model),
                ..Point::default()
            };
            for pool in observer.fleet.offered() {
                let snapshot = pool.snapshot();
                let (name, now) = (snapshot.model.id(), Totals::of(&snapshot));
                let before = past.insert(name.into(), now).unwrap_or_default();
                point.waiting += snapshot.waiting;
                point.refused += now.refused.saturating_sub(before.refused);
                let speeds = Some(now.speeds(before, &pool)).filter(|speeds| *speeds != [None; 2]);
                point.speeds.extend(speeds.map(|speeds| (name.into(), speeds)));
                let ratios = snapshot
                    .replicas
                    .iter()
                    .filter_map(|(_, replica)| replica.worker.proof.as_ref()?.local_memory_ratio);
                point.local_memory_ratio = ratios.chain(point.local_memory_ratio).reduce(f64::min);
            }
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
    Json(json!({"capacity": POINTS, "step_seconds": STEP.as_secs(), "points": *observer.history.lock()}))
}
