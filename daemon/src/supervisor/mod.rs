//! Starts one replica's worker when the scheduler says so, checks its placement and progress, and restarts it.
//! It may use `plan`, `config` and `host`.

mod backoff;
mod core_flag;
mod failure;
mod held_files;
mod pages;
mod placement;
mod process;
mod siblings;
mod stall;

use std::future::{pending, ready};
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::{Duration, Instant};

use numaserve_protocol::{Loaded, Progress, WorkerSpec};
use numaserve_router::{Probe, Proof, Slot, WorkerHandle};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use crate::config::{Placement, Supervision};
use crate::display::{percent, ranges};
use crate::error::Error;
use crate::host::launcher::Launcher;
use crate::plan::ReplicaPlan;
pub use backoff::Backoff;
use failure::Failure;
pub use held_files::HeldFiles;
pub use pages::held_bytes;
use placement::read_placement;
use process::{OomKills, WorkerProcess};
pub use siblings::Siblings;
use stall::{Sign, sign_of_loading, stalled};

/// A dying worker's socket closes before its exit status is known, and the status explains more.
const WAIT_FOR_EXIT: Duration = Duration::from_millis(500);
const WAIT_FOR_SAVING: Duration = Duration::from_secs(5);
const SAVING_POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Supervisor {
    /// A reader has none.
    pub plan: Option<ReplicaPlan>,
    pub spec: WorkerSpec,
    pub files: Arc<HeldFiles>,
    /// Told when only a new edition of the model can bring the replica back.
    pub files_changed: Arc<Notify>,
    pub settings: watch::Receiver<Supervision>,
    pub launcher: Launcher,
    pub slot: Slot,
    pub siblings: Arc<Siblings>,
    pub stop: watch::Receiver<Option<Stop>>,
}

/// How a supervisor is to end its worker.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stop {
    AfterItsRequest,
    Now,
}

/// How far one worker got.
#[derive(Default)]
struct WorkerHistory {
    ready_at: Option<Instant>,
    has_answered: bool,
    /// As it chose, or else as the one before it did.
    streaming: Option<String>,
}

impl Supervisor {
    /// Returns once told to stop, with the worker ended and reaped.
    pub async fn run(self) -> Result<(), Error> {
        let flag = self.spec.lending.as_ref().map(|lending| &lending.core_flags[lending.own_place]);
        let result = tokio::select! {
            result = self.keep_worker() => result,
            never = core_flag::keep(flag, self.slot.are_cores_taken()) => match never {},
        };
        drop(std::fs::remove_file(&self.spec.socket));
        drop(std::fs::remove_dir_all(HeldFiles::links_folder(&self.spec)));
        result
    }

    async fn keep_worker(&self) -> Result<(), Error> {
        let (mut backoff, mut has_failed, mut history) =
            (Backoff::default(), false, WorkerHistory::default());
        let mut has_seen_change = false;
        loop {
            tokio::select! {
                biased;
                () = self.told(Stop::AfterItsRequest) => return Ok(()),
                () = self.slot.until_needed() => {}
            }
            history = WorkerHistory { streaming: history.streaming, ..WorkerHistory::default() };
            let ended = self.run_one_worker(&mut history).await;
            let would_fail_again = match ended.as_ref().err().filter(|_| history.ready_at.is_none()) {
                None | Some(Failure::Killed) => false,
                // A new edition is on its way, unless the new file is bad.
                Some(Failure::FileChanged) => std::mem::replace(&mut has_seen_change, true),
                Some(_) => true,
            };
            if would_fail_again {
                self.slot.load_failed();
            }
            self.slot.vacated();
            let Err(failure) = ended else { continue };
            if self.siblings.give_up_after(&failure, &mut has_failed) {
                let (reason, permanent) = (failure.to_string(), failure.is_permanent());
                return Err(Error::Load { model: self.spec.model_files[0].clone(), reason, permanent });
            }
            self.slot.failed(failure.name());
            let served = history.ready_at.map(|at| at.elapsed()).unwrap_or_default();
            let delay = backoff.after_serving(served, history.has_answered);
            tracing::error!("{} is down: {failure}; restarting it in {delay:?}", self.slot.title());
            if timeout(delay, self.told(Stop::AfterItsRequest)).await.is_ok() {
                return Ok(());
            }
            self.slot.rested();
        }
    }

    /// Ends well if the worker was told to stop or to unload.
    async fn run_one_worker(&self, history: &mut WorkerHistory) -> Result<(), Failure> {
        self.check_files()?;
        let oom_kills = OomKills::now();
        let spec = WorkerSpec { streaming: history.streaming.clone(), ..self.spec.clone() };
        let mut worker = WorkerProcess::launch(&self.launcher, &spec, &self.files).await?;
        let (handle, _mark) =
            (self.slot.worker_started(worker.pid), self.plan.as_ref().map(|_| self.files.mark_loaded()));
        let ended = tokio::select! {
            biased;
            () = self.wind_down(&handle) => Ok(()),
            failure = self.watch(&mut worker, &handle, &oom_kills, history) => Err(failure),
        };
        history.has_answered = handle.has_answered();
        drop(handle);
        let Some(status) = self.kill(worker).await else { return Ok(()) };
        let status = status?;
        ended.map_err(|failure| match failure {
            // Freeing a large model outlasts the wait for its exit.
            Failure::Killed | Failure::Unresponsive if oom_kills.could_explain(status) => {
                Failure::OutOfMemory
            }
            other => other,
        })
    }

    fn check_files(&self) -> Result<(), Failure> {
        if self.files.are_intact() {
            return Ok(());
        }
        self.files_changed.notify_one();
        Err(Failure::FileChanged)
    }

    /// Once told to stop or to unload, waits for what the worker may finish: its request, and its writing to the disk.
    async fn wind_down(&self, handle: &WorkerHandle) {
        tokio::select! {
            () = async { self.told(Stop::AfterItsRequest).await; handle.retire().await } => {}
            () = self.told(Stop::Now) => {}
            () = handle.unloaded() => tracing::info!("{} is unloaded", self.slot.title()),
        }
        let saved = async {
            while matches!(handle.probe(&self.spec.socket).await, Probe::Answer(Progress::Saving)) {
                sleep(SAVING_POLL_INTERVAL).await;
            }
        };
        if self.spec.prompt_cache.disk.is_some() {
            drop(timeout(WAIT_FOR_SAVING, saved).await);
        }
    }

    /// Uses SIGKILL, since a worker's writes are atomic. `None` if we must stop before the process is gone.
    async fn kill(&self, worker: WorkerProcess) -> Option<std::io::Result<ExitStatus>> {
        let give_up = async {
            sleep(self.settings().stall).await;
            self.slot.failed(Failure::Unresponsive.name());
            tracing::error!(
                "{}'s worker is stuck in the kernel, and holds its memory until it dies",
                self.slot.title()
            );
            self.told(Stop::Now).await;
        };
        tokio::select! {
            status = worker.kill() => Some(status),
            () = give_up => None,
        }
    }

    async fn watch(
        &self,
        worker: &mut WorkerProcess,
        handle: &WorkerHandle,
        oom_kills: &OomKills,
        history: &mut WorkerHistory,
    ) -> Failure {
        let (pid, limit) = (worker.pid, self.settings().stall);
        let loaded = tokio::select! {
            report = worker.start_report() => match report {
                Some(Ok(loaded)) => loaded,
                Some(Err(reason)) => return Failure::Refused(reason),
                None => return worker.ending().await,
            },
            () = stalled(limit, || ready(sign_of_loading(pid))) => return Failure::Stalled(limit),
        };
        if let Err(failure) = self.check_files() {
            return failure;
        }
        self.siblings.loaded();
        history.streaming.clone_from(&loaded.streaming);
        let serve = async {
            let mut placement = None;
            if let Some(plan) = &self.plan {
                let proof = placement.insert(self.first_placement(pid).await);
                handle.proved(proof.clone());
                if let Some(failure) = self.judge(proof, &[]) {
                    return failure;
                }
                self.announce(plan, &loaded, proof);
            }
            handle.ready(self.spec.socket.clone(), loaded);
            self.siblings.ready();
            history.ready_at = Some(Instant::now());
            match placement {
                Some(placement) => self.keep_checking_placement(pid, handle, placement).await,
                None => pending().await,
            }
        };
        tokio::select! {
            failure = worker.ending() => match failure {
                // A runtime's log may quote a prompt.
                Failure::Exited { status, .. } if self.spec.engine.runtime.is_some() => {
                    Failure::Exited { status, stderr_tail: String::new() }
                }
                failure => failure,
            },
            failure = serve => failure,
            failure = self.stall_in_service(handle, oom_kills) => failure,
            () = async { handle.condemned().await; sleep(WAIT_FOR_EXIT).await } => Failure::Unresponsive,
        }
    }

    async fn stall_in_service(&self, handle: &WorkerHandle, oom_kills: &OomKills) -> Failure {
        let mut settings = self.settings.clone();
        loop {
            let limit = settings.borrow_and_update().stall;
            tokio::select! {
                () = stalled(limit, || self.sign_of_serving(handle, oom_kills)) => return Failure::Stalled(limit),
                Ok(()) = settings.changed() => {}
            }
        }
    }

    async fn sign_of_serving(&self, handle: &WorkerHandle, oom_kills: &OomKills) -> Sign<Progress> {
        let before = OomKills::so_far();
        match handle.probe(&self.spec.socket).await {
            Probe::Silence => Sign::Silence,
            Probe::NotSent => Sign::Resting,
            Probe::Answer(progress) => {
                oom_kills.survived(before);
                if matches!(progress, Progress::Idle | Progress::Lending { .. } | Progress::Saving) {
                    Sign::Resting
                } else {
                    Sign::Mark(progress)
                }
            }
        }
    }

    /// Completes only under strict placement, once a misplaced worker has finished its request.
    async fn keep_checking_placement(&self, pid: u32, handle: &WorkerHandle, mut last: Proof) -> Failure {
        loop {
            sleep(self.settings().placement_check).await;
            // It could be read before, so the worker is dying or we are short of descriptors.
            let Some(placement) = self.read_placement(pid).await else { continue };
            handle.proved(placement.clone());
            if let Some(failure) = self.judge(&placement, &last.problems) {
                handle.retire().await;
                return failure;
            }
            last = placement;
        }
    }

    async fn first_placement(&self, pid: u32) -> Proof {
        if let Some(placement) = self.read_placement(pid).await {
            return placement;
        }
        // The worker is probably dying. Wait, so that its exit is reported instead of this.
        sleep(WAIT_FOR_EXIT).await;
        Proof {
            problems: vec!["the kernel's account of it in /proc cannot be read".into()],
            ..Proof::default()
        }
    }

    async fn read_placement(&self, pid: u32) -> Option<Proof> {
        let plan = self.plan.clone()?;
        tokio::task::spawn_blocking(move || read_placement(pid, &plan)).await.ok()?
    }

    fn judge(&self, Proof { problems, .. }: &Proof, known: &[String]) -> Option<Failure> {
        if problems.len() > known.len() {
            if self.settings().placement == Placement::Strict {
                return Some(Failure::Misplaced(problems.clone()));
            }
            tracing::warn!("{} is misplaced: {}", self.slot.title(), problems.join(", and "));
        }
        None
    }

    fn announce(&self, plan: &ReplicaPlan, loaded: &Loaded, placement: &Proof) {
        let speculation =
            if loaded.speculation.is_empty() { "off".into() } else { loaded.speculation.join("+") };
        let declined = Some(plan.footprint.declined_share()).filter(|&share| share > 0.0).map(percent);
        tracing::info!(
            model = plan.name,
            nodes = %ranges(&plan.nodes),
            prefill_threads = plan.threads.prefill.len(),
            decode_threads = plan.threads.decode.len(),
            kernels = %loaded.kernels,
            weights_left_to_llama_cpp = declined.map(tracing::field::display),
            speculation = %speculation,
            context = loaded.context,
            tool_mode = %loaded.tool_mode,
            sees_images = self.spec.engine.projector.as_ref().map(|_| loaded.sees),
            local_memory = %placement.local_memory_ratio.map_or("unknown".into(), percent),
            "{} is ready",
            self.slot.title(),
        );
        for warning in &loaded.warnings {
            tracing::warn!("{} {warning}", self.slot.title());
        }
    }

    fn settings(&self) -> Supervision {
        *self.settings.borrow()
    }

    /// Completes once `stop`, or a more urgent stop, has been requested.
    async fn told(&self, stop: Stop) {
        drop(self.stop.clone().wait_for(|&told| told >= Some(stop)).await);
    }
}
