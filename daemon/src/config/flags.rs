//! The flags and environment variables that override the file.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use numaserve_bench::MODEL_HELP;

use super::{Kernels, LogFormat, Unbind};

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
    /// For `bench`, which times plain decoding.
    #[arg(long, hide = true)]
    pub no_speculation: bool,
}

#[derive(Args, Clone, Default)]
pub struct ServeArguments {
    #[command(flatten)]
    pub sources: Sources,
    /// The host and port to listen on [default: 127.0.0.1:8080]
    #[arg(long, env = "NUMASERVE_LISTEN", value_name = "ADDR")]
    pub listen: Option<String>,
    /// How many requests may wait for a model's replicas; the rest get 429 [default: 1024]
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
