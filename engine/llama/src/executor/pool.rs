//! ggml's thread pool, with each thread pinned to one CPU.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};

use super::balance::{Balance, level_nodes};
use super::barrier::Barrier;
use super::seating::Seating;
use crate::operators::Workspace;
use crate::progress::count_step;
use crate::{ContextSettings, LlamaError, Split, c_int, shim, sys};

/// Between graphs, threads spin for this many times 131,072 pauses: a few milliseconds, which is long enough
/// for the next token to be sampled. Arm's pause takes next to no time.
const POLLING: u32 = if cfg!(target_arch = "aarch64") { 16 } else { 2 };

pub(super) struct Pool {
    raw: NonNull<sys::ggml_threadpool>,
    pub threads: usize,
    pub barrier: Barrier,
    pub seating: Seating,
    balance: RefCell<Balance>,
}

impl Pool {
    /// The calling thread is one of the pool's, and is pinned too.
    pub(super) fn new(cpus: &[usize], settings: &ContextSettings, split: &Split) -> Result<Self, LlamaError> {
        let (seating, are_pinned) = (Seating::new(cpus, settings, split)?, settings.are_pinned);
        // SAFETY: this only fills in a struct.
        let mut params = unsafe { sys::ggml_threadpool_params_default(c_int(cpus.len())) };
        // Asleep, it pins the calling thread whenever it is woken, which two pools that take turns need.
        (params.strict_cpu, params.paused, params.poll) = (are_pinned, true, POLLING);
        let limit = params.cpumask.len();
        for &cpu in cpus.iter().filter(|_| are_pinned) {
            let too_high = || {
                LlamaError::new(format!("llama.cpp cannot pin a thread to CPU {cpu}: its limit is {limit}"))
            };
            *params.cpumask.get_mut(cpu).ok_or_else(too_high)? = true;
        }
        // SAFETY: the pool copies its parameters.
        let raw = unsafe { sys::ggml_threadpool_new(&mut params) };
        let raw =
            NonNull::new(raw).ok_or_else(|| LlamaError::new("llama.cpp could not start its threads"))?;
        let threads = cpus.len();
        Ok(Self {
            raw,
            threads,
            barrier: Barrier::default(),
            seating,
            balance: Balance::even(threads).into(),
        })
    }

    /// Calls `run` with the bounds of the parts' shares and each node's parts, and learns the threads' speeds from it.
    /// More `parts` than threads get equal shares, and teach nothing. A split model has a part for each thread.
    pub(super) fn balanced(
        &self,
        workspace: &mut Workspace,
        parts: usize,
        run: impl FnOnce(&Workspace, &[usize], &[Range<usize>]) -> sys::ggml_status,
    ) -> sys::ggml_status {
        let (mut learnt, nodes) = (self.balance.borrow_mut(), &self.seating.nodes);
        let is_imagined = parts > self.threads && nodes.len() == 1;
        let status = if is_imagined {
            run(workspace, Balance::even(parts).bounds(), std::slice::from_ref(&(0..parts)))
        } else {
            run(workspace, learnt.bounds(), nodes)
        };
        let mut times = workspace.take_streaming_times(self.threads);
        if status == sys::GGML_STATUS_SUCCESS && !is_imagined {
            level_nodes(&mut times, nodes);
            learnt.learn(&times);
        }
        status
    }

    /// Has ggml run `nodes` on these threads, in place of the graph's own.
    ///
    /// # Safety
    /// The backend must be the CPU's, and the graph and the nodes must be live.
    pub(super) unsafe fn compute(
        &self,
        backend: sys::ggml_backend_t,
        graph: *mut sys::ggml_cgraph,
        nodes: &[*mut sys::ggml_tensor],
        cancel: &AtomicBool,
    ) -> sys::ggml_status {
        unsafe extern "C" fn is_cancelled(flag: *mut c_void) -> bool {
            count_step();
            // SAFETY: ggml passes back the flag below, while the graph runs.
            unsafe { &*flag.cast::<AtomicBool>() }.load(Ordering::Relaxed)
        }
        // SAFETY: the pool and the flag outlive the computation, and the caller vouches for the rest.
        unsafe {
            sys::ggml_backend_cpu_set_threadpool(backend, self.as_ptr());
            sys::ggml_backend_cpu_set_n_threads(backend, c_int(self.threads));
            sys::ggml_backend_cpu_set_abort_callback(backend, Some(is_cancelled), cancel.as_ptr().cast());
            shim::numaserve_compute_nodes(backend, graph, nodes.as_ptr().cast_mut(), c_int(nodes.len()))
        }
    }

    /// Ours and ggml's.
    pub(super) fn barriers(&self) -> u32 {
        // SAFETY: the pool is live.
        unsafe { shim::numaserve_barriers_passed(self.as_ptr()) }.wrapping_add(self.barrier.meetings())
    }

    pub(super) fn as_ptr(&self) -> *mut sys::ggml_threadpool {
        self.raw.as_ptr()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: no graph is running, since running one borrows the executor that owns the pool.
        unsafe { sys::ggml_threadpool_free(self.as_ptr()) }
    }
}
