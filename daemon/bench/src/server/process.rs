//! A child process whose output is kept, and that ends when it is dropped.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use numaserve_protocol::measure::Measurement;
use serde::de::DeserializeOwned;

use crate::BenchError;

/// Variables that would change a server's settings without showing in the report.
const SETTING_PREFIXES: [&str; 2] = ["LLAMA_", "NUMASERVE_"];
const KEPT_LINES: usize = 3;
const STOP_GRACE: Duration = Duration::from_secs(60);
const STOP_INTERVAL: Duration = Duration::from_millis(10);

/// Where the benchmark's processes run.
pub trait Host {
    /// The `numaserve` binary, with no arguments yet.
    fn numaserve(&self) -> Command;
    /// Starts a process on one replica's CPUs and memory, in any directory. It must not outlive this one.
    fn spawn(&self, command: Command) -> io::Result<Child>;
}

pub(crate) struct Process {
    child: Child,
    /// Both streams. Not a pipe, whose reader would take time from the cores under test.
    output: File,
}

impl Process {
    pub(crate) fn start(host: &dyn Host, mut command: Command) -> io::Result<Self> {
        for (name, _) in std::env::vars_os() {
            if SETTING_PREFIXES.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
                command.env_remove(name);
            }
        }
        let output = tempfile::tempfile()?;
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
        Ok(Self { child: host.spawn(command)?, output })
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Waits for the exit, and gives all that it printed.
    pub(crate) fn output(&mut self) -> io::Result<String> {
        self.child.wait()?;
        let mut bytes = Vec::new();
        self.output.rewind()?;
        self.output.read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// How it ended and the last lines that it printed, if it has ended.
    pub(crate) fn ending(&mut self) -> Option<String> {
        let status: ExitStatus = self.child.try_wait().ok()??;
        let output = self.output().unwrap_or_default();
        let lines: Vec<_> = output.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        let tail: String =
            lines[lines.len().saturating_sub(KEPT_LINES)..].iter().flat_map(|line| ["; ", line]).collect();
        Some(format!("it ended ({status}){tail}"))
    }
}

impl Drop for Process {
    /// Sends SIGTERM first, so that a daemon frees its workers' memory before the next one plans.
    fn drop(&mut self) {
        let (pid, asked) = (Pid::from_raw(self.pid().cast_signed()), Instant::now());
        let mut is_running = || matches!(self.child.try_wait(), Ok(None));
        if is_running() && kill(pid, Signal::SIGTERM).is_ok() {
            while is_running() && asked.elapsed() < STOP_GRACE {
                std::thread::sleep(STOP_INTERVAL);
            }
        }
        drop(self.child.kill().and_then(|()| self.child.wait()));
    }
}

pub(crate) fn printed_for(host: &dyn Host, program: &Path, flag: &str) -> io::Result<String> {
    let mut command = Command::new(program);
    command.arg(flag);
    Process::start(host, command)?.output()
}

/// The most memory that a running process has had resident.
pub(crate) fn peak_memory_bytes(pid: u32) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
    Some(kibibytes.trim().parse::<u64>().ok()? * 1024)
}

/// `task` completes the sentence "cannot".
pub fn ask<T: DeserializeOwned>(
    host: &dyn Host,
    task: &'static str,
    measurement: &Measurement,
) -> Result<T, BenchError> {
    answer(host, measurement)
        .unwrap_or_else(|error| Err(error.to_string()))
        .map_err(|problem| BenchError::Measurement { task, problem })
}

/// The inner error is the engine's refusal, and the outer one its failure to answer.
pub fn answer<T: DeserializeOwned>(
    host: &dyn Host,
    measurement: &Measurement,
) -> std::io::Result<Result<T, String>> {
    let mut command = host.numaserve();
    command.arg("measure").arg(serde_json::to_string(measurement)?);
    let mut process = Process::start(host, command)?;
    let answer = process.output()?.lines().find_map(|line| serde_json::from_str(line).ok());
    answer.ok_or_else(|| std::io::Error::other(process.ending().unwrap_or_default()))
}
