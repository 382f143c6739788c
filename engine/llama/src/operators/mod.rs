//! The operators that we run in llama.cpp's place. Each checks some nodes, and then calls a kernel.

mod attention;
mod convolution;
mod delta_net;
mod float_product;
mod fusion;
mod lookup;
mod norm;
mod product;
mod quantize;
mod weighted_sum;
mod workspace;

use std::collections::HashMap;
use std::ops::Range;

pub(crate) use fusion::fusions;
pub(crate) use workspace::{Thread, Workspace};

use crate::seams::graph::Graph;
use crate::seams::schedule::{Access, Mode};
use crate::seams::tensor::Tensor;
use crate::sys;

/// One thread gets through this many values in about the time that twenty take to meet and to share them.
const MOST_SERIAL_VALUES: usize = 16 << 10;

pub(crate) trait Operator: Sync {
    /// What a profile calls it.
    fn name(&self) -> String;

    /// Does this thread's share.
    ///
    /// # Safety
    /// Every thread of the team must call this once. What its [`Task`] reads must be computed, and nothing else
    /// may touch what it writes, or write what it reads, until all have returned.
    unsafe fn run(&self, thread: Thread);
}

pub(crate) enum Action {
    Own(Box<dyn Operator>),
    Stock(Tensor),
}

/// Memory that a task uses.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Tensor(Tensor),
    /// The workspace's 8-bit inputs.
    Inputs,
    /// The workspace's partial results of attention.
    Partials,
}

impl Place {
    /// The workspace's arrays can move as they grow, so they stand at addresses that no tensor has.
    fn span(self) -> Range<usize> {
        match self {
            Self::Tensor(tensor) => tensor.span(),
            Self::Inputs => 1..2,
            Self::Partials => 2..3,
        }
    }
}

pub(crate) struct Task {
    pub action: Action,
    pub mode: Mode,
    reads: Vec<Place>,
    writes: Vec<Place>,
}

impl Task {
    fn own(
        operator: impl Operator + 'static,
        reads: impl IntoIterator<Item = Tensor>,
        writes: impl IntoIterator<Item = Tensor>,
    ) -> Self {
        let (reads, writes) =
            (reads.into_iter().map(Place::Tensor).collect(), writes.into_iter().map(Place::Tensor).collect());
        Self { action: Action::Own(Box::new(operator)), mode: Mode::Parallel, reads, writes }
    }

    /// An operator that stands for just `node`.
    fn instead_of(node: Tensor, operator: impl Operator + 'static) -> Self {
        Self::own(operator, node.sources(), [node])
    }

    fn stock(node: Tensor) -> Self {
        let values = match node.op() {
            // These touch only the rows that they are given, however large the table.
            sys::GGML_OP_SET_ROWS => node.source(0).elements(),
            sys::GGML_OP_GET_ROWS | sys::GGML_OP_ADD_ID => node.elements(),
            _ => node.sources().map(Tensor::elements).fold(node.elements(), usize::max),
        };
        // A product's cost is not in proportion to its tensors.
        let is_small =
            values <= MOST_SERIAL_VALUES && (node.op() != sys::GGML_OP_MUL_MAT || node.rows() == 1);
        let (reads, writes) = (node.sources().map(Place::Tensor).collect(), vec![Place::Tensor(node)]);
        Self {
            action: Action::Stock(node),
            mode: if is_small { Mode::Serial } else { Mode::Alone },
            reads,
            writes,
        }
    }

    fn reading(mut self, place: Place) -> Self {
        self.reads.push(place);
        self
    }

    fn writing(mut self, place: Place) -> Self {
        self.writes.push(place);
        self
    }

    fn serial_if_small(self, values: usize) -> Self {
        Self { mode: if values <= MOST_SERIAL_VALUES { Mode::Serial } else { self.mode }, ..self }
    }

    pub(crate) fn access(&self) -> Access {
        let spans = |places: &[Place]| places.iter().map(|place| place.span()).collect();
        Access { reads: spans(&self.reads), writes: spans(&self.writes) }
    }

    pub(crate) fn name(&self) -> String {
        match &self.action {
            Action::Own(operator) => operator.name(),
            Action::Stock(node) => format!("llama.cpp's {}", node.op_name()),
        }
    }
}

/// What to do for a graph whose memory is allocated, in an order that is right.
pub(crate) fn tasks(graph: &Graph, workspace: &mut Workspace) -> Vec<Task> {
    // A fusion's task runs in its last member's place, and the others do nothing.
    let mut fused = HashMap::new();
    for fusion in fusions(graph).into_iter().filter(|fusion| fusion.is_safe(graph)) {
        fused.extend(fusion.members.iter().map(|&member| (member, None)));
        fused.insert(fusion.last(), Some(fusion.task));
    }

    // Products with one input, such as Q, K and V, quantize it once.
    let mut quantized: quantize::Held = None;
    let mut tasks = Vec::new();
    for &node in &graph.nodes {
        // An operator that works in place outdates the 8-bit copy.
        quantized.take_if(|(input, _)| input.root() == node.root());
        if let Some(task) = fused.remove(&node) {
            tasks.extend(task);
            continue;
        }
        let one = |task: Option<Task>| task.map(|task| vec![task]);
        let own = match node.op() {
            sys::GGML_OP_MUL_MAT | sys::GGML_OP_MUL_MAT_ID => {
                product::tasks(node, &mut quantized, workspace).or_else(|| one(float_product::task(node)))
            }
            sys::GGML_OP_GLU => one(quantize::gated(graph, node, &mut quantized, workspace)),
            sys::GGML_OP_FLASH_ATTN_EXT => attention::tasks(node, workspace),
            sys::GGML_OP_RMS_NORM | sys::GGML_OP_L2_NORM => one(norm::task(node)),
            sys::GGML_OP_GATED_DELTA_NET => one(delta_net::task(node)),
            sys::GGML_OP_GET_ROWS => one(lookup::task(node)),
            _ => None,
        };
        tasks.extend(own.unwrap_or_else(|| vec![Task::stock(node)]));
    }
    tasks
}
