//! The command lines of `bench` and `tune`, and the values that `serve` shares with them.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use numaserve_protocol::{KernelChoice, KvCache};

use crate::Setting;

/// In place of a runtime's path.
pub(crate) const BUILT_IN: &str = "builtin";
pub const MODEL_HELP: &str = "A .gguf file, a checkpoint folder, or org/repo[:QUANT] on Hugging Face";
pub const KV_CACHES: [KvCache; 6] =
    [KvCache::F16, KvCache::Q8_0, KvCache::Q4_0, KvCache::Turbo2, KvCache::Turbo3, KvCache::Turbo4];

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct BenchArguments {
    #[command(subcommand)]
    pub mode: Option<Mode>,
    #[command(flatten)]
    pub rates: RatesArguments,
}

#[derive(Subcommand)]
pub enum Mode {
    /// Measure token rates under every combination of some settings
    Sweep(SweepArguments),
    /// Run a workload against a config or a URL, and score its answers
    Serving(ServingArguments),
    /// Show results that were saved with --json
    Show {
        file: PathBuf,
        #[command(flatten)]
        formats: Formats,
    },
}

#[derive(Args)]
pub struct RatesArguments {
    #[arg(required = true, help = MODEL_HELP)]
    pub model: Option<String>,
    /// The tokens of prompt to prefill and then decode after; repeat it, or give a list such as 512,4096
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "512")]
    pub depth: Vec<NonZeroUsize>,
    /// How many turns each server gets at each depth
    #[arg(long, value_name = "N", default_value = "5")]
    pub rounds: NonZeroUsize,
    /// A llama-server binary to race on the same file and cores; repeat it for each
    #[arg(long, value_name = "PATH")]
    pub against: Vec<PathBuf>,
    /// Give our time by operator too
    #[arg(long)]
    pub profile: bool,
    /// Whose arithmetic to use
    #[arg(long, ignore_case = true, default_value = "auto")]
    pub kernels: Kernels,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kernels {
    /// The fastest of our kernels that this CPU can run
    Auto,
    /// The same, but never AMX
    NoAmx,
    /// Our AVX2 kernels, even where AVX-512 is there
    Avx2,
    /// Our NEON kernels, even where i8mm is there
    Neon,
    /// llama.cpp's own code, for comparison
    Off,
}

impl From<Kernels> for KernelChoice {
    fn from(kernels: Kernels) -> Self {
        match kernels {
            Kernels::Auto => Self::Auto,
            Kernels::NoAmx => Self::WithoutAmx,
            Kernels::Avx2 | Kernels::Neon => Self::Baseline,
            Kernels::Off => Self::Off,
        }
    }
}

/// A flag's value as it is typed.
pub fn value_name(value: &impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().into()
}

#[derive(Args)]
pub struct Formats {
    /// Print the results as JSON
    #[arg(long)]
    pub json: bool,
    /// Print the results as CSV
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
    /// Write a report with charts too
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
}

#[derive(Args)]
pub struct RunFlags {
    #[command(flatten)]
    pub formats: Formats,
    /// Start again, where the same command would go on after an interruption
    #[arg(long)]
    pub fresh: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Placement {
    /// Threads and memory on one node
    Node,
    /// A replica on every node, of which the idle ones help the busy one
    Lending,
    /// Threads on every node, and each computes its own rows of the weights
    Split,
    /// Threads on every node, and memory where it is first touched
    Across,
    /// Threads on every node, and memory spread over all
    Interleaved,
    /// Both left to the kernel
    Unbound,
}

/// Each setting takes a list such as 8,16, or can be repeated.
#[derive(Args)]
pub struct SweepArguments {
    #[arg(required = true, help = MODEL_HELP)]
    pub models: Vec<String>,
    /// The path of a llama-server, or `builtin`
    #[arg(long, value_name = "PATH", value_delimiter = ',', default_value = BUILT_IN)]
    pub runtime: Vec<String>,
    /// For both prefill and decode [default: the cores of one node]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    pub threads: Vec<NonZeroUsize>,
    /// Where the threads and the memory lie
    #[arg(long, value_delimiter = ',', ignore_case = true, default_value = "node")]
    pub placement: Vec<Placement>,
    /// The tokens of prompt to prefill and then decode after
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "512")]
    pub depth: Vec<NonZeroUsize>,
    /// How keys and values are stored
    #[arg(long, value_name = "TYPE", value_delimiter = ',', ignore_case = true, default_value = "f16")]
    #[arg(value_parser = KV_CACHES.map(KvCache::name))]
    pub kv_cache: Vec<String>,
    /// The tokens of a prompt that are computed together
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "512")]
    pub batch: Vec<NonZeroUsize>,
    /// How often each row is measured
    #[arg(long, value_name = "N", default_value = "3")]
    pub rounds: NonZeroUsize,
    #[command(flatten)]
    pub run: RunFlags,
}

#[derive(Args)]
pub struct Subject {
    #[arg(help = MODEL_HELP)]
    pub model: Option<String>,
    /// A TOML file of settings, whose first model is measured
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// JSON Lines of chat requests, or a file of the Berkeley leaderboard's; repeat it for each [default: built in]
    #[arg(long, value_name = "FILE")]
    pub workload: Vec<PathBuf>,
}

impl Subject {
    /// The flags that choose the same cases again.
    pub(crate) fn workload_flags(&self) -> Vec<String> {
        self.workload.iter().flat_map(|path| ["--workload".into(), path.display().to_string()]).collect()
    }
}

#[derive(Args)]
pub struct ServingArguments {
    #[command(flatten)]
    pub subject: Subject,
    /// Change a setting of the model, such as speculation=ngram; repeat it for each
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<Setting>,
    /// Measure a running server, for which MODEL is a name and NUMASERVE_API_KEY the key
    #[arg(long, conflicts_with_all = ["config", "set"], value_parser = plain_url)]
    pub url: Option<String>,
    /// How many requests are open at once; repeat it, or give a list
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "1,2,4")]
    pub concurrency: Vec<NonZeroUsize>,
    /// How often each row is measured
    #[arg(long, value_name = "N", default_value = "3")]
    pub rounds: NonZeroUsize,
    /// Take only this many cases, with each category's share
    #[arg(long, value_name = "N")]
    pub limit: Option<NonZeroUsize>,
    #[command(flatten)]
    pub run: RunFlags,
}

/// Refuses a URL that could hold a secret, because the report prints it.
fn plain_url(url: &str) -> Result<String, &'static str> {
    match url.split_once("://") {
        Some(("http" | "https", rest)) if !rest.contains(['@', '?']) => Ok(url.into()),
        _ => Err("write it as http://HOST:PORT/v1, and put any key in NUMASERVE_API_KEY"),
    }
}

#[derive(Args)]
pub struct TuneArguments {
    #[command(flatten)]
    pub subject: Subject,
    /// How long to search, such as 90s, 20m or 2h
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = humantime::parse_duration)]
    pub budget: Duration,
    /// Stock llama.cpp's llama-server [default: the built-in engine with our kernels off]
    #[arg(long, value_name = "PATH")]
    pub baseline: Option<PathBuf>,
    /// Another llama-server to try; repeat it for each
    #[arg(long, value_name = "PATH")]
    pub runtime: Vec<PathBuf>,
    /// A smaller model to try drafts from; repeat it for each
    #[arg(long, value_name = "MODEL")]
    pub draft_model: Vec<String>,
    /// Try only these, such as "speculation=ngram kv_cache=q8_0"; repeat it for each candidate
    #[arg(long = "try", value_name = "SETTINGS", conflicts_with_all = ["runtime", "draft_model"], value_parser = Setting::list)]
    pub candidates: Vec<Candidate>,
    /// Where to write the winner's config
    #[arg(long, value_name = "FILE", default_value = "numaserve-tuned.toml")]
    pub output: PathBuf,
    /// Replace that file if it exists
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub run: RunFlags,
}

/// Without this alias, clap would read the inner `Vec` as several values of the flag.
type Candidate = Vec<Setting>;
