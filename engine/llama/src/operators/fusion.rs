//! Several nodes done by one operator, which never stores what passes between them.

use super::{Task, convolution, delta_net, gate, norm, weighted_sum};
use crate::graph::schedule::{Access, overlap};
use crate::graph::{Graph, Tensor};
use crate::sys;

pub(crate) struct Fusion {
    /// In the graph's order. The task runs where the last one is.
    pub members: Vec<Tensor>,
    pub task: Task,
    /// What the allocator would reuse too early, since the task reads it later than its member did.
    pub keep: Vec<Tensor>,
    /// A tensor that the task writes, and those of its inputs that this must not overlap.
    pub apart: (Tensor, Vec<Tensor>),
}

/// Goes by structure alone, so it finds the same before and after allocation. No node is in two.
pub(crate) fn fusions(graph: &Graph) -> Vec<Fusion> {
    let starting_at = |&node: &Tensor| match node.op() {
        sys::GGML_OP_RMS_NORM | sys::GGML_OP_L2_NORM => norm::fusion(graph, node),
        sys::GGML_OP_UNARY => gate::fusion(graph, node),
        sys::GGML_OP_MUL => weighted_sum::fusion(graph, node),
        sys::GGML_OP_CONCAT => convolution::fusion(graph, node),
        sys::GGML_OP_GATED_DELTA_NET => delta_net::fusion(graph, node),
        _ => None,
    };
    let mut taken = std::collections::HashSet::<Tensor>::new();
    let is_new = |fusion: &Fusion| {
        let is_new = !fusion.members.iter().any(|member| taken.contains(member));
        taken.extend(fusion.members.iter().copied().filter(|_| is_new));
        is_new
    };
    let in_order = |fusion: &Fusion| fusion.members.is_sorted_by_key(|&member| graph.index(member));
    graph.nodes.iter().filter_map(starting_at).filter(in_order).filter(is_new).collect()
}

impl Fusion {
    /// For a task that makes each row of its result from the same row of its `inputs`, and so may write it there.
    pub(super) fn by_rows(members: Vec<Tensor>, task: Task, inputs: &[Tensor]) -> Self {
        let result = *members.last().expect("a fusion has members");
        let elsewhere = |input: &Tensor| (input.data(), input.strides()) != (result.data(), result.strides());
        Self {
            members,
            task,
            keep: Vec::new(),
            apart: (result, inputs.iter().copied().filter(elsewhere).collect()),
        }
    }

    pub(crate) fn last(&self) -> Tensor {
        *self.members.last().expect("a fusion has members")
    }

    /// Whether the addresses that the tensors got allow it. If not, its members run one by one.
    pub(super) fn is_safe(&self, graph: &Graph) -> bool {
        let index = |node| graph.index(node).expect("a member does work");
        let (written, inputs) = &self.apart;
        let task = self.task.access();
        // What each member would have done in its own place, of the things that the task still does.
        let can_wait = |&member: &Tensor| {
            let outside = member.sources().filter(|source| !self.members.contains(&source.root()));
            let writes = Some(member.span()).filter(|span| task.writes.contains(span));
            let delayed =
                Access { reads: outside.map(Tensor::span).collect(), writes: writes.into_iter().collect() };
            let passed = &graph.nodes[index(member)..index(self.last())];
            passed
                .iter()
                .all(|node| self.members.contains(node) || !delayed.conflicts(&Task::stock(*node).access()))
        };
        inputs.iter().all(|input| !overlap(&input.span(), &written.span()))
            && self.members.iter().all(can_wait)
    }
}
