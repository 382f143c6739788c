//! The public HTTP API. A request is validated, queued, given a replica, and streamed back.

#![forbid(unsafe_code)]

mod api;
mod app;
mod dispatch;
mod error;
mod http;
mod observe;
mod routes;
#[cfg(test)]
mod tests;

pub use app::{App, Settings};
pub use dispatch::fleet::Fleet;
pub use dispatch::pool::{Probe, Slot, WorkerHandle};
pub use dispatch::replica::{Proof, Seat};
pub use dispatch::scheduler::Limits;
pub use http::keys::{Key, Keys};
pub use http::tls::{Tls, TlsError};

#[derive(Clone)]
struct RequestId(String);

fn unix_seconds() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
