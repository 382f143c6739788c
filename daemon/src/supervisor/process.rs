//! A worker process, as its supervisor sees it.

use std::collections::VecDeque;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::sync::atomic::{AtomicI64, Ordering};

use nix::libc::SIGKILL;
use numaserve_protocol::{StartReport, WorkerSpec};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStderr, Command};
use tokio::task::JoinHandle;

use super::HeldFiles;
use super::failure::Failure;
use crate::host::launcher::{Launcher, own_command, pass_on};

const KEPT_ERROR_LINES: usize = 4;

fn worker_command(spec: &WorkerSpec, files: &HeldFiles) -> io::Result<Command> {
    let (mut command, spec) = (Command::from(own_command()), &files.in_place_of_paths(spec)?);
    pass_on(command.as_std_mut(), files.descriptors());
    command.arg("worker").arg(serde_json::to_string(spec)?).kill_on_drop(true);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Ok(command)
}

async fn last_lines(stderr: ChildStderr) -> VecDeque<String> {
    let (mut lines, mut kept) = (BufReader::new(stderr).split(b'\n'), VecDeque::new());
    while let Ok(Some(line)) = lines.next_segment().await {
        kept.push_back(String::from_utf8_lossy(&line).trim().to_owned());
        kept.retain(|line| !line.is_empty());
        kept.drain(..kept.len().saturating_sub(KEPT_ERROR_LINES));
    }
    kept
}

pub struct WorkerProcess {
    pub pid: u32,
    child: Child,
    last_errors: JoinHandle<VecDeque<String>>,
}

impl WorkerProcess {
    pub async fn launch(launcher: &Launcher, spec: &WorkerSpec, files: &HeldFiles) -> io::Result<Self> {
        // The last worker's socket is in the way, if there was one.
        drop(std::fs::remove_file(&spec.socket));
        let mut child = launcher.spawn(worker_command(spec, files)?).await?;
        let last_errors = tokio::spawn(last_lines(child.stderr.take().expect("stderr is piped")));
        Ok(Self { pid: child.id().expect("it has not been waited for"), child, last_errors })
    }

    /// `None` if the worker exited before it reported.
    pub async fn start_report(&mut self) -> Option<StartReport> {
        let mut lines = BufReader::new(self.child.stdout.as_mut()?).lines();
        loop {
            if let Ok(report) = serde_json::from_str(&lines.next_line().await.ok()??) {
                return Some(report);
            }
        }
    }

    /// Waits for the exit.
    pub async fn ending(&mut self) -> Failure {
        match self.child.wait().await {
            Err(error) => error.into(),
            Ok(status) if status.signal() == Some(SIGKILL) => Failure::Killed,
            Ok(status) => {
                let lines = (&mut self.last_errors).await.unwrap_or_default();
                Failure::Exited { status, stderr_tail: lines.iter().flat_map(|line| ["; ", line]).collect() }
            }
        }
    }

    /// Ends and reaps the worker, if it has not ended already.
    pub async fn kill(mut self) -> io::Result<ExitStatus> {
        if self.child.id().is_some() {
            self.child.start_kill()?;
        }
        self.child.wait().await
    }
}

/// How many processes the kernel had killed for memory when a worker was last known to be alive.
pub struct OomKills(AtomicI64);

impl OomKills {
    pub fn now() -> Self {
        Self(Self::so_far().into())
    }

    pub fn so_far() -> i64 {
        procfs::vmstat().ok().and_then(|counts| counts.get("oom_kill").copied()).unwrap_or_default()
    }

    pub fn survived(&self, kills: i64) {
        self.0.store(kills, Ordering::Relaxed);
    }

    pub fn could_explain(&self, status: ExitStatus) -> bool {
        status.signal() == Some(SIGKILL) && Self::so_far() > self.0.load(Ordering::Relaxed)
    }
}
