//! The two places where llama.cpp calls us: it hands us weights to repack, and graphs to run.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;

use super::Executor;
use crate::graph::{Graph, all_nodes, weights};
use crate::operators::fusions;
use crate::{shim, sys};

thread_local! {
    /// llama.cpp computes on its caller's thread, so this reaches every graph of a call.
    static LENT: Cell<Option<(NonNull<Executor>, NonNull<AtomicBool>)>> = const { Cell::new(None) };
}

/// # Safety
/// Must be called once, before any model is loaded, while no other thread is in llama.cpp.
pub(crate) unsafe fn install() {
    numaserve_kernels::set_grids(weights::grid_of);
    let hooks = shim::hooks {
        allocated: Some(weights::keep_in_memory),
        supports: Some(weights::supports),
        packed_size: Some(weights::packed_size),
        unpack: Some(weights::unpack),
        optimize: Some(optimize),
        compute: Some(compute),
    };
    // SAFETY: the caller rules out a race on ggml's tables.
    unsafe { shim::numaserve_install(hooks) }
}

impl Executor {
    /// Runs `call`, whose graphs this executor computes until `cancel` is set.
    pub(crate) fn lend<T>(&mut self, cancel: &AtomicBool, call: impl FnOnce() -> T) -> T {
        /// Ends the loan even if `call` panics, so that neither pointer outlives its borrow.
        struct Loan;
        impl Drop for Loan {
            fn drop(&mut self) {
                LENT.set(None);
            }
        }
        LENT.set(Some((self.into(), cancel.into())));
        let _loan = Loan;
        call()
    }
}

/// Runs before a graph's memory is allocated.
unsafe extern "C" fn optimize(graph: *mut sys::ggml_cgraph, keep_until: shim::keep_until, data: *mut c_void) {
    let keep_until = keep_until.expect("the scheduler can keep tensors");
    // SAFETY: `lend` gave up its `&mut` for the length of the call that this is part of. ggml passes a live
    // graph, and a function that takes its own data and that graph's tensors.
    unsafe {
        if LENT.get().is_some_and(|(executor, _)| executor.as_ref().planner.is_some()) {
            for fusion in fusions(&Graph::new(&all_nodes(graph))) {
                fusion.keep.iter().for_each(|kept| keep_until(data, kept.as_ptr(), fusion.last().as_ptr()));
            }
        }
    }
}

unsafe extern "C" fn compute(backend: sys::ggml_backend_t, graph: *mut sys::ggml_cgraph) -> sys::ggml_status {
    let (mut executor, cancel) = LENT.get().expect("graphs are computed inside `lend`");
    // SAFETY: `lend` gave up both borrows for the length of the call that this is part of, and ggml calls
    // neither hook again until this one returns.
    unsafe { executor.as_mut().compute(backend, graph, cancel.as_ref()) }
}
