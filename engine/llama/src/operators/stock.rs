//! llama.cpp's own operators that need no barrier, called from within our steps.

use super::{Operator, Thread};
use crate::graph::Tensor;
use crate::{c_int, shim, sys};

const MOST_SOURCES: usize = 3;

pub(crate) struct Stock {
    node: Tensor,
    /// The work buffer that ggml asks for with this many threads. Fewer never need more.
    work_bytes: usize,
    threads: usize,
}

impl Stock {
    pub(crate) fn new(node: Tensor, threads: usize) -> Self {
        // SAFETY: the node is live.
        let work_bytes = unsafe { shim::numaserve_work_bytes(node.as_ptr(), c_int(threads)) };
        Self { node, work_bytes, threads }
    }

    pub(crate) fn name_of(node: Tensor) -> String {
        format!("llama.cpp's {}", node.op_name())
    }
}

pub(super) fn fits(node: Tensor) -> bool {
    // From any other type, ggml asks for a work buffer that is large enough for its first thread alone.
    let has_room = node.op() != sys::GGML_OP_SET_ROWS || node.source(0).kind() == sys::GGML_TYPE_F32;
    // SAFETY: the node is live.
    let needs_no_barrier = unsafe { shim::numaserve_needs_no_barrier(node.as_ptr()) };
    needs_no_barrier && has_room && node.raw().src[MOST_SOURCES..].iter().all(|source| source.is_null())
}

impl Operator for Stock {
    fn name(&self) -> String {
        Self::name_of(self.node)
    }

    unsafe fn run(&self, Thread { private, team, .. }: Thread) {
        // ggml knows nothing of each thread's own copies, so it gets descriptions that point at ours.
        let for_this_thread =
            |tensor: Tensor| sys::ggml_tensor { data: tensor.data().cast(), ..*tensor.raw() };
        let mut node = for_this_thread(self.node);
        let mut sources: [_; MOST_SOURCES] =
            std::array::from_fn(|index| self.node.optional_source(index).map(for_this_thread));
        for (link, source) in node.src.iter_mut().zip(&mut sources) {
            *link = source.as_mut().map_or(std::ptr::null_mut(), std::ptr::from_mut);
        }
        let (thread, threads) = (c_int(team.index), c_int(team.count));
        // A benchmark can divide it into more parts than there are threads.
        let bytes = if team.count <= self.threads {
            self.work_bytes
        } else {
            Self::new(self.node, team.count).work_bytes
        };
        private.stock_work.reserve(bytes.div_ceil(size_of::<u64>()));
        let work = private.stock_work.as_mut_ptr().cast();
        // SAFETY: the node `fits`, so it needs no pool. The work buffer is as large as ggml asks, and is ours alone.
        unsafe { shim::numaserve_compute_share(&mut node, thread, threads, work, bytes) };
    }
}
