//! What operators see.

pub(crate) mod haproxy;
pub(crate) mod metrics;
pub(crate) mod page;
pub(crate) mod status;
