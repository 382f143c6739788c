//! Each kernel against a scalar loop.

mod attention;
mod float_operators;
mod products;
mod support;
