//! `numaserve bench` and `numaserve tune`. Servers are measured from outside, over HTTP.

#![forbid(unsafe_code)]

mod cases;
mod check;
mod client;
mod engine;
mod error;
mod journal;
mod peer;
mod process;
mod race;
mod report;
mod results;
mod server;
mod serving;
mod setup;
mod spread;
mod sweep;
mod trial;
mod tune;
mod workload;

use std::io;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::{Child, Command};

use numaserve_protocol::{KernelChoice, Threads};
use sha2::{Digest, Sha256};

pub use cases::Cases;
use check::Check;
pub use client::Client;
pub use engine::{answer, ask};
pub use error::BenchError;
pub use journal::Journal;
pub use peer::Peer;
pub use report::Report;
pub use results::Results;
use server::Server;
pub use serving::{Serving, Target};
pub use setup::{Setting, Setup};
pub use sweep::{BUILT_IN, Place, Sweep};
pub use tune::{Options, Tuning};
use workload::{NEW_TOKENS, Workload};

/// Where the benchmark's processes run.
pub trait Host {
    /// The `numaserve` binary, with no arguments yet.
    fn numaserve(&self) -> Command;
    /// Starts a process on one replica's CPUs and memory, in any directory. It must not outlive this one.
    fn spawn(&self, command: Command) -> io::Result<Child>;
}

pub struct Settings {
    /// An absolute path.
    pub model: PathBuf,
    pub kernels: KernelChoice,
    pub nodes: Vec<usize>,
    /// Every server gets as many.
    pub threads: Threads,
    /// At least one, and none of them zero.
    pub depths: Vec<usize>,
    pub rounds: NonZeroUsize,
    pub peers: Vec<Peer>,
    pub profile: bool,
}

impl Settings {
    fn deepest(&self) -> usize {
        *self.depths.iter().max().expect("there is a depth")
    }

    fn shallowest(&self) -> usize {
        *self.depths.iter().min().expect("there is a depth")
    }

    fn context(&self) -> usize {
        context_for(self.deepest())
    }
}

/// llama.cpp pads a context to a multiple of 256, and some servers stop a token short of its end.
pub fn context_for(depth: usize) -> usize {
    depth.saturating_add(NEW_TOKENS + 2).div_ceil(256).saturating_mul(256)
}

/// A short name for what `value` holds. It begins with a letter, so that no spreadsheet takes it for a number.
fn digest(value: &impl serde::Serialize) -> String {
    format!("c{:.9}", format!("{:x}", Sha256::digest(serde_json::json!(value).to_string())))
}

/// Checks our kernels, and then races servers. Tells of its progress on standard error.
pub fn run(host: &dyn Host, settings: &Settings) -> Result<Report, BenchError> {
    eprintln!("checking the model's answers");
    let inspection = engine::inspect(host, settings)?;
    let check = inspection.divergence.map(Check::pass).transpose()?;
    let most = inspection.trained_context.saturating_sub(NEW_TOKENS + 2);
    if settings.deepest() > most {
        return Err(BenchError::TooDeep { depth: settings.deepest(), most });
    }

    let mut servers = vec![Server::start_ours(host, settings)?];
    let choices = servers[0].choices()?;
    for (number, peer) in (1..).zip(&settings.peers) {
        for variant in peer.variants() {
            servers.push(Server::start_peer(host, settings, choices.batch_tokens, number, peer, variant)?);
        }
    }
    let workload = Workload::new(&inspection.vocabulary);
    let heats = race::race(host, settings, choices.batch_tokens, &mut servers, workload)?;
    let entrants = servers.into_iter().map(Server::finish).collect::<Result<_, _>>()?;

    eprintln!("counting the work at each depth");
    let costs = engine::costs(host, settings, choices.batch_tokens)?;
    let mut report = Report::new(settings, inspection, check, entrants, &costs, &heats);
    if settings.profile {
        eprintln!("timing the critical path");
        report.add_critical_paths(
            settings.shallowest(),
            &engine::critical_paths(host, settings, choices.batch_tokens)?,
        );
    }
    report.choices = Some(choices);
    Ok(report)
}
