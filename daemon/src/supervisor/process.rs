//! Starts worker processes that are bound from birth and cannot outlive the daemon.

use std::collections::VecDeque;
use std::io;
use std::process::{ExitStatus, Stdio};
use std::sync::{Arc, mpsc};

use nix::errno::Errno;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::{getpid, getppid};
use numaserve_protocol::{StartReport, WorkerSpec};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStderr, Command};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::plan::ReplicaPlan;
use crate::topology::Machine;

const KEPT_ERROR_LINES: usize = 4;

type Order = (Command, oneshot::Sender<io::Result<Child>>);

/// A thread that starts one replica's workers. They inherit its CPUs and its memory policy, and the kernel
/// kills them when it ends, so it is one that lasts.
pub struct Launcher {
    orders: mpsc::Sender<Order>,
}

impl Launcher {
    pub fn new(machine: Arc<Machine>, replica: usize, plan: ReplicaPlan) -> Self {
        let (orders, next_order) = mpsc::channel::<Order>();
        let runtime = tokio::runtime::Handle::current();
        std::thread::spawn(move || {
            let _runtime = runtime.enter();
            if let Err(error) = machine.bind_this_thread(&plan) {
                tracing::warn!("replica {replica} runs unbound: {error}");
            }
            for (mut command, reply) in next_order {
                drop(reply.send(command.spawn()));
            }
        });
        Self { orders }
    }

    pub async fn launch(&self, spec: &WorkerSpec) -> io::Result<WorkerProcess> {
        // The last worker's socket is in the way, if there was one.
        drop(std::fs::remove_file(&spec.socket));
        let (reply, child) = oneshot::channel();
        self.orders
            .send((worker_command(spec)?, reply))
            .map_err(|_| io::Error::other("its launcher has ended"))?;
        let mut child = child.await.map_err(io::Error::other)??;
        let last_errors = tokio::spawn(last_lines(child.stderr.take().expect("stderr is piped")));
        Ok(WorkerProcess { child, last_errors })
    }
}

fn worker_command(spec: &WorkerSpec) -> io::Result<Command> {
    // Not the binary's path: an upgrade may have put another version there.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("numaserve").arg("worker").arg(serde_json::to_string(spec)?);
    // On a failed assertion ggml would run a debugger, whose output could show a prompt.
    command.env("GGML_NO_BACKTRACE", "1");
    // In a group of its own, it is spared the terminal's Ctrl-C and can finish its request.
    command.process_group(0).kill_on_drop(true);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let daemon = getpid();
    let die_with_daemon = move || {
        set_pdeathsig(Signal::SIGKILL)?;
        if getppid() == daemon { Ok(()) } else { Err(Errno::ESRCH.into()) }
    };
    // SAFETY: between fork and exec the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(die_with_daemon) };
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
