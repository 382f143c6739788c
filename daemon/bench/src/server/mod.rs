//! Starts and drives one server, ours or a peer, as a child process. It uses no other folder.

pub(crate) mod peer;
pub(crate) mod process;
pub(crate) mod workload;

use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;
use std::time::Duration;

use numaserve_protocol::runtime::COMPLETION_PATH;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use ureq::Agent;

use crate::server::process::{Process, peak_memory_bytes};
use crate::server::workload::Rates;
use crate::{BenchError, Host};

/// Some servers accept a connection while they load, and say nothing.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const PROBE_INTERVAL: Duration = Duration::from_millis(100);

/// What our server chose for itself. The peers get the same batch.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Choices {
    pub batch_tokens: usize,
    pub streaming: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ServerSummary {
    pub name: String,
    /// Which `--against` it is a setting of, from 1. `None` for ours.
    pub peer: Option<usize>,
    pub command: Vec<String>,
    pub peak_memory_bytes: u64,
}

pub(crate) struct Server {
    summary: ServerSummary,
    process: Process,
    agent: Agent,
    pub url: String,
}

impl Server {
    pub(crate) fn start_config(host: &dyn Host, config: &str, flags: &[&str]) -> Result<Self, String> {
        let file = tempfile::NamedTempFile::new().map_err(|error| error.to_string())?;
        std::fs::write(&file, config).map_err(|error| error.to_string())?;
        let started = Self::start(host, "numaserve".into(), None, |port| {
            let mut command = host.numaserve();
            command.args(["serve", "--listen", &format!("127.0.0.1:{port}")]).args(flags);
            command.arg("--config").arg(file.path());
            command
        });
        started.map_err(|error| {
            let error = error.to_string().replace(&*file.path().to_string_lossy(), "the config");
            // Keep only the daemon's own error message.
            error.rsplit("numaserve: ").next().unwrap_or_default().into()
        })
    }

    /// Gives their status once all can serve.
    pub(crate) fn wait_for_replicas(&self) -> Result<Vec<Value>, String> {
        loop {
            let status = self.get("/status").ok_or("the daemon gives no status")?;
            let replicas = status["replicas"].as_array().cloned().unwrap_or_default();
            if replicas.is_empty() || replicas.iter().any(|replica| replica["state"] == "down") {
                return Err("a replica did not load".into());
            } else if replicas.iter().all(|replica| replica["state"] == "idle") {
                return Ok(replicas);
            }
            std::thread::sleep(PROBE_INTERVAL);
        }
    }

    /// What our first replica chose as it started.
    pub(crate) fn choices(&self) -> Result<Choices, BenchError> {
        let mut replicas = self.wait_for_replicas().map_err(|problem| self.error(problem))?;
        serde_json::from_value(replicas.swap_remove(0))
            .map_err(|error| self.error(format!("in its status, {error}")))
    }

    pub(crate) fn start(
        host: &dyn Host,
        name: String,
        peer: Option<usize>,
        command_for_port: impl FnOnce(u16) -> Command,
    ) -> Result<Self, BenchError> {
        let failed =
            |error: std::io::Error| BenchError::Server { name: name.clone(), problem: error.to_string() };
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|free| free.local_addr());
        let address = address.map_err(failed)?;
        let command = command_for_port(address.port());
        let program = if peer.is_some() { command.get_program() } else { "numaserve".as_ref() };
        let words = std::iter::once(program).chain(command.get_args());
        let words = words.map(|word| word.to_string_lossy().into_owned()).collect();
        // A kept connection may be closed by its server between two turns.
        let config = Agent::config_builder().proxy(None).http_status_as_error(false).max_idle_connections(0);
        let mut server = Self {
            process: Process::start(host, command).map_err(failed)?,
            summary: ServerSummary { name, peer, command: words, peak_memory_bytes: 0 },
            agent: config.build().into(),
            url: format!("http://{address}"),
        };
        server.wait_until_ready()?;
        Ok(server)
    }

    fn is_ours(&self) -> bool {
        self.summary.peer.is_none()
    }

    fn wait_until_ready(&mut self) -> Result<(), BenchError> {
        loop {
            std::thread::sleep(PROBE_INTERVAL);
            if let Some(ending) = self.process.ending() {
                return Err(self.error(ending));
            }
            if self.get(if self.is_ours() { "/ready" } else { "/health" }).is_some() {
                return Ok(());
            }
            // The daemon would restart such a worker without end.
            let status = self.is_ours().then(|| self.get("/status")).flatten().unwrap_or_default();
            let replicas = status["replicas"].as_array().into_iter().flatten();
            let mut causes = replicas.filter_map(|replica| replica["last_failure"].as_str());
            if let Some(cause) = causes.find(|cause| ["misplaced", "stalled"].contains(cause)) {
                return Err(self.error(format!("a replica was {cause} while it loaded")));
            }
        }
    }

    fn get(&self, path: &str) -> Option<Value> {
        let request = self.agent.get(format!("{}{path}", self.url));
        let response = request.config().timeout_global(Some(PROBE_TIMEOUT)).build().call().ok();
        let body = response.filter(|response| response.status().is_success())?.into_body();
        serde_json::from_reader(body.into_reader()).ok()
    }

    pub(crate) fn take_turn(&mut self, request: &Value, depth: usize) -> Result<Rates, BenchError> {
        self.complete(request.clone(), depth).map_err(|problem| {
            // A dying server's socket closes before its exit status is known, and the status explains more.
            std::thread::sleep(PROBE_INTERVAL);
            let problem = self.process.ending().unwrap_or(problem);
            self.error(problem)
        })
    }

    pub(crate) fn complete(&self, mut request: Value, depth: usize) -> Result<Rates, String> {
        if !self.is_ours() {
            // Some match a prompt with their cache by its text, where different tokens can agree.
            request["cache_prompt"] = false.into();
        }
        let post = self.agent.post(format!("{}{COMPLETION_PATH}", self.url)).content_type("application/json");
        let mut response = post.send(request.to_string()).map_err(|error| error.to_string())?;
        let body = response.body_mut().read_to_vec().map_err(|error| error.to_string())?;
        let mut answer: Value = serde_json::from_str(&String::from_utf8_lossy(&body)).unwrap_or_default();
        if !response.status().is_success() {
            return Err(format!("it answered {}: {}", response.status(), answer["error"]["message"]));
        }
        let timings = answer.get_mut("timings").ok_or("its answer has no timings")?.take();
        Rates::of(serde_json::from_value(timings).map_err(|error| format!("in its timings, {error}"))?, depth)
    }

    /// Reads its peak memory, and ends it.
    pub(crate) fn finish(self) -> Result<ServerSummary, BenchError> {
        let worker_peak =
            || peak_memory_bytes(self.get("/status")?["replicas"][0]["pid"].as_u64()?.try_into().ok()?);
        let peaks =
            [peak_memory_bytes(self.process.pid()), if self.is_ours() { worker_peak() } else { Some(0) }];
        match peaks.into_iter().sum() {
            Some(peak_memory_bytes) => Ok(ServerSummary { peak_memory_bytes, ..self.summary }),
            None => Err(self.error("its peak memory cannot be read from /proc".into())),
        }
    }

    fn error(&self, problem: String) -> BenchError {
        BenchError::Server { name: self.summary.name.clone(), problem }
    }
}
