//! Runs llama.cpp's own small operators on one thread, so that a run of them needs no barriers.

use super::pool::Pool;
use crate::operators::{Operator, Thread};
use crate::{LlamaError, c_int, sys};

unsafe extern "C" {
    pub(super) fn numaserve_compute_nodes(
        backend: sys::ggml_backend_t,
        graph: *const sys::ggml_cgraph,
        nodes: *const *mut sys::ggml_tensor,
        count: i32,
    ) -> sys::ggml_status;
}

/// A stock CPU backend that computes on its caller's thread alone.
pub(super) struct SerialBackend {
    pub raw: sys::ggml_backend_t,
    _pool: Pool,
}

impl SerialBackend {
    pub(super) fn new() -> Result<Self, LlamaError> {
        let pool = Pool::of_caller()?;
        // SAFETY: the backend is a new CPU one, and is dropped before the pool.
        unsafe {
            let raw = sys::ggml_backend_cpu_init();
            sys::ggml_backend_cpu_set_n_threads(raw, 1);
            sys::ggml_backend_cpu_set_threadpool(raw, pool.as_ptr());
            Ok(Self { raw, _pool: pool })
        }
    }
}

impl Drop for SerialBackend {
    fn drop(&mut self) {
        // SAFETY: no graph is running, since running one borrows the executor that owns the backend.
        unsafe { sys::ggml_backend_free(self.raw) }
    }
}

pub(super) struct SerialNodes {
    pub backend: sys::ggml_backend_t,
    pub graph: *const sys::ggml_cgraph,
    pub nodes: Vec<*mut sys::ggml_tensor>,
}

// SAFETY: only the first thread runs a serial operator.
unsafe impl Sync for SerialNodes {}

impl Operator for SerialNodes {
    fn name(&self) -> String {
        "llama.cpp's small operators".into()
    }

    unsafe fn run(&self, _: Thread) {
        // SAFETY: the executor owns the backend, and the graph and its nodes are those being computed.
        let status = unsafe {
            numaserve_compute_nodes(self.backend, self.graph, self.nodes.as_ptr(), c_int(self.nodes.len()))
        };
        assert_eq!(status, sys::GGML_STATUS_SUCCESS);
    }
}
