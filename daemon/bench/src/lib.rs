//! `numaserve bench` and `numaserve tune`: their arguments, their runs and their output. Servers are measured
//! from outside, over HTTP. The daemon supplies whatever needs the host, the config or the plan.

#![forbid(unsafe_code)]

mod arguments;
mod cases;
mod digest;
mod error;
mod output;
mod race;
mod results;
mod server;
mod serving;
mod sweep;
mod trial;
mod tune;

pub use arguments::{
    BenchArguments, KV_CACHES, Kernels, MODEL_HELP, Mode, RatesArguments, Subject, SweepArguments,
    TuneArguments, value_name,
};
use digest::digest;
pub use error::BenchError;
pub use output::present;
pub use race::report::Report;
pub use race::{Settings, run};
pub use results::Results;
pub use results::tables::table;
pub use server::peer::Peer;
pub use server::process::{Host, answer, ask};
pub use server::workload::context_for;
pub use serving::serving;
pub use sweep::sweep;
pub use trial::setup::{Setting, Setup};
pub use tune::tune;
