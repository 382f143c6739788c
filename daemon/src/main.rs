//! The `numaserve` command.

mod cli;
mod config;
mod display;
mod error;
mod host;
mod plan;
mod serve;
mod supervisor;

use std::process::ExitCode;

use clap::Parser;
use nix::sys::signal::{SigSet, Signal};

fn main() -> ExitCode {
    // A write past the file size limit then fails, instead of killing the process.
    let _ = SigSet::from(Signal::SIGXFSZ).thread_block();
    cli::Cli::parse().command.run().unwrap_or_else(|error| {
        eprintln!("numaserve: {error}");
        error.exit_code()
    })
}
