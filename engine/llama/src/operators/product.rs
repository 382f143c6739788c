//! `MUL_MAT` and `MUL_MAT_ID` on packed weights, and what they share with products on float weights.

use std::ops::Range;

use numaserve_kernels::{INPUT_BLOCK, InputBlock, Product, Routing};

use super::workspace::{Dealer, Team};
use super::{Operator, Place, Task, Thread, Workspace, quantize};
use crate::seams::tensor::Tensor;
use crate::seams::weights::Matrices;
use crate::{count, sys};

/// Up to this many values, each thread quantizes all of the input for itself: that costs less than a barrier.
const MOST_PRIVATE_INPUTS: usize = 8 << 10;
/// Up to this many tokens a product is bound by memory, which is read fastest in one long run for each thread.
const MOST_STREAMED_TOKENS: usize = 8;
/// Short enough to balance the threads and to notice a cancel, long enough to reuse cached inputs.
const LONGEST_RUN_OF_TILES: usize = 16;

/// A product's node, whatever its weights are.
pub(super) struct ProductNode {
    pub input: Tensor,
    pub result: Tensor,
    matrices: usize,
    /// For each token, the experts that it goes to.
    experts: Option<Tensor>,
    dealer: Dealer,
}

impl ProductNode {
    pub(super) fn of(node: Tensor) -> Option<Self> {
        let experts = match node.op() {
            sys::GGML_OP_MUL_MAT => None,
            sys::GGML_OP_MUL_MAT_ID => Some(node.source(2)),
            _ => return None,
        };
        let ([_, _, matrices, 1], input) = (node.source(0).size(), node.source(1)) else { return None };
        let fits = input.has_float_rows()
            && node.is_dense_floats()
            && experts.is_none_or(|ids| ids.strides()[0] == size_of::<i32>());
        fits.then(|| Self { input, result: node, matrices, experts, dealer: Dealer::default() })
    }

    pub(super) fn name(&self, format: impl std::fmt::Debug) -> String {
        format!("{} product, {format:?}", if self.experts.is_some() { "expert" } else { "dense" })
    }

    /// # Safety
    /// The experts' ids must be computed.
    pub(super) unsafe fn route(&self, routing: &mut Routing) {
        let (outputs, matrices, [_, inner, outer, _]) =
            (self.result.rows(), self.matrices, self.input.size());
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

    /// Calls `multiply` with this thread's tiles.
    pub(super) fn divide(&self, team: Team, tiles: usize, mut multiply: impl FnMut(Range<usize>)) {
        if self.experts.map_or(self.input.size()[1], Tensor::rows) <= MOST_STREAMED_TOKENS {
            multiply(team.share(tiles));
        } else {
            team.deal(&self.dealer, tiles, team.kernels().tiles_at_once()..=LONGEST_RUN_OF_TILES, multiply);
        }
    }
}

pub(super) fn packed_weights(node: Tensor) -> Option<(ProductNode, Matrices)> {
    let product = ProductNode::of(node)?;
    Some((product, Matrices::of(node.source(0)).filter(|_| node.source(0).is_packed())?))
}

pub(super) fn tasks(
    node: Tensor,
    quantized: &mut quantize::Held,
    workspace: &mut Workspace,
) -> Option<Vec<Task>> {
    let (product, matrices) = packed_weights(node)?;
    let (input, experts) = (product.input, product.experts);
    let wanted = quantize::held(input, matrices.shape.format(), workspace);
    if *quantized != wanted && input.elements() <= MOST_PRIVATE_INPUTS {
        return Some(vec![Task::instead_of(node, Multiply { product, matrices, shared_input: false })]);
    }
    let quantize = (std::mem::replace(quantized, wanted) != wanted)
        .then(|| quantize::plain(input, matrices.shape.format(), workspace));
    let multiply =
        Task::own(Multiply { product, matrices, shared_input: true }, experts, [node]).reading(Place::Inputs);
    Some(quantize.into_iter().chain([multiply]).collect())
}

struct Multiply {
    product: ProductNode,
    matrices: Matrices,
    shared_input: bool,
}

impl Operator for Multiply {
    fn name(&self) -> String {
        self.product.name(self.matrices.shape.format())
    }

    unsafe fn run(&self, Thread { kernels, private, team }: Thread) {
        let (ProductNode { input, result, .. }, shape) = (&self.product, self.matrices.shape);
        let blocks = input.elements() / INPUT_BLOCK;
        let inputs = if self.shared_input {
            // SAFETY: the task reads them, so nothing writes them now.
            unsafe { team.inputs(0..blocks) }
        } else {
            private.inputs.resize(blocks.max(private.inputs.len()), InputBlock::default());
            for (row, target) in
                private.inputs[..blocks].chunks_mut(shape.columns() / INPUT_BLOCK).enumerate()
            {
                // SAFETY: the input is computed floats, and ggml keeps a product's result apart from it.
                kernels.quantize(shape.format(), unsafe { input.row(row) }, target);
            }
            &private.inputs
        };
        // SAFETY: the task reads the ids. The result is dense floats, and no two tiles share one.
        let outputs = unsafe {
            self.product.route(&mut private.routing);
            result.values()
        };
        let product =
            Product { shape, weights: self.matrices.packed(), inputs, routing: &private.routing, outputs };
        self.product
            .divide(team, product.tiles(), |tiles| kernels.multiply(&product, tiles, &mut private.scratch));
    }
}
