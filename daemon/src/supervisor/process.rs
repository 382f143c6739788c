//! A worker process, as its supervisor sees it.

use std::collections::VecDeque;
use std::io;
use std::process::{ExitStatus, Stdio};

use numaserve_protocol::{StartReport, WorkerSpec};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStderr, Command};
use tokio::task::JoinHandle;

use crate::launcher::{Launcher, own_command};

const KEPT_ERROR_LINES: usize = 4;

fn worker_command(spec: &WorkerSpec) -> io::Result<Command> {
    let mut command = Command::from(own_command());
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
    child: Child,
    last_errors: JoinHandle<VecDeque<String>>,
}

impl WorkerProcess {
    pub async fn launch(launcher: &Launcher, spec: &WorkerSpec) -> io::Result<Self> {
        // The last worker's socket is in the way, if there was one.
        drop(std::fs::remove_file(&spec.socket));
        let mut child = launcher.spawn(worker_command(spec)?).await?;
        let last_errors = tokio::spawn(last_lines(child.stderr.take().expect("stderr is piped")));
        Ok(Self { child, last_errors })
    }

    pub fn pid(&self) -> Option<u32> {
        self.child.id()
    }

    /// `None` if the worker ended without a word.
    pub async fn start_report(&mut self) -> Option<StartReport> {
        let mut lines = BufReader::new(self.child.stdout.as_mut()?).lines();
        loop {
            if let Ok(report) = serde_json::from_str(&lines.next_line().await.ok()??) {
                return Some(report);
            }
        }
    }

    /// Waits for the exit, and gives the last lines of its standard error too.
    pub async fn exit(&mut self) -> io::Result<(ExitStatus, VecDeque<String>)> {
        Ok((self.child.wait().await?, (&mut self.last_errors).await?))
    }

    /// Ends and reaps the worker, if it has not ended already.
    pub async fn kill(mut self) -> io::Result<()> {
        if self.pid().is_some() { self.child.kill().await } else { Ok(()) }
    }
}
