//! `numaserve bench MODEL`: one replica's token rates, beside the hardware's limits and other servers.

mod check;
pub(crate) mod report;
mod rounds;
mod servers;
mod spread;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use numaserve_protocol::measure::{Inspection, Measurement, Subject};
use numaserve_protocol::{EngineSpec, Threads};

use crate::server::Server;
use crate::server::workload::{DECODED_TOKENS, NEW_TOKENS, Workload};
use crate::{BenchError, Host, Kernels, Peer, ask, context_for};
use check::Check;
use report::{Measured, Report};

/// The thread counts for which `--profile` predicts the critical path.
const MANY_THREADS: [usize; 2] = [16, 64];

pub struct Settings {
    /// An absolute path.
    pub model: PathBuf,
    pub kernels: Kernels,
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

    fn subject(&self, batch_tokens: usize) -> Subject {
        Subject {
            model: self.model.clone(),
            kernels: self.kernels.into(),
            threads: self.threads.clone(),
            batch_tokens,
        }
    }

    fn context(&self) -> usize {
        context_for(self.deepest())
    }
}

/// Checks our kernels, and then races servers. Tells of its progress on standard error.
pub fn run(host: &dyn Host, settings: &Settings) -> Result<Report, BenchError> {
    eprintln!("checking the model's answers");
    let inspect = Measurement::Inspect(settings.subject(EngineSpec::default().least_batch()));
    let inspection: Inspection = ask(host, "check the model", &inspect)?;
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
    let (subject, depths) = (settings.subject(choices.batch_tokens), settings.depths.clone());
    let costs = Measurement::Costs { subject, depths, decoded_tokens: DECODED_TOKENS };
    let costs = ask(host, "count the work", &costs)?;
    let mut critical_paths = Vec::new();
    if settings.profile {
        eprintln!("timing the critical path");
        let threads = MANY_THREADS.into_iter().filter(|&threads| threads >= settings.threads.prefill.len());
        let (subject, depth) = (settings.subject(choices.batch_tokens), settings.shallowest());
        let paths = Measurement::CriticalPaths { subject, depth, threads: threads.collect() };
        critical_paths = ask(host, "time the critical path", &paths)?;
    }
    Ok(Report::new(settings, Measured { inspection, check, choices, servers, rounds, costs, critical_paths }))
}
