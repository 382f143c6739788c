//! ggml's thread pool, with each thread pinned to one CPU.

use std::ptr::NonNull;

use crate::{LlamaError, c_int, count, sys};

unsafe extern "C" {
    fn numaserve_barriers_passed(pool: *const sys::ggml_threadpool) -> u32;
}

pub(super) struct Pool {
    raw: NonNull<sys::ggml_threadpool>,
    pub threads: usize,
}

impl Pool {
    /// The calling thread is one of the pool's, and is pinned too.
    pub(super) fn new(cpus: &[usize], are_pinned: bool) -> Result<Self, LlamaError> {
        assert!(!cpus.is_empty());
        // SAFETY: this only fills in a struct.
        let mut params = unsafe { sys::ggml_threadpool_params_default(c_int(cpus.len())) };
        // Asleep, it pins the calling thread whenever it is woken, which two pools that take turns need.
        (params.strict_cpu, params.paused) = (are_pinned, true);
        let limit = params.cpumask.len();
        for &cpu in cpus.iter().filter(|_| are_pinned) {
            let too_high =
                || LlamaError(format!("llama.cpp cannot pin a thread to CPU {cpu}: its limit is {limit}"));
            *params.cpumask.get_mut(cpu).ok_or_else(too_high)? = true;
        }
        Self::start(params)
    }

    /// A pool of just the calling thread, which stays where it is.
    pub(super) fn of_caller() -> Result<Self, LlamaError> {
        // SAFETY: this only fills in a struct.
        Self::start(unsafe { sys::ggml_threadpool_params_default(1) })
    }

    fn start(mut params: sys::ggml_threadpool_params) -> Result<Self, LlamaError> {
        // SAFETY: the pool copies its parameters.
        let raw = unsafe { sys::ggml_threadpool_new(&mut params) };
        let raw =
            NonNull::new(raw).ok_or_else(|| LlamaError("llama.cpp could not start its threads".into()))?;
        Ok(Self { raw, threads: count(params.n_threads) })
    }

    pub(super) fn barriers(&self) -> u32 {
        // SAFETY: the pool is live.
        unsafe { numaserve_barriers_passed(self.as_ptr()) }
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
