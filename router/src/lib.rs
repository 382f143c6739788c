//! The public HTTP API. A request is validated, queued, given a replica, and streamed back.

#![forbid(unsafe_code)]

mod api;
mod app;
mod caller;
mod dispatch;
mod error;
mod http;
mod observe;
mod request_log;
mod routes;
#[cfg(test)]
mod tests;

pub use app::App;
pub use caller::Rights;
pub use dispatch::fleet::Fleet;
pub use dispatch::pool::{Pool, Probe, Slot, WorkerHandle};
pub use dispatch::replica::{Proof, Seat, ShareProof};
pub use dispatch::scheduler::{Claim, Limits, Residence};
pub use http::Settings;
pub use http::keys::{Key, Keys};
pub use http::tls::{Tls, TlsError};
