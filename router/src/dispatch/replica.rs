//! What is known of one replica: what was planned, and what was then seen.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use numaserve_protocol::{Loaded, Timings};
use serde::Serialize;
use tokio::time::Instant;

use crate::dispatch::scheduler::{Claim, Residence};
use crate::dispatch::worker::Worker;

/// Where a replica is meant to run, in OS indexes.
#[derive(Clone, Debug, Default)]
pub struct Seat {
    /// Unique among all models' replicas, but for a moment in a reload.
    pub id: usize,
    /// Among its model's replicas, which know each other by this.
    pub place: usize,
    /// The id of the model that its worker has, which during a reload may not be its pool's.
    pub model: String,
    /// The name that the model's source implies.
    pub source: String,
    /// Replicas with the same number prepare a request identically, and so can run each other's jobs.
    pub edition: u64,
    pub sockets: Vec<usize>,
    pub nodes: Vec<usize>,
    pub cpus: Vec<usize>,
    pub prefill_threads: usize,
    pub decode_threads: usize,
    pub claim: Claim,
}

impl Seat {
    pub(crate) fn is_on_demand(&self) -> bool {
        self.claim.residence != Residence::Always
    }
}

/// What the kernel says of a worker. The ratios are parts of its anonymous memory.
#[derive(Clone, Debug, Default)]
pub struct Proof {
    /// No thread may run outside the seat's CPUs.
    pub cpus_bound: bool,
    /// All of its memory has the planned policy.
    pub memory_bound: bool,
    pub memory_policy: Option<String>,
    pub local_memory_ratio: Option<f64>,
    pub huge_page_ratio: f64,
    pub locked_memory_ratio: f64,
    pub resident_bytes: u64,
    pub swapped_bytes: u64,
    /// What it shares with the replicas that it helps.
    pub mailbox_bytes: u64,
    /// Of a split model.
    pub shares: Vec<ShareProof>,
    /// Empty if it is where it should be.
    pub problems: Vec<String>,
}

/// The weights that are bound to one node.
#[derive(Clone, Debug, Serialize)]
pub struct ShareProof {
    pub node: usize,
    pub bytes: u64,
    pub local_memory_ratio: Option<f64>,
}

#[derive(Clone, Default)]
pub(crate) struct Replica {
    pub seat: Seat,
    pub loads: u64,
    pub failures: u64,
    pub restarts: u64,
    pub prefill: Work,
    pub decode: Work,
    pub last_failure: Option<(&'static str, Instant)>,
    pub last_load_failed: bool,
    pub worker: WorkerRecord,
}

/// Totals over all completed requests.
#[derive(Clone, Copy, Default)]
pub(crate) struct Work {
    pub tokens: f64,
    pub seconds: f64,
}

impl Replica {
    pub(crate) fn note(&mut self, timings: Timings) {
        self.prefill.tokens += timings.prompt_n as f64;
        self.prefill.seconds += timings.prompt_ms / 1e3;
        // The first token comes from the prefill.
        self.decode.tokens += timings.decoded() as f64;
        self.decode.seconds += timings.predicted_ms / 1e3;
    }
}

/// Starts afresh with each worker process.
#[derive(Clone, Default)]
pub(crate) struct WorkerRecord {
    pub pid: Option<u32>,
    /// Set while the worker may be given requests.
    pub client: Option<Worker>,
    pub loaded: Option<Arc<Loaded>>,
    /// How much of its context the running request fills.
    pub tokens_in_use: Arc<AtomicUsize>,
    pub proof: Option<Proof>,
    pub has_answered: bool,
    pub cache_bytes: u64,
    /// The id of the replica that it is helping, as of the last second.
    pub lending_to: Option<usize>,
}

impl WorkerRecord {
    /// A request with several prompts can have more tokens than a context holds.
    pub(crate) fn tokens_in_use(&self) -> usize {
        self.tokens_in_use
            .load(Ordering::Relaxed)
            .min(self.loaded.as_ref().map_or(0, |loaded| loaded.context))
    }
}
