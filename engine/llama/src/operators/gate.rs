//! Values times the sigmoid or the SiLU of their gates: a `UNARY`, and a `MUL`.

use numaserve_kernels::{FLOAT_GROUP, Gate};

use super::{Fusion, Operator, Task, Thread};
use crate::graph::{Graph, Tensor};
use crate::sys;

struct Gated {
    kind: Gate,
    gates: Tensor,
    values: Tensor,
    result: Tensor,
}

pub(super) fn fusion(graph: &Graph, node: Tensor) -> Option<Fusion> {
    let kind = match node.parameter(0).cast_unsigned() {
        sys::GGML_UNARY_OP_SIGMOID => Gate::Sigmoid,
        sys::GGML_UNARY_OP_SILU => Gate::Silu,
        _ => return None,
    };
    let (gates, result) =
        (node.source(0), graph.only_reader(node).filter(|reader| reader.op() == sys::GGML_OP_MUL)?);
    let values = result.sources().find(|source| source.root() != node)?;
    let fits = result.sources().any(|source| source == node)
        && result.size()[0].is_multiple_of(FLOAT_GROUP)
        && [gates, values, result]
            .iter()
            .all(|tensor| tensor.has_float_rows() && tensor.size() == result.size());
    let task = Task::own(Gated { kind, gates, values, result }, [gates, values], [result]);
    fits.then(|| {
        Fusion::by_rows(vec![node, result], task.everywhere_if_small(result.elements()), &[gates, values])
    })
}

impl Operator for Gated {
    fn name(&self) -> String {
        "gate".into()
    }

    unsafe fn run(&self, Thread { kernels, team, .. }: Thread) {
        for row in team.share(self.result.rows()) {
            // SAFETY: all three have rows of floats, and each thread has its own rows of them.
            unsafe {
                kernels.gate(self.kind, self.gates.row(row), self.values.row(row), self.result.row(row))
            };
        }
    }
}
