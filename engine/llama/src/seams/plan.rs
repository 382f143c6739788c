//! The private list of nodes that runs in place of a graph's own.

use std::collections::HashMap;
use std::ffi::c_void;

use super::graph::Graph;
use super::measure::Stopwatch;
use super::schedule::{self, Mode};
use super::serial::SerialNodes;
use super::tensor::Tensor;
use super::weights::Matrices;
use crate::operators::{self, Action, Operator, Task, Thread, Workspace};
use crate::{count, sys};

unsafe extern "C" {
    fn numaserve_make_custom(node: *mut sys::ggml_tensor, run: sys::ggml_custom_op_t, data: *mut c_void);
}

/// Some of our operators, dressed as one node. ggml runs it on every thread, with a barrier after.
struct Step {
    node: sys::ggml_tensor,
    serial: Vec<Box<dyn Operator>>,
    parallel: Vec<Box<dyn Operator>>,
    workspace: *const Workspace,
}

unsafe extern "C" fn run_step(_: *mut sys::ggml_tensor, index: i32, threads: i32, step: *mut c_void) {
    // SAFETY: the node's data is its step, which the running plan owns, as its executor does the workspace.
    // ggml gives each thread its own index, and the schedule puts nothing beside an operator that it conflicts with.
    unsafe {
        let step = &*step.cast::<Step>();
        let (workspace, parts) = (&*step.workspace, (*step.workspace).parts());
        if index == 0 {
            step.serial.iter().for_each(|operator| operator.run(Thread::new(workspace, 0, 1)));
        }
        for operator in &step.parallel {
            (count(index)..parts)
                .step_by(count(threads))
                .for_each(|part| operator.run(Thread::new(workspace, part, parts)));
        }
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

/// What a plan is made with.
pub(super) struct Setting<'a> {
    pub workspace: &'a mut Workspace,
    pub plain_copies: &'a mut PlainCopies,
    /// One thread's backend, and the graph that its nodes are from.
    pub serial: (sys::ggml_backend_t, *const sys::ggml_cgraph),
    pub stopwatch: Option<&'a Stopwatch>,
}

#[derive(Default)]
#[expect(clippy::vec_box, reason = "`nodes` points into the boxes, which stay put as the lists grow")]
pub(super) struct Plan {
    nodes: Vec<*mut sys::ggml_tensor>,
    steps: Vec<Box<Step>>,
    altered: Vec<Box<sys::ggml_tensor>>,
}

impl Plan {
    pub(super) fn new(graph: &Graph, mut setting: Setting) -> Self {
        let (mut plan, tasks) = (Self::default(), operators::tasks(graph, setting.workspace));
        let steps = match setting.stopwatch {
            None => schedule::steps(&tasks.iter().map(|task| (task.mode, task.access())).collect::<Vec<_>>()),
            Some(_) => (0..tasks.len()).map(|task| vec![task]).collect(),
        };
        let mut tasks: Vec<_> = tasks.into_iter().map(Some).collect();
        for step in steps {
            let tasks: Vec<_> = step.into_iter().filter_map(|task| tasks[task].take()).collect();
            let lap = setting.stopwatch.map(|stopwatch| stopwatch.lap(tasks[0].name()));
            plan.add(tasks, graph.nodes[0], &mut setting);
            if let Some(lap) = lap {
                plan.add_step(graph.nodes[0], vec![Box::new(lap)], Vec::new(), setting.workspace);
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

    fn add(&mut self, tasks: Vec<Task>, template: Tensor, setting: &mut Setting) {
        let (mut serial, mut parallel, mut stock_run) =
            (Vec::<Box<dyn Operator>>::new(), Vec::new(), Vec::new());
        let (backend, graph) = setting.serial;
        let as_operator = |nodes: &mut Vec<_>| {
            (!nodes.is_empty()).then(|| {
                Box::new(SerialNodes { backend, graph, nodes: std::mem::take(nodes) }) as Box<dyn Operator>
            })
        };
        for Task { action, mode, .. } in tasks {
            match (action, mode) {
                (Action::Stock(node), Mode::Serial) => {
                    stock_run.push(self.stock_node(node, setting.plain_copies))
                }
                (Action::Stock(node), _) => {
                    let node = self.stock_node(node, setting.plain_copies);
                    return self.nodes.push(node);
                }
                (Action::Own(operator), Mode::Serial) => {
                    serial.extend(as_operator(&mut stock_run).into_iter().chain([operator]))
                }
                (Action::Own(operator), _) => parallel.push(operator),
            }
        }
        serial.extend(as_operator(&mut stock_run));
        self.add_step(template, serial, parallel, setting.workspace);
    }

    /// `template` is any node that does work: ggml skips one that is empty or unmarked.
    fn add_step(
        &mut self,
        template: Tensor,
        serial: Vec<Box<dyn Operator>>,
        parallel: Vec<Box<dyn Operator>>,
        workspace: &Workspace,
    ) {
        let node = sys::ggml_tensor { src: Default::default(), ..*template.raw() };
        self.steps.push(Box::new(Step { node, serial, parallel, workspace }));
        let step: *mut Step = &raw mut **self.steps.last_mut().expect("one was just added");
        // SAFETY: the step is live, and lives as long as the node inside it.
        unsafe {
            numaserve_make_custom(&raw mut (*step).node, Some(run_step), step.cast());
            self.nodes.push(&raw mut (*step).node);
        }
    }

    /// The node itself, or a copy of it that reads plain copies of any packed weights.
    fn stock_node(&mut self, node: Tensor, plain_copies: &mut PlainCopies) -> *mut sys::ggml_tensor {
        let mut copy = *node.raw();
        for (index, slot) in copy.src.iter_mut().enumerate() {
            if let Some(source) = node.optional_source(index).filter(|source| source.is_packed()) {
                let data = plain_copies.of(source.root()).wrapping_add(source.raw().view_offs).cast();
                let (buffer, view_src) = Default::default();
                *slot = self.keep(sys::ggml_tensor { data, buffer, view_src, ..*source.raw() });
            }
        }
        if copy.src == node.raw().src { node.as_ptr() } else { self.keep(copy) }
    }

    fn keep(&mut self, tensor: sys::ggml_tensor) -> *mut sys::ggml_tensor {
        self.altered.push(Box::new(tensor));
        &raw mut **self.altered.last_mut().expect("one was just added")
    }
}
