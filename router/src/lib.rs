//! The public HTTP API. A request is validated, queued, given a replica, and streamed back.

#![forbid(unsafe_code)]

mod agent;
mod app;
mod body;
mod browsers;
mod connections;
mod dialects;
mod error;
mod fleet;
mod generation;
mod keys;
mod metrics;
mod monitoring;
mod openai;
mod page;
mod pool;
mod replica;
mod routes;
mod scheduler;
mod streaming;
#[cfg(test)]
mod tests;
mod tls;
mod worker;

pub use app::{App, Settings};
pub use fleet::Fleet;
pub use keys::{Key, Keys};
pub use pool::{Probe, Slot, WorkerHandle};
pub use replica::{Proof, Seat};
pub use scheduler::Limits;
pub use tls::{Tls, TlsError};

#[derive(Clone)]
struct RequestId(String);

fn unix_seconds() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
