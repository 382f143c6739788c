//! Puts a product's input into the workspace in 8 bits, once for all the threads.

use numaserve_kernels::{Format, Gate, INPUT_BLOCK, Rounding, runs_within};

use super::{Operator, Place, Task, Thread, Workspace, product};
use crate::seams::graph::Graph;
use crate::seams::tensor::Tensor;
use crate::sys;

/// What the workspace holds in 8 bits: a tensor, and how it was rounded.
pub(super) type Held = Option<(Tensor, Rounding)>;

pub(super) fn held(input: Tensor, format: Format, workspace: &Workspace) -> Held {
    Some((input, workspace.kernels.rounding(format)))
}

struct Quantize {
    /// That of the weights that it will meet.
    format: Format,
    /// Gives the rows' count and length.
    input: Tensor,
    /// If the input is a `GLU` that was never computed: its kind, and the tensor and first column of each half.
    gated: Option<(Gate, [(Tensor, usize); 2])>,
}

pub(super) fn plain(input: Tensor, format: Format, workspace: &mut Workspace) -> Task {
    workspace.reserve_inputs(input.elements() / INPUT_BLOCK);
    Task::own(Quantize { format, input, gated: None }, [input], []).writing(Place::Inputs)
}

/// Takes a `GLU` whose only use is as the input of our product, in the very next node.
pub(super) fn gated(
    graph: &Graph,
    node: Tensor,
    quantized: &mut Held,
    workspace: &mut Workspace,
) -> Option<Task> {
    let kind = match node.parameter(0).cast_unsigned() {
        sys::GGML_GLU_OP_SWIGLU => Gate::Silu,
        sys::GGML_GLU_OP_GEGLU => Gate::Gelu,
        sys::GGML_GLU_OP_SWIGLU_OAI => {
            Gate::ClampedSilu { steepness: node.float_parameter(2), limit: node.float_parameter(3) }
        }
        _ => return None,
    };
    let (first, length, swapped) = (node.source(0), node.size()[0], node.parameter(1) != 0);
    let halves = match node.optional_source(1) {
        Some(second) => [(first, 0), (second, 0)],
        None if swapped => [(first, length), (first, 0)],
        None => [(first, 0), (first, length)],
    };
    let reader = graph.only_reader(node)?;
    let format = product::packed_weights(reader)?.1.shape.format();
    let fits = graph.index(reader) == Some(graph.index(node)? + 1)
        && reader.source(1) == node
        && node.sources().all(Tensor::has_float_rows);
    fits.then(|| {
        *quantized = held(node, format, workspace);
        workspace.reserve_inputs(node.elements() / INPUT_BLOCK);
        Task::own(Quantize { format, input: node, gated: Some((kind, halves)) }, node.sources(), [])
            .writing(Place::Inputs)
    })
}

impl Operator for Quantize {
    fn name(&self) -> String {
        if self.gated.is_some() { "gate and quantization" } else { "input quantization" }.into()
    }

    unsafe fn run(&self, Thread { kernels, team, .. }: Thread) {
        let (per_row, per_scale) =
            (self.input.size()[0] / INPUT_BLOCK, self.format.block_weights() / INPUT_BLOCK);
        let share = team.share(self.input.rows() * per_row / per_scale);
        for (row, blocks) in runs_within(share.start * per_scale..share.end * per_scale, per_row) {
            let columns = blocks.start * INPUT_BLOCK..blocks.end * INPUT_BLOCK;
            // SAFETY: what is read has rows of floats, and each thread writes its own blocks.
            unsafe {
                let target = team.inputs_mut(row * per_row + blocks.start..row * per_row + blocks.end);
                match &self.gated {
                    None => kernels.quantize(self.format, &self.input.row(row)[columns], target),
                    Some((kind, halves)) => {
                        let [gates, values] = halves
                            .each_ref()
                            .map(|(tensor, first)| &tensor.row(row)[*first..][columns.clone()]);
                        kernels.quantize_gated(self.format, *kind, gates, values, target);
                    }
                }
            }
        }
    }
}
