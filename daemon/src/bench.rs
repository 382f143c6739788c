//! `numaserve bench`: gives the benchmark its model, and the place of the first replica.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::Arc;

use numaserve_bench::{BenchError, Host, Peer, Report, Settings};
use numaserve_models::ModelSource;

use crate::Error;
use crate::cli::BenchArguments;
use crate::config::Kernels;
use crate::launcher::{Launcher, own_command};
use crate::plan::plan;
use crate::signals::StopSignals;
use crate::topology::Machine;

struct BoundHost {
    launcher: Launcher,
    /// For what the children leave behind: a killed daemon's sockets, and the log that a peer writes unasked.
    scratch: PathBuf,
}

impl Host for BoundHost {
    fn numaserve(&self) -> Command {
        own_command()
    }

    fn spawn(&self, mut command: Command) -> io::Result<Child> {
        command.current_dir(&self.scratch).env("TMPDIR", &self.scratch);
        self.launcher.blocking_spawn(command)
    }
}

pub fn bench(arguments: BenchArguments) -> Result<(), Error> {
    if arguments.profile && arguments.kernels == Kernels::Off {
        return Err(BenchError::NothingToProfile.into());
    }
    let json = arguments.json;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Error::Host("start threads", error))?;
    let report = runtime.block_on(measure_until_stopped(arguments));
    // After a signal a turn may still be under way. Its server dies with us.
    runtime.shutdown_background();
    let text = if json { report?.to_json() } else { report?.to_string() };
    writeln!(io::stdout(), "{}", text.trim_end()).map_err(|error| Error::Host("print the report", error))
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
    let machine = Arc::new(Machine::detect()?);
    let replica = plan(&machine.nodes()?, None)?.swap_remove(0);
    let host = BoundHost { launcher: Launcher::new(machine, 0, replica.clone()), scratch };
    // Before the model, which may take a download.
    let peers = arguments.against.into_iter().map(|path| Peer::ask(&host, path)).collect::<Result<_, _>>()?;
    let model = arguments.model.parse::<ModelSource>()?.resolve()?;
    let settings = Settings {
        model: std::path::absolute(model)
            .map_err(|error| Error::Host("find the working directory", error))?,
        kernels: arguments.kernels.into(),
        compute_cpus: replica.compute_cpus(),
        nodes: replica.nodes,
        depths: arguments.depth.into_iter().map(usize::from).collect(),
        rounds: arguments.rounds,
        peers,
        profile: arguments.profile,
    };
    Ok(numaserve_bench::run(&host, &settings)?)
}
