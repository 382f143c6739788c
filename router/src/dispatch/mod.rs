//! Takes a valid request to a worker and back: the scheduler, the pools of replicas, and a request's run.
//!
//! It knows nothing of dialects or of clients' connections.

pub(crate) mod counters;
pub(crate) mod fleet;
pub(crate) mod pool;
pub(crate) mod replica;
pub(crate) mod request;
pub(crate) mod run;
pub(crate) mod scheduler;
pub(crate) mod worker;
