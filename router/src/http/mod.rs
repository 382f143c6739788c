//! Connections, TLS, keys, origins and body limits.

pub(crate) mod body;
pub(crate) mod connections;
pub(crate) mod cors;
pub(crate) mod keys;
pub(crate) mod tls;
