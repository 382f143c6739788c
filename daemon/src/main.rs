//! The `numaserve` command.

mod bench;
mod cli;
mod config;
mod cpu_check;
mod launcher;
mod locality;
mod plan;
mod serve;
mod signals;
mod supervisor;
mod topology;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Parser;
use numaserve_models::{ModelError, ModelSource};

use cli::{Cli, Command};

/// `EX_CONFIG`: starting again with the same input would fail again, so a service manager need not.
const BAD_INPUT: u8 = 78;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Config(#[from] config::ConfigError),
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error(transparent)]
    Topology(#[from] topology::TopologyError),
    #[error(transparent)]
    Plan(#[from] plan::PlanError),
    #[error(transparent)]
    Load(#[from] supervisor::LoadError),
    #[error(transparent)]
    Bench(#[from] numaserve_bench::BenchError),
    #[error("stopped by a signal")]
    Interrupted,
    #[error("cannot listen on {0}: {1}; stop what holds the address, or choose another with --listen")]
    Listen(String, std::io::Error),
    #[error("cannot {0}: {1}")]
    Host(&'static str, std::io::Error),
}

impl Error {
    fn exit_code(&self) -> ExitCode {
        let bad_input = match self {
            Self::Config(_) | Self::Plan(_) => true,
            Self::Model(error) => error.is_permanent(),
            Self::Load(error) => error.is_permanent(),
            Self::Bench(error) => error.is_permanent(),
            Self::Topology(_) | Self::Interrupted | Self::Listen(..) | Self::Host(..) => false,
        };
        if bad_input { BAD_INPUT.into() } else { ExitCode::FAILURE }
    }
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Worker { spec } => {
            // Started as /proc/self/exe, it would be "exe" in `top`.
            let _ = nix::sys::prctl::set_name(c"numaserve-work");
            return numaserve_engine::run_worker(&spec);
        }
        Command::Measure { measurement } => return numaserve_engine::run_measurement(&measurement),
        Command::Bench(arguments) => {
            start_logging();
            bench::bench(arguments)
        }
        Command::Pull { model } => pull(&model),
        Command::Serve(arguments) => {
            start_logging();
            config::Config::resolve(arguments).map_err(Error::from).and_then(serve::serve)
        }
    };
    result.map_or_else(
        |error| {
            eprintln!("numaserve: {error}");
            error.exit_code()
        },
        |()| ExitCode::SUCCESS,
    )
}

fn pull(model: &str) -> Result<(), Error> {
    println!("{}", model.parse::<ModelSource>()?.resolve()?.display());
    Ok(())
}

fn start_logging() {
    tracing_subscriber::fmt()
        .with_target(false)
        .with_ansi(std::io::stderr().is_terminal())
        .with_writer(std::io::stderr)
        .init();
}
