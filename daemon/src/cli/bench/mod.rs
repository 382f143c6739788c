//! `numaserve bench` and `numaserve tune`: gives the benchmarks their processes, and ends them on a signal.

mod arguments;
mod modes;
mod output;
mod rates;

use std::io;
use std::path::PathBuf;
use std::process::{Child, Command};

use numaserve_bench::{Host, Results};

use crate::error::Error;
use crate::host::launcher::Launcher;
use crate::serve::StopSignals;
use arguments::Mode;
pub use arguments::{BenchArguments, TuneArguments};

struct BoundHost {
    launcher: Launcher,
    /// For what the children leave behind: a killed daemon's sockets, and the log that a peer writes unasked.
    scratch: PathBuf,
    /// A config's paths are relative to our own directory.
    works_in_scratch: bool,
}

impl Host for BoundHost {
    fn numaserve(&self) -> Command {
        self.launcher.numaserve()
    }

    fn spawn(&self, mut command: Command) -> io::Result<Child> {
        command.env("TMPDIR", &self.scratch);
        if self.works_in_scratch {
            command.current_dir(&self.scratch);
        }
        Host::spawn(&self.launcher, command)
    }
}

pub fn bench(BenchArguments { mode, rates }: BenchArguments) -> Result<String, Error> {
    until_stopped(move |scratch| match mode {
        Some(Mode::Sweep(arguments)) => modes::sweep(arguments, scratch),
        Some(Mode::Serving(arguments)) => modes::serving(arguments, scratch),
        Some(Mode::Show { file, formats }) => output::present(&Results::read(&file)?, &formats),
        None if rates.json => Ok(rates::measure(rates, scratch)?.to_json()),
        None => Ok(rates::measure(rates, scratch)?.to_string()),
    })
}

pub fn tune(arguments: TuneArguments) -> Result<String, Error> {
    until_stopped(move |scratch| modes::tune(arguments, scratch))
}

fn until_stopped(
    work: impl FnOnce(PathBuf) -> Result<String, Error> + Send + 'static,
) -> Result<String, Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Error::Host("start threads", error))?;
    let scratch = tempfile::Builder::new().prefix("numaserve-").tempdir();
    let scratch = scratch.map_err(|error| Error::Host("make a temporary folder", error))?;
    let report = runtime.block_on(async {
        let mut signals = StopSignals::listen().map_err(|error| Error::Host("handle signals", error))?;
        let folder = scratch.path().into();
        tokio::select! {
            report = tokio::task::spawn_blocking(move || work(folder)) => {
                report.map_err(|error| Error::Host("run the benchmark", error.into()))?
            }
            () = signals.next() => Err(Error::Interrupted),
        }
    });
    // After a signal a turn may still be under way. Its server dies with us.
    runtime.shutdown_background();
    report
}
