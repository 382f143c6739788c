//! The `numaserve` command.

mod cli;
mod config;
mod display;
mod error;
mod host;
mod plan;
mod serve;
mod supervisor;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use nix::sys::signal::{SigSet, Signal};
use numaserve_models::ModelSource;

use cli::{Cli, Command, PlanArguments, ServeArguments, bench, doctor, logging, manual, status};
use config::{Config, LogFormat, Secrets};
use error::Error;
use host::Machine;
use serve::control;
use serve::sizing::SizedModels;

fn main() -> ExitCode {
    // Past a limit on a file's size, the write then fails where the signal would have ended the process.
    let _ = SigSet::from(Signal::SIGXFSZ).thread_block();
    let result = match Cli::parse().command {
        Command::Worker { spec } => {
            // Started as /proc/self/exe, it would be "exe" in `top`.
            let _ = nix::sys::prctl::set_name(c"numaserve-work");
            // The launcher asked for this too, but running a binary that has file capabilities clears it.
            let _ = nix::sys::prctl::set_pdeathsig(Signal::SIGKILL);
            return numaserve_worker::run_worker(&spec);
        }
        Command::Measure { measurement } => return numaserve_worker::run_measurement(&measurement),
        Command::Bench(arguments) => {
            logging::start(LogFormat::Text).and_then(|()| bench::bench(arguments)).and_then(print)
        }
        Command::Tune(arguments) => {
            logging::start(LogFormat::Text).and_then(|()| bench::tune(arguments)).and_then(print)
        }
        Command::Manual { folder } => {
            manual::write(&folder).map_err(|error| Error::Host("write the manual", error))
        }
        Command::Doctor(arguments) => doctor::doctor(arguments).and_then(print),
        Command::Plan(arguments) => plan(arguments).and_then(print),
        Command::Pull { model } => pull(&model).and_then(print),
        Command::Reload(arguments) => control::reload(&arguments).and_then(print),
        Command::Serve(arguments) => serve::serve(arguments),
        Command::Status(arguments) => status::status(&arguments).and_then(print),
    };
    result.map_or_else(
        |error| {
            eprintln!("numaserve: {error}");
            error.exit_code()
        },
        |()| ExitCode::SUCCESS,
    )
}

fn pull(model: &str) -> Result<String, Error> {
    let source = model.parse::<ModelSource>()?;
    let path = source.resolve()?;
    source.projector()?;
    Ok(path.display().to_string())
}

fn plan(PlanArguments { sources, flags, topology, json }: PlanArguments) -> Result<String, Error> {
    let config = Config::resolve(ServeArguments { sources, flags, ..Default::default() }, Secrets::Skip)?;
    let machine = topology.as_deref().map_or_else(Machine::detect, Machine::from_xml_file)?;
    let plan = SizedModels::outline(&config)?.plan(&machine)?;
    Ok(if json { format!("{:#}", plan.to_json()) } else { plan.to_string() })
}

fn print(report: String) -> Result<(), Error> {
    writeln!(std::io::stdout(), "{}", report.trim_end())
        .map_err(|error| Error::Host("print the report", error))
}
