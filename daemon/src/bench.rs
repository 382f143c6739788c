//! `numaserve bench`: gives the benchmark its model, and the place of the first replica.

use std::io;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::Arc;

use numaserve_bench::{BenchError, Host, Peer, Report, Settings, context_for};
use numaserve_models::ModelSource;

use crate::cli::BenchArguments;
use crate::config::{Kernels, Overrides};
use crate::error::Error;
use crate::launcher::Launcher;
use crate::machine::{Binder, Machine};
use crate::plan::Plan;
use crate::signals::StopSignals;
use crate::survey;

struct BoundHost {
    launcher: Launcher,
    /// For what the children leave behind: a killed daemon's sockets, and the log that a peer writes unasked.
    scratch: PathBuf,
}

impl Host for BoundHost {
    fn numaserve(&self) -> Command {
        self.launcher.numaserve()
    }

    fn spawn(&self, mut command: Command) -> io::Result<Child> {
        command.current_dir(&self.scratch).env("TMPDIR", &self.scratch);
        Host::spawn(&self.launcher, command)
    }
}

pub fn bench(arguments: BenchArguments) -> Result<String, Error> {
    if arguments.profile && arguments.kernels == Kernels::Off {
        return Err(BenchError::NothingToProfile.into());
    }
    let json = arguments.json;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Error::Host("start threads", error))?;
    let report = runtime.block_on(measure_until_stopped(arguments));
    // After a signal a turn may still be under way. Its server dies with us.
    runtime.shutdown_background();
    Ok(if json { report?.to_json() } else { report?.to_string() })
}

async fn measure_until_stopped(arguments: BenchArguments) -> Result<Report, Error> {
    let mut signals = StopSignals::listen().map_err(|error| Error::Host("handle signals", error))?;
    let scratch = tempfile::Builder::new().prefix("numaserve-").tempdir();
    let scratch = scratch.map_err(|error| Error::Host("make a temporary folder", error))?;
    let folder = scratch.path().into();
    tokio::select! {
        report = tokio::task::spawn_blocking(move || measure(arguments, folder)) => {
            report.map_err(|error| Error::Host("run the benchmark", error.into()))?
        }
        () = signals.next() => Err(Error::Interrupted),
    }
}

fn measure(arguments: BenchArguments, scratch: PathBuf) -> Result<Report, Error> {
    let (binder, machine) = (Arc::new(Binder::new()?), Machine::detect()?);
    let host_on = |cpus: &[usize], nodes: &[usize]| BoundHost {
        launcher: Launcher::new(&binder, cpus, nodes),
        scratch: scratch.clone(),
    };
    // Before the model, which may take a download.
    let anywhere = host_on(&machine.cpus(), &machine.nodes.iter().map(|node| node.id).collect::<Vec<_>>());
    let peers =
        arguments.against.into_iter().map(|path| Peer::ask(&anywhere, path)).collect::<Result<_, _>>()?;

    let (source, kernels) = (arguments.model.parse::<ModelSource>()?, arguments.kernels.into());
    let (files, depths) = (source.fetch()?, Vec::from_iter(arguments.depth.into_iter().map(usize::from)));
    let overrides =
        Overrides { replicas: Some(NonZeroUsize::MIN), prompt_cache_bytes: Some(0), ..Overrides::default() };
    let mut demand = survey::demand(&source.name(), &files, kernels, overrides)?;
    let context = context_for(depths.iter().copied().max().unwrap_or_default());
    let too_short = demand.footprints.partition_point(|footprint| footprint.context < context);
    demand.footprints.drain(..too_short.min(demand.footprints.len() - 1));
    let replica = Plan::new(&Machine::detect()?, &[demand])?.replicas.swap_remove(0);

    let host = host_on(&replica.cpus, &replica.nodes);
    if let Some(error) = &host.launcher.unbound {
        tracing::warn!("the benchmark runs on, but {error}");
    }
    let model = std::path::absolute(&files.parts[0]);
    let settings = Settings {
        model: model.map_err(|error| Error::Host("find the working directory", error))?,
        kernels,
        threads: replica.threads,
        nodes: replica.nodes,
        depths,
        rounds: arguments.rounds,
        peers,
        profile: arguments.profile,
    };
    Ok(numaserve_bench::run(&host, &settings)?)
}
