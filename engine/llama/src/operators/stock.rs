//! llama.cpp's own operators that need no barrier, called from within our steps.

use super::{Operator, Thread};
use crate::graph::Tensor;
use crate::{c_int, shim, sys};

const MOST_SOURCES: usize = 3;

pub(crate) struct Stock(pub Tensor);

pub(super) fn fits(node: Tensor) -> bool {
    // From any other type, ggml asks for a work buffer that is large enough for its first thread alone.
    let has_room = node.op() != sys::GGML_OP_SET_ROWS || node.source(0).kind() == sys::GGML_TYPE_F32;
    // SAFETY: the node is live.
    let needs_no_barrier = unsafe { shim::numaserve_needs_no_barrier(node.as_ptr()) };
    needs_no_barrier && has_room && node.raw().src[MOST_SOURCES..].iter().all(|source| source.is_null())
}

impl Operator for Stock {
    fn name(&self) -> String {
        format!("llama.cpp's {}", self.0.op_name())
    }

    unsafe fn run(&self, Thread { private, team, .. }: Thread) {
        // ggml knows nothing of each thread's own copies, so it gets descriptions that point at ours.
        let for_this_thread =
            |tensor: Tensor| sys::ggml_tensor { data: tensor.data().cast(), ..*tensor.raw() };
        let mut node = for_this_thread(self.0);
        let mut sources: [_; MOST_SOURCES] =
            std::array::from_fn(|index| self.0.optional_source(index).map(for_this_thread));
        for (link, source) in node.src.iter_mut().zip(&mut sources) {
            *link = source.as_mut().map_or(std::ptr::null_mut(), std::ptr::from_mut);
        }
        let (thread, threads) = (c_int(team.index), c_int(team.count));
        // SAFETY: the node `fits`, so it needs no pool. The work buffer is as large as ggml asks, and is ours alone.
        unsafe {
            let bytes = shim::numaserve_work_bytes(&mut node, threads);
            private.stock_work.reserve(bytes.div_ceil(size_of::<u64>()));
            shim::numaserve_compute_share(
                &mut node,
                thread,
                threads,
                private.stock_work.as_mut_ptr().cast(),
                bytes,
            );
        }
    }
}
