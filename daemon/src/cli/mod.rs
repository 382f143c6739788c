//! The command line.

pub mod bench;
pub mod doctor;
pub mod logging;
pub mod manual;
pub mod status;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use numaserve_protocol::WorkerSpec;
use numaserve_protocol::measure::Measurement;

use crate::cli::bench::{BenchArguments, TuneArguments};
use crate::config::{Kernels, LogFormat, Unbind};

pub const MODEL_HELP: &str = "A .gguf file, a checkpoint folder, or org/repo[:QUANT] on Hugging Face";

#[derive(Parser)]
#[command(version, about)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve models over the OpenAI and Anthropic APIs
    Serve(ServeArguments),
    /// Show what would run where, and why; starts nothing
    Plan(PlanArguments),
    /// Show where a running daemon's replicas really are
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

#[derive(Args, Clone, Default)]
pub struct Sources {
    #[arg(env = "NUMASERVE_MODEL", help = MODEL_HELP)]
    pub model: Option<String>,
    /// A TOML file of settings; flags and variables override it
    #[arg(long, env = "NUMASERVE_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
}

/// Each holds for every model.
#[derive(Args, Clone, Default)]
pub struct ModelFlags {
    /// How many replicas to run; more than the NUMA nodes divides their cores [default: one for each node]
    #[arg(long, env = "NUMASERVE_REPLICAS", value_name = "N")]
    pub replicas: Option<NonZeroUsize>,
    /// The most tokens of prompt and answer together [default: chosen by the memory that there is]
    #[arg(long, env = "NUMASERVE_CONTEXT", value_name = "N")]
    pub context: Option<NonZeroUsize>,
    /// Each replica's memory for the states of past prompts [default: chosen by the memory that there is]
    #[arg(long, env = "NUMASERVE_PROMPT_CACHE_MIB", value_name = "N")]
    pub prompt_cache_mib: Option<u32>,
    /// Whose arithmetic to use [default: auto]
    #[arg(long, env = "NUMASERVE_KERNELS", ignore_case = true)]
    pub kernels: Option<Kernels>,
    /// A llama-server binary to run in place of the built-in engine
    #[arg(long, env = "NUMASERVE_RUNTIME", value_name = "PATH")]
    pub runtime: Option<PathBuf>,
}

#[derive(Args, Clone, Default)]
pub struct ServeArguments {
    #[command(flatten)]
    pub sources: Sources,
    /// The host and port to listen on [default: 127.0.0.1:8080]
    #[arg(long, env = "NUMASERVE_LISTEN", value_name = "ADDR")]
    pub listen: Option<String>,
    /// How many requests may wait for a model's replicas; the rest get 429 [default: 64]
    #[arg(long, env = "NUMASERVE_QUEUE", value_name = "N")]
    pub queue: Option<usize>,
    /// How to write the log [default: text]
    #[arg(long, env = "NUMASERVE_LOG_FORMAT", value_name = "FORMAT", ignore_case = true)]
    pub log_format: Option<LogFormat>,
    #[arg(long, hide = true)]
    pub unbind: Option<Unbind>,
    #[command(flatten)]
    pub flags: ModelFlags,
}

#[derive(Args)]
pub struct PlanArguments {
    #[command(flatten)]
    pub sources: Sources,
    #[command(flatten)]
    pub flags: ModelFlags,
    /// Plan for the machine that this file of hwloc's describes (`lstopo FILE.xml` writes one)
    #[arg(long, value_name = "FILE.xml")]
    pub topology: Option<PathBuf>,
    /// Print the plan as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct DaemonArguments {
    /// The daemon's config file, for its address
    #[arg(long, env = "NUMASERVE_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The host and port that the daemon listens on [default: 127.0.0.1:8080]
    #[arg(long, env = "NUMASERVE_LISTEN", value_name = "ADDR")]
    pub listen: Option<String>,
    /// Print the answer as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct DoctorArguments {
    #[command(flatten)]
    pub sources: Sources,
    /// Print the findings as JSON
    #[arg(long)]
    pub json: bool,
}
