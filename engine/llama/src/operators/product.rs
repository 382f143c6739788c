//! `MUL_MAT` and `MUL_MAT_ID` on packed weights.

use numaserve_kernels::{INPUT_BLOCK, InputBlock, Product, Routing};

use super::{Operator, Thread, Workspace};
use crate::seams::tensor::Tensor;
use crate::seams::weights::Matrices;
use crate::{count, sys};

/// Up to this many values, each thread quantizes all of the input for itself: that costs less than a barrier.
const MOST_PRIVATE_INPUTS: usize = 16 << 10;
/// Short enough to balance the threads and to notice a cancel, long enough to reuse cached inputs.
const LONGEST_RUN_OF_TILES: usize = 16;

pub(super) fn operators(
    node: Tensor,
    quantized: &mut Option<Tensor>,
    workspace: &mut Workspace,
) -> Option<Vec<Box<dyn Operator>>> {
    let (weights, input) = (node.source(0), node.source(1));
    let matrices = Matrices::of(weights).filter(|_| weights.is_packed())?;
    let experts = (node.op() == sys::GGML_OP_MUL_MAT_ID).then(|| node.source(2));
    let fits = input.has_float_rows()
        && node.has_float_rows()
        && node.is_contiguous()
        && experts.is_none_or(|ids| ids.strides()[0] == size_of::<i32>());
    if !fits {
        return None;
    }

    let shared_input = input.elements() > MOST_PRIVATE_INPUTS;
    let mut operators: Vec<Box<dyn Operator>> = Vec::new();
    if shared_input && quantized.replace(input) != Some(input) {
        workspace.reserve_inputs(input.elements() / INPUT_BLOCK);
        operators.push(Box::new(Quantize(input)));
    }
    operators.push(Box::new(Multiply { matrices, input, experts, result: node, shared_input }));
    Some(operators)
}

/// Puts a tensor into the workspace's shared inputs.
struct Quantize(Tensor);

impl Operator for Quantize {
    fn name(&self) -> String {
        "input quantization".into()
    }

    unsafe fn run(&self, Thread { kernels, team, .. }: Thread) {
        let blocks = self.0.size()[0] / INPUT_BLOCK;
        for row in team.share(self.0.rows()) {
            // SAFETY: the input is computed floats, and each thread writes its own rows' blocks.
            unsafe { kernels.quantize(self.0.row(row), team.inputs_mut(row * blocks..(row + 1) * blocks)) };
        }
    }
}

struct Multiply {
    matrices: Matrices,
    input: Tensor,
    /// For each token, the experts that it goes to.
    experts: Option<Tensor>,
    result: Tensor,
    shared_input: bool,
}

impl Multiply {
    /// # Safety
    /// The experts' ids must be computed.
    unsafe fn route(&self, routing: &mut Routing) {
        let (outputs, matrices) = (self.result.rows(), self.matrices.count);
        let [_, inner, outer, _] = self.input.size();
        match self.experts {
            None if matrices == 1 => routing.set(outputs, 1, |_| 0, |row| row),
            None => routing.set(outputs, matrices, |row| row / inner % outer / (outer / matrices), |row| row),
            Some(ids) => {
                let slots = ids.size()[0];
                // SAFETY: the rows are runs of `i32`, and the caller vouches for the rest.
                let expert = |row: usize| count(unsafe { ids.row::<i32>(row / slots) }[row % slots]);
                routing.set(outputs, matrices, expert, |row| row / slots * inner + row % slots % inner);
            }
        }
    }
}

impl Operator for Multiply {
    fn name(&self) -> String {
        format!(
            "{} product, {:?}",
            if self.experts.is_some() { "expert" } else { "dense" },
            self.matrices.shape.format()
        )
    }

    unsafe fn run(&self, Thread { kernels, private, team }: Thread) {
        let shape = self.matrices.shape;
        let blocks = self.input.elements() / INPUT_BLOCK;
        let inputs = if self.shared_input {
            // SAFETY: only `Quantize` writes them, in a step of its own.
            unsafe { team.inputs(0..blocks) }
        } else {
            private.inputs.resize(blocks.max(private.inputs.len()), InputBlock::default());
            for (row, target) in
                private.inputs[..blocks].chunks_mut(shape.columns() / INPUT_BLOCK).enumerate()
            {
                // SAFETY: the input is computed floats, and ggml keeps a product's result apart from it.
                kernels.quantize(unsafe { self.input.row(row) }, target);
            }
            &private.inputs
        };
        // SAFETY: earlier nodes have finished. The result is contiguous floats, and no two tiles share one.
        let outputs = unsafe {
            self.route(&mut private.routing);
            self.result.cells()
        };
        let product =
            Product { shape, weights: self.matrices.packed(), inputs, routing: &private.routing, outputs };
        let mut multiply = |tiles| kernels.multiply(&product, tiles, &mut private.scratch);
        if self.shared_input {
            team.deal(product.tiles(), LONGEST_RUN_OF_TILES, multiply);
        } else {
            // A small batch is bound by memory, which is read fastest in one long run.
            multiply(team.share(product.tiles()));
        }
    }
}
