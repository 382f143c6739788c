//! What is known of one replica: what was planned, and what was then seen.

use numaserve_protocol::Loaded;

use crate::worker::Worker;

/// Where a replica is meant to run, in OS indexes.
#[derive(Clone, Debug, Default)]
pub struct Seat {
    /// Unique among all models' replicas.
    pub id: usize,
    pub nodes: Vec<usize>,
    pub cpus: Vec<usize>,
    pub prefill_threads: usize,
    pub decode_threads: usize,
}

/// What the kernel says of a worker. The ratios are shares of its anonymous memory.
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
    /// Empty if it is where it should be.
    pub problems: Vec<String>,
}

#[derive(Clone, Default)]
pub(crate) struct Replica {
    pub seat: Seat,
    pub starts: u64,
    pub last_failure: Option<&'static str>,
    pub worker: WorkerRecord,
}

/// Starts afresh with each worker process.
#[derive(Clone, Default)]
pub(crate) struct WorkerRecord {
    pub pid: Option<u32>,
    /// Its socket and its report, once it can serve.
    pub serving: Option<(Worker, Loaded)>,
    pub proof: Option<Proof>,
    pub has_answered: bool,
    pub cache_bytes: u64,
}
