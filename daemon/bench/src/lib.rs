//! `numaserve bench` and `numaserve tune`. Servers are measured from outside, over HTTP.

#![forbid(unsafe_code)]

mod cases;
mod digest;
mod error;
mod race;
mod results;
mod server;
mod serving;
mod sweep;
mod trial;
mod tune;

pub use cases::Cases;
pub use cases::client::Client;
use digest::digest;
pub use error::BenchError;
pub use race::report::Report;
pub use race::{Settings, run};
pub use results::Results;
pub use results::journal::Journal;
pub use server::peer::Peer;
pub use server::process::{Host, answer, ask};
pub use server::workload::context_for;
pub use serving::{Serving, Target};
pub use sweep::{BUILT_IN, Place, Sweep};
pub use trial::setup::{Setting, Setup};
pub use tune::{Options, Tuning};
