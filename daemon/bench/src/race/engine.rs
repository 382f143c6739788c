//! Asks a process of our engine for what cannot be seen from outside a server.

use numaserve_protocol::EngineSpec;
use numaserve_protocol::measure::{Ceilings, Costs, CriticalPaths, Inspection, Measurement, Subject};

use crate::server::process::ask;
use crate::server::workload::DECODED_TOKENS;
use crate::{BenchError, Host, Settings};

const MANY_THREADS: [usize; 2] = [16, 64];

pub(crate) fn inspect(host: &dyn Host, settings: &Settings) -> Result<Inspection, BenchError> {
    ask(
        host,
        "check the model",
        &Measurement::Inspect(subject(settings, EngineSpec::default().least_batch())),
    )
}

pub(crate) fn costs(
    host: &dyn Host,
    settings: &Settings,
    batch_tokens: usize,
) -> Result<Vec<Costs>, BenchError> {
    let (subject, depths) = (subject(settings, batch_tokens), settings.depths.clone());
    ask(host, "count the work", &Measurement::Costs { subject, depths, decoded_tokens: DECODED_TOKENS })
}

/// At the least depth, for the counts of threads that are no fewer than we have.
pub(crate) fn critical_paths(
    host: &dyn Host,
    settings: &Settings,
    batch_tokens: usize,
) -> Result<Vec<CriticalPaths>, BenchError> {
    let threads =
        MANY_THREADS.into_iter().filter(|&threads| threads >= settings.threads.prefill.len()).collect();
    let (subject, depth) = (subject(settings, batch_tokens), settings.shallowest());
    ask(host, "time the critical path", &Measurement::CriticalPaths { subject, depth, threads })
}

pub(crate) fn ceilings(host: &dyn Host, settings: &Settings) -> Result<Ceilings, BenchError> {
    ask(
        host,
        "measure the ceilings",
        &Measurement::Ceilings { compute_cpus: settings.threads.prefill.clone() },
    )
}

fn subject(Settings { model, kernels, threads, .. }: &Settings, batch_tokens: usize) -> Subject {
    Subject { model: model.clone(), kernels: *kernels, threads: threads.clone(), batch_tokens }
}
