//! The operators that we run in llama.cpp's place. Each checks a node, and then calls a kernel.

mod lookup;
mod product;
mod workspace;

pub(crate) use workspace::{Thread, Workspace};

use crate::seams::tensor::Tensor;
use crate::sys;

pub(crate) trait Operator: Sync {
    /// What a profile calls it.
    fn name(&self) -> String;

    /// Does this thread's share.
    ///
    /// # Safety
    /// Every thread must call this once, after the nodes before it have finished and before any later one starts.
    unsafe fn run(&self, thread: Thread);
}

/// Goes through a graph's nodes in order, and picks those that we take.
#[derive(Default)]
pub(crate) struct Matcher {
    /// The tensor that the workspace holds in 8 bits at this point, which Q, K and V can share.
    quantized: Option<Tensor>,
}

impl Matcher {
    /// What to run for `node`, in order, or `None` to leave it to llama.cpp.
    pub(crate) fn operators_for(
        &mut self,
        node: Tensor,
        workspace: &mut Workspace,
    ) -> Option<Vec<Box<dyn Operator>>> {
        // An operator that works in place outdates the 8-bit copy.
        self.quantized.take_if(|quantized| quantized.root() == node.root());
        match node.op() {
            sys::GGML_OP_MUL_MAT | sys::GGML_OP_MUL_MAT_ID => {
                product::operators(node, &mut self.quantized, workspace)
            }
            sys::GGML_OP_GET_ROWS => Some(vec![Box::new(lookup::Lookup::of(node)?)]),
            _ => None,
        }
    }
}
