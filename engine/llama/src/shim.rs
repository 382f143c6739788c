//! The shim's functions and structs, which `build.rs` generates from `shim/shim.h`.

#![allow(non_camel_case_types)]

use crate::sys::*;

include!(concat!(env!("OUT_DIR"), "/shim.rs"));
