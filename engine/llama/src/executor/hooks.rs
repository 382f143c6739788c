//! The two places where we enter llama.cpp: it hands us weights to repack, and graphs to run.

use std::ffi::c_void;

use crate::graph::weights;
use crate::sys;

#[repr(C)]
struct Hooks {
    allocated: unsafe extern "C" fn(*mut c_void, usize),
    supports: unsafe extern "C" fn(*const sys::ggml_tensor) -> bool,
    packed_size: unsafe extern "C" fn(*const sys::ggml_tensor) -> usize,
    pack: unsafe extern "C" fn(*const sys::ggml_tensor, *const u8, usize, usize),
    unpack: unsafe extern "C" fn(*const sys::ggml_tensor, *mut u8, usize, usize),
    optimize: unsafe extern "C" fn(*mut sys::ggml_cgraph, super::KeepUntil, *mut c_void),
    compute: unsafe extern "C" fn(sys::ggml_backend_t, *mut sys::ggml_cgraph) -> sys::ggml_status,
}

unsafe extern "C" {
    fn numaserve_install(hooks: Hooks);
}

/// # Safety
/// Must be called once, before any model is loaded, while no other thread is in llama.cpp.
pub(crate) unsafe fn install() {
    let hooks = Hooks {
        allocated: weights::keep_in_memory,
        supports: weights::supports,
        packed_size: weights::packed_size,
        pack: weights::pack,
        unpack: weights::unpack,
        optimize: super::optimize,
        compute: super::compute,
    };
    // SAFETY: the caller rules out a race on ggml's tables, and `Hooks` mirrors the shim's struct.
    unsafe { numaserve_install(hooks) }
}
