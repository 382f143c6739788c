//! Starting a worker.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum KernelChoice {
    /// The fastest of ours that the CPU can run.
    #[default]
    Auto,
    Avx2,
    /// llama.cpp's own code.
    Off,
}

/// A worker's one argument.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerSpec {
    pub model: PathBuf,
    pub socket: PathBuf,
    pub context: Option<usize>,
    /// One compute thread is pinned to each.
    pub compute_cpus: Vec<usize>,
    pub kernels: KernelChoice,
}

/// The one line of JSON that a worker prints: when it can serve, or why it cannot.
pub type StartReport = Result<Loaded, StartFailure>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StartFailure {
    pub reason: String,
    /// The model or the settings are at fault, not the state of the machine.
    pub permanent: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Loaded {
    pub kernels: String,
    pub context: usize,
}
