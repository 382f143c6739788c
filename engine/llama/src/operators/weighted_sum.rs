//! The sum of a token's experts, each times its weight: a `MUL`, and an `ADD` for each expert after the first.

use numaserve_kernels::{FLOAT_GROUP, runs_within};

use super::{Fusion, Operator, Task, Thread};
use crate::graph::{Graph, Tensor};
use crate::sys;

struct WeightedSum {
    experts: Tensor,
    weights: Tensor,
    result: Tensor,
}

pub(super) fn fusion(graph: &Graph, node: Tensor) -> Option<Fusion> {
    let (experts, weights) = (node.source(0), node.source(1));
    let [length, used, tokens, 1] = node.size() else { return None };
    let fits = used > 1
        && length.is_multiple_of(FLOAT_GROUP)
        && weights.size() == [1, used, tokens, 1]
        && [node, experts, weights].iter().all(|tensor| tensor.is_dense_floats());
    let additions = graph.private_readers(node).filter(|additions| fits && additions.len() == used - 1)?;

    let is_expert = |view: Tensor, index: usize| {
        view.root() == node
            && view.size() == [length, tokens, 1, 1]
            && view.raw().view_offs == index * node.strides()[1]
            && view.strides()[..2] == [node.strides()[0], node.strides()[2]]
    };
    let continues = |(index, &sum): (usize, &Tensor)| {
        let follows = match index.checked_sub(1) {
            None => is_expert(sum.source(0), 0),
            Some(last) => sum.source(0) == additions[last] && graph.only_reader(additions[last]) == Some(sum),
        };
        sum.op() == sys::GGML_OP_ADD
            && sum.is_dense_floats()
            && follows
            && is_expert(sum.source(1), index + 1)
    };
    let result = *additions.last().filter(|_| additions.iter().enumerate().all(continues))?;
    Some(Fusion {
        members: [node].into_iter().chain(additions).collect(),
        task: Task::own(WeightedSum { experts, weights, result }, [experts, weights], [result]),
        // The experts' memory passes to the `MUL`, and so lasts anyway. Keeping it would cost a second copy.
        keep: vec![weights],
        apart: (result, vec![experts, weights]),
    })
}

impl Operator for WeightedSum {
    fn name(&self) -> String {
        "experts' weighted sum".into()
    }

    unsafe fn run(&self, Thread { kernels, team, .. }: Thread) {
        let [length, used, tokens, _] = self.experts.size();
        // SAFETY: all three are dense floats, and each thread writes its own groups of the result.
        let (experts, weights, result) =
            unsafe { (self.experts.values(), self.weights.values(), self.result.values()) };
        for (token, groups) in runs_within(team.share(tokens * length / FLOAT_GROUP), length / FLOAT_GROUP) {
            let columns = groups.start * FLOAT_GROUP..groups.end * FLOAT_GROUP;
            let rows = &experts[token * used * length + columns.start..];
            kernels.weighted_sum(
                rows,
                length,
                &weights[token * used..][..used],
                &result[token * length..][columns],
            );
        }
    }
}
