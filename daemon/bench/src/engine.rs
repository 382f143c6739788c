//! Asks a process of our engine for what cannot be seen from outside a server.

use numaserve_protocol::measure::{Ceilings, Costs, Inspection, Measurement, Subject};
use serde::de::DeserializeOwned;

use crate::process::Process;
use crate::workload::DECODED_TOKENS;
use crate::{BenchError, Host, Settings};

pub(crate) fn inspect(host: &dyn Host, settings: &Settings) -> Result<Inspection, BenchError> {
    ask(host, "check the model", &Measurement::Inspect(subject(settings)))
}

pub(crate) fn costs(host: &dyn Host, settings: &Settings) -> Result<Vec<Costs>, BenchError> {
    let (subject, depths) = (subject(settings), settings.depths.clone());
    ask(host, "count the work", &Measurement::Costs { subject, depths, decoded_tokens: DECODED_TOKENS })
}

pub(crate) fn ceilings(host: &dyn Host, settings: &Settings) -> Result<Ceilings, BenchError> {
    ask(
        host,
        "measure the ceilings",
        &Measurement::Ceilings { compute_cpus: settings.threads.prefill.clone() },
    )
}

fn subject(Settings { model, kernels, threads, .. }: &Settings) -> Subject {
    Subject { model: model.clone(), kernels: *kernels, threads: threads.clone() }
}

/// `task` completes the sentence "could not".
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
