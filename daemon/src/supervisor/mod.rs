//! Keeps one worker alive for each replica.

mod backoff;
mod process;

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use numaserve_protocol::{Loaded, StartFailure, WorkerSpec};
use numaserve_router::{Fleet, Serving, WorkerHandle};
use tokio::sync::watch;

use crate::launcher::Launcher;
use crate::locality::Locality;
use crate::plan::ReplicaPlan;
use crate::topology::Machine;
use backoff::Backoff;
use process::WorkerProcess;

/// A worker failed before any had served, so the model or the settings are at fault and a restart is futile.
#[derive(Debug, thiserror::Error)]
#[error("cannot load {}: {failure}", model.display())]
pub struct LoadError {
    model: PathBuf,
    failure: Failure,
}

impl LoadError {
    pub fn is_permanent(&self) -> bool {
        matches!(self.failure, Failure::Refused(StartFailure { permanent: true, .. }))
    }
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("{}", .0.reason)]
    Refused(StartFailure),
    #[error("the worker could not be run: {0}")]
    Process(#[from] std::io::Error),
    #[error("the worker was killed with SIGKILL, which the kernel sends when a node's memory is full")]
    Killed,
    #[error("the worker ended ({status}){last_words}")]
    Exited { status: std::process::ExitStatus, last_words: String },
    #[error("the worker broke off a request or would not stop one")]
    Condemned,
}

/// What the supervisors of all replicas share.
pub struct Shared {
    pub machine: Arc<Machine>,
    pub fleet: Arc<Fleet>,
    /// Set by the first worker that loads.
    pub model_has_loaded: AtomicBool,
    /// Set when the workers are to end.
    pub stop: watch::Sender<bool>,
}

pub struct Supervisor {
    pub shared: Arc<Shared>,
    pub replica: usize,
    pub plan: ReplicaPlan,
    pub spec: WorkerSpec,
}

impl Supervisor {
    /// Returns once told to stop, with the worker ended and reaped.
    pub async fn run(self) -> Result<(), LoadError> {
        let launcher = Launcher::new(Arc::clone(&self.shared.machine), self.replica, self.plan.clone());
        let mut backoff = Backoff::default();
        loop {
            let mut ready_at = None;
            let Err(failure) = self.run_one_worker(&launcher, &mut ready_at).await else { return Ok(()) };
            if !self.shared.model_has_loaded.load(Ordering::Relaxed) {
                return Err(LoadError { model: self.spec.model, failure });
            }
            let delay = backoff.after_serving(ready_at.map(|at| at.elapsed()).unwrap_or_default());
            tracing::error!("replica {} is down: {failure}; restarting it in {delay:?}", self.replica);
            if tokio::time::timeout(delay, self.told_to_stop()).await.is_ok() {
                return Ok(());
            }
        }
    }

    async fn run_one_worker(
        &self,
        launcher: &Launcher,
        ready_at: &mut Option<Instant>,
    ) -> Result<(), Failure> {
        let mut worker = WorkerProcess::launch(launcher, &self.spec).await?;
        let handle = self.shared.fleet.worker_started(self.replica, worker.pid());
        let ended = tokio::select! {
            biased;
            () = self.told_to_stop() => Ok(()),
            failure = self.watch(&mut worker, &handle, ready_at) => Err(failure),
        };
        drop(handle);
        // A worker has nothing to save, so it needs no gentler signal.
        worker.kill().await?;
        ended
    }

    async fn watch(
        &self,
        worker: &mut WorkerProcess,
        handle: &WorkerHandle,
        ready_at: &mut Option<Instant>,
    ) -> Failure {
        match worker.start_report().await {
            Some(Ok(loaded)) => handle.ready(self.announce(worker, loaded).await),
            Some(Err(reason)) => return Failure::Refused(reason),
            None => return Self::exit_of(worker).await,
        }
        *ready_at = Some(Instant::now());
        self.shared.model_has_loaded.store(true, Ordering::Relaxed);
        let condemned = async {
            handle.condemned().await;
            // A request sees a dying worker's socket close before we see its exit, which says more.
            tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        };
        tokio::select! {
            failure = Self::exit_of(worker) => failure,
            () = condemned => Failure::Condemned,
        }
    }

    async fn announce(&self, worker: &WorkerProcess, loaded: Loaded) -> Serving {
        let (pid, nodes) = (worker.pid(), self.plan.nodes.clone());
        // The kernel walks every page for this.
        let found = tokio::task::spawn_blocking(move || Locality::of(pid?, &nodes)).await.ok().flatten();
        let (ratio, memory_bound) = (found.map(|found| found.ratio), found.is_some_and(|found| found.bound));
        tracing::info!(
            nodes = ?self.plan.nodes,
            threads = self.plan.cores.len(),
            kernels = %loaded.kernels,
            context = loaded.context,
            local_memory = %ratio.map_or("unknown".into(), |ratio| format!("{:.1}%", 100.0 * ratio)),
            "replica {} is ready",
            self.replica,
        );
        Serving { socket: self.spec.socket.clone(), loaded, local_memory_ratio: ratio, memory_bound }
    }

    async fn exit_of(worker: &mut WorkerProcess) -> Failure {
        match worker.exit().await {
            Err(error) => error.into(),
            Ok((status, _)) if status.signal() == Some(nix::libc::SIGKILL) => Failure::Killed,
            Ok((status, lines)) => {
                Failure::Exited { status, last_words: lines.iter().flat_map(|line| ["; ", line]).collect() }
            }
        }
    }

    async fn told_to_stop(&self) {
        drop(self.shared.stop.subscribe().wait_for(|&stop| stop).await);
    }
}
