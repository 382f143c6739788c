//! One turn of one config. Each has a daemon of its own: a node may not hold two, and no cache is carried over.

pub(crate) mod setup;

use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::cases::Case;
use crate::cases::client::{Client, Pass};
use crate::server::Server;
use crate::server::process::printed_for;
use crate::{Host, Setup};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Turn<T> {
    /// Loading included.
    pub seconds: f64,
    /// The version of what computed.
    pub runtime: String,
    pub result: Result<T, String>,
}

/// `flags` are for `serve`. `work` is also told how many replicas the first model has.
pub(crate) fn take_turn<T>(
    host: &dyn Host,
    setup: &Setup,
    flags: &[&str],
    work: impl FnOnce(&mut Server, usize) -> Result<T, String>,
) -> Turn<T> {
    let (started, mut kernels) = (Instant::now(), None);
    let run = || {
        let mut server = Server::start_config(host, &setup.for_trial(), flags)?;
        let replicas = server.wait_for_replicas()?;
        kernels = replicas[0]["kernels"].as_str().map(|name| format!(", kernels {name}"));
        work(&mut server, replicas.iter().filter(|replica| replica["model"] == replicas[0]["model"]).count())
    };
    let result = run();
    let ours = || format!("numaserve {}{}", env!("CARGO_PKG_VERSION"), kernels.unwrap_or_default());
    let runtime = setup.text_of("runtime").map_or_else(ours, |program| version_of(host, program));
    Turn { seconds: started.elapsed().as_secs_f64(), runtime, result }
}

/// With no `clients`, there is one for each replica.
pub(crate) fn serve_cases(
    host: &dyn Host,
    setup: &Setup,
    cases: &[Case],
    clients: Option<usize>,
) -> Turn<Pass> {
    take_turn(host, setup, &[], |server, replicas| {
        let client = Client::new(&server.url, None, None)?;
        // The first batch pays for the first touch of every buffer.
        client.pass(&vec![Case::warm_up(); replicas], replicas);
        Ok(client.pass(cases, clients.unwrap_or(replicas)))
    })
}

fn version_of(host: &dyn Host, program: &str) -> String {
    let printed = printed_for(host, program.as_ref(), "--version").unwrap_or_default();
    printed.lines().find_map(|line| line.strip_prefix("version: ")).unwrap_or("unknown").trim().into()
}
