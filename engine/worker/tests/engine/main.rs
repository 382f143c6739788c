//! The engine on whole models: real ones, stand-ins and tiny ones.

mod adapters;
mod agreement;
mod architectures;
mod import;
mod lending;
mod prefix_reuse;
mod prompt_cache;
mod speculation;
mod support;
