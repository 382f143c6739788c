//! `RMS_NORM` and `L2_NORM`, with the weights or the factor that follow.

use numaserve_kernels::{FLOAT_GROUP, Norm};

use super::{Fusion, Operator, Task, Thread};
use crate::graph::{Graph, Tensor};
use crate::sys;

struct Normalize {
    norm: Norm,
    input: Tensor,
    factor: f32,
    weights: Option<Tensor>,
    result: Tensor,
}

impl Normalize {
    fn of(node: Tensor) -> Option<Self> {
        let (input, epsilon) = (node.source(0), node.float_parameter(0));
        let norm =
            if node.op() == sys::GGML_OP_RMS_NORM { Norm::Rms { epsilon } } else { Norm::L2 { epsilon } };
        let fits =
            input.has_float_rows() && node.has_float_rows() && node.size()[0].is_multiple_of(FLOAT_GROUP);
        fits.then_some(Self { norm, input, factor: 1.0, weights: None, result: node })
    }

    fn into_task(self) -> Task {
        let (reads, result) = ([Some(self.input), self.weights], self.result);
        Task::own(self, reads.into_iter().flatten(), [result]).everywhere_if_small(result.elements())
    }
}

pub(super) fn task(node: Tensor) -> Option<Task> {
    Normalize::of(node).map(Normalize::into_task)
}

pub(super) fn fusion(graph: &Graph, node: Tensor) -> Option<Fusion> {
    let (plain, result) = (Normalize::of(node)?, graph.only_reader(node)?);
    let fused = match (result.op(), result.optional_source(1)) {
        _ if result.source(0) != node || !result.has_float_rows() => return None,
        (sys::GGML_OP_SCALE, _) if result.float_parameter(1) == 0.0 => {
            Normalize { factor: result.float_parameter(0), result, ..plain }
        }
        (sys::GGML_OP_MUL, Some(weights))
            if weights.is_weight()
                && weights.has_float_rows()
                && weights.size() == [node.size()[0], 1, 1, 1] =>
        {
            Normalize { weights: Some(weights), result, ..plain }
        }
        _ => return None,
    };
    Some(Fusion::by_rows(vec![node, result], fused.into_task(), &[plain.input]))
}

impl Operator for Normalize {
    fn name(&self) -> String {
        "norm".into()
    }

    unsafe fn run(&self, Thread { kernels, team, .. }: Thread) {
        for row in team.share(self.result.rows()) {
            // SAFETY: all three have rows of floats, and each thread has its own rows of the input and the result.
            unsafe {
                let weights = self.weights.as_ref().map(|weights| weights.row(0));
                kernels.normalize(self.norm, self.input.row(row), self.factor, weights, self.result.row(row));
            }
        }
    }
}
