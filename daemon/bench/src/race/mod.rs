//! `numaserve bench MODEL`: one replica's token rates, beside the hardware's limits and other servers.

mod check;
mod engine;
pub(crate) mod report;
mod rounds;
mod servers;
mod spread;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use numaserve_protocol::{KernelChoice, Threads};

use crate::server::Server;
use crate::server::workload::{NEW_TOKENS, Workload};
use crate::{BenchError, Host, Peer, context_for};
use check::Check;
use report::Report;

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

/// Checks our kernels, and then races servers. Tells of its progress on standard error.
pub fn run(host: &dyn Host, settings: &Settings) -> Result<Report, BenchError> {
    eprintln!("checking the model's answers");
    let inspection = engine::inspect(host, settings)?;
    let check = inspection.divergence.map(Check::pass).transpose()?;
    let most = inspection.trained_context.saturating_sub(NEW_TOKENS + 2);
    if settings.deepest() > most {
        return Err(BenchError::TooDeep { depth: settings.deepest(), most });
    }

    let mut servers = vec![servers::start_ours(host, settings)?];
    let choices = servers[0].choices()?;
    for (number, peer) in (1..).zip(&settings.peers) {
        for variant in peer.variants() {
            servers.push(servers::start_peer(host, settings, choices.batch_tokens, number, peer, variant)?);
        }
    }
    let workload = Workload::new(&inspection.vocabulary);
    let rounds = rounds::race(host, settings, choices.batch_tokens, &mut servers, workload)?;
    let servers = servers.into_iter().map(Server::finish).collect::<Result<_, _>>()?;

    eprintln!("counting the work at each depth");
    let costs = engine::costs(host, settings, choices.batch_tokens)?;
    let mut report = Report::new(settings, inspection, check, servers, &costs, &rounds);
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
