//! The private list of nodes that runs in place of a graph's own.

use std::collections::HashMap;
use std::ffi::c_void;

use super::measure::Stopwatch;
use super::tensor::Tensor;
use super::weights::Matrices;
use crate::operators::{Matcher, Operator, Thread, Workspace};
use crate::{count, sys};

unsafe extern "C" {
    fn numaserve_make_custom(node: *mut sys::ggml_tensor, run: sys::ggml_custom_op_t, data: *mut c_void);
}

/// One of our operators, dressed as a node. ggml runs it on every thread, with a barrier after.
struct Step {
    node: sys::ggml_tensor,
    operator: Box<dyn Operator>,
    workspace: *const Workspace,
}

unsafe extern "C" fn run_step(_: *mut sys::ggml_tensor, index: i32, threads: i32, step: *mut c_void) {
    // SAFETY: the node's data is its step, which the running plan owns, as its executor does the workspace.
    // ggml gives each thread its own index, and runs a node only after those before it.
    unsafe {
        let step = &*step.cast::<Step>();
        step.operator.run(Thread::new(&*step.workspace, count(index), count(threads)));
    }
}

/// Weights in their file's layout, for the rare operator of llama.cpp's that reads one that we repacked.
#[derive(Default)]
pub(super) struct PlainCopies(HashMap<Tensor, Vec<u8>>);

impl PlainCopies {
    fn of(&mut self, weights: Tensor) -> *mut u8 {
        let copy = self.0.entry(weights).or_insert_with(|| {
            let mut plain = vec![0; weights.bytes()];
            Matrices::of(weights).expect("only claimed weights are packed").unpack_rows(0, &mut plain);
            plain
        });
        copy.as_mut_ptr()
    }
}

#[derive(Default)]
#[expect(clippy::vec_box, reason = "`nodes` points into the boxes, which stay put as the lists grow")]
pub(super) struct Plan {
    nodes: Vec<*mut sys::ggml_tensor>,
    steps: Vec<Box<Step>>,
    altered: Vec<Box<sys::ggml_tensor>>,
}

impl Plan {
    pub(super) fn new(
        graph: &[Tensor],
        workspace: &mut Workspace,
        plain_copies: &mut PlainCopies,
        stopwatch: Option<&Stopwatch>,
    ) -> Self {
        let (mut plan, mut matcher) = (Self::default(), Matcher::default());
        for &node in graph.iter().filter(|node| node.does_work()) {
            let Some(operators) = matcher.operators_for(node, workspace) else {
                plan.add_stock(node, plain_copies);
                if let Some(stopwatch) = stopwatch {
                    plan.add_own(
                        node,
                        Box::new(stopwatch.lap(format!("llama.cpp's {}", node.op_name()))),
                        workspace,
                    );
                }
                continue;
            };
            for operator in operators {
                let lap = stopwatch.map(|stopwatch| stopwatch.lap(operator.name()));
                plan.add_own(node, operator, workspace);
                lap.into_iter().for_each(|lap| plan.add_own(node, Box::new(lap), workspace));
            }
        }
        plan
    }

    pub(super) fn nodes(&mut self) -> &mut [*mut sys::ggml_tensor] {
        &mut self.nodes
    }

    pub(super) fn own_nodes(&self) -> usize {
        self.steps.len()
    }

    fn add_own(&mut self, node: Tensor, operator: Box<dyn Operator>, workspace: &Workspace) {
        let node = sys::ggml_tensor { src: Default::default(), ..*node.raw() };
        self.steps.push(Box::new(Step { node, operator, workspace }));
        let step: *mut Step = &raw mut **self.steps.last_mut().expect("one was just added");
        // SAFETY: the step is live, and lives as long as the node inside it.
        unsafe {
            numaserve_make_custom(&raw mut (*step).node, Some(run_step), step.cast());
            self.nodes.push(&raw mut (*step).node);
        }
    }

    fn add_stock(&mut self, node: Tensor, plain_copies: &mut PlainCopies) {
        let mut copy = *node.raw();
        for (index, slot) in copy.src.iter_mut().enumerate() {
            if let Some(source) = node.optional_source(index).filter(|source| source.is_packed()) {
                let data = plain_copies.of(source.root()).wrapping_add(source.raw().view_offs).cast();
                let (buffer, view_src) = Default::default();
                *slot = self.keep(sys::ggml_tensor { data, buffer, view_src, ..*source.raw() });
            }
        }
        let node = if copy.src == node.raw().src { node.as_ptr() } else { self.keep(copy) };
        self.nodes.push(node);
    }

    fn keep(&mut self, tensor: sys::ggml_tensor) -> *mut sys::ggml_tensor {
        self.altered.push(Box::new(tensor));
        &raw mut **self.altered.last_mut().expect("one was just added")
    }
}
