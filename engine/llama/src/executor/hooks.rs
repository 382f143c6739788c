//! The two places where we enter llama.cpp: it hands us weights to repack, and graphs to run.

use crate::graph::weights;
use crate::shim;

/// # Safety
/// Must be called once, before any model is loaded, while no other thread is in llama.cpp.
pub(crate) unsafe fn install() {
    let hooks = shim::hooks {
        allocated: Some(weights::keep_in_memory),
        supports: Some(weights::supports),
        packed_size: Some(weights::packed_size),
        pack: Some(weights::pack),
        unpack: Some(weights::unpack),
        optimize: Some(super::optimize),
        compute: Some(super::compute),
    };
    // SAFETY: the caller rules out a race on ggml's tables.
    unsafe { shim::numaserve_install(hooks) }
}
