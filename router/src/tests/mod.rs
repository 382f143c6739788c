//! The router as its clients see it: real sockets in front, and scripted workers behind.

mod connections;
mod cors;
mod dialects;
mod fields;
mod keys;
mod logprobs;
mod monitoring;
mod queue;
mod retry;
mod support;
