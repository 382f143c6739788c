//! The command line: a file for each command, which prints its result. It may use every other folder.

mod bench;
mod doctor;
mod logging;
mod manual;
mod models;
mod plan;
mod pull;
mod reload;
mod serve;
mod status;
mod trials;
mod tune;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use numaserve_bench::{BenchArguments, MODEL_HELP, TuneArguments};
use numaserve_protocol::WorkerSpec;
use numaserve_protocol::measure::Measurement;

use crate::config::{DaemonArguments, ServeArguments};
use crate::error::{Error, cannot};
use doctor::DoctorArguments;
use models::ModelsArguments;
use plan::PlanArguments;

#[derive(Parser)]
#[command(version, about)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve models over the OpenAI, Anthropic and Ollama APIs
    Serve(ServeArguments),
    /// Show what would run where, and why; starts nothing
    Plan(PlanArguments),
    /// Show a running daemon's replicas and requests
    Status(DaemonArguments),
    /// Have a running daemon read its config again, and wait until that has taken effect
    Reload(DaemonArguments),
    /// Check this host, and give the fix for each finding
    Doctor(DoctorArguments),
    /// Fetch or import a model, and print the path of its GGUF file
    Pull {
        #[arg(help = MODEL_HELP)]
        model: String,
    },
    /// List, remove or update the stored models
    Models(ModelsArguments),
    /// Measure a model's speed and memory on this machine, alone or against other servers
    Bench(BenchArguments),
    /// Try the speed-ups on a workload, and write the fastest config that answers no worse
    Tune(TuneArguments),
    /// Write the man pages and the shells' completions
    #[command(hide = true)]
    Manual { folder: PathBuf },
    #[command(hide = true)]
    Measure {
        #[arg(value_parser = |json: &str| serde_json::from_str::<Box<Measurement>>(json))]
        measurement: Box<Measurement>,
    },
    #[command(hide = true)]
    Worker {
        #[arg(value_parser = |json: &str| serde_json::from_str::<Box<WorkerSpec>>(json))]
        spec: Box<WorkerSpec>,
    },
}

impl Command {
    pub fn run(self) -> Result<ExitCode, Error> {
        match self {
            Self::Serve(arguments) => serve::serve(arguments)?,
            Self::Plan(arguments) => print(&plan::plan(arguments)?)?,
            Self::Status(arguments) => print(&status::status(&arguments)?)?,
            Self::Reload(arguments) => print(&reload::reload(&arguments)?)?,
            Self::Doctor(arguments) => print(&doctor::doctor(arguments)?)?,
            Self::Pull { model } => print(&pull::pull(&model)?)?,
            Self::Models(arguments) => print(&models::models(arguments)?)?,
            Self::Bench(arguments) => print(&bench::bench(arguments)?)?,
            Self::Tune(arguments) => print(&tune::tune(arguments)?)?,
            Self::Manual { folder } => manual::write(&folder).map_err(cannot("write the manual"))?,
            Self::Measure { measurement } => return Ok(numaserve_worker::run_measurement(&measurement)),
            Self::Worker { spec } => {
                // Started as /proc/self/exe, it would be "exe" in `top`.
                let _ = prctl::set_name(c"numaserve-work");
                // The launcher asked for this too, but running a binary that has file capabilities clears it.
                let _ = prctl::set_pdeathsig(Signal::SIGKILL);
                return Ok(numaserve_worker::run_worker(&spec));
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn print(report: &str) -> Result<(), Error> {
    writeln!(std::io::stdout(), "{}", report.trim_end()).map_err(cannot("print the report"))
}
