//! The private list of nodes that runs in place of a graph's own.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use numaserve_kernels::Streaming;

use super::step::{Run, Step, Stretch};
use super::timing::StepTime;
use crate::graph::schedule::{self, Mode};
use crate::graph::{Arena, Matrices, PlanTensors, Tensor};
use crate::operators::{self, Action, Operator, Stock, Task, Workspace};
use crate::{shim, sys};

/// Weights in their file's layout, for the rare operator of llama.cpp's that reads one that we repacked.
#[derive(Default)]
pub(super) struct PlainCopies(HashMap<Tensor, Vec<u8>>);

impl PlainCopies {
    /// Makes `node` read plain copies of any packed weights.
    fn give_to(&mut self, node: Tensor, tensors: &mut PlanTensors) {
        let sources =
            (0..node.raw().src.len()).filter_map(|index| Some((index, node.optional_source(index)?)));
        for (index, source) in sources.filter(|(_, source)| source.is_packed()) {
            let copy = self.0.entry(source.root()).or_insert_with_key(|&weights| {
                let mut plain = vec![0; weights.bytes()];
                Matrices::of(weights).expect("only claimed weights are packed").unpack_rows(0, &mut plain);
                plain
            });
            let data = copy.as_mut_ptr().wrapping_add(source.raw().view_offs).cast();
            let (buffer, view_src) = Default::default();
            let plain = tensors.add(sys::ggml_tensor { data, buffer, view_src, ..*source.raw() });
            tensors.set_source(node, index, plain);
        }
    }
}

/// What a plan is made with. It keeps pointers into the copies and the arena.
pub(super) struct Setting<'a> {
    pub workspace: &'a mut Workspace,
    pub plain_copies: &'a mut PlainCopies,
    pub arena: &'a mut Arena,
    pub threads: usize,
    /// For a profile.
    pub has_step_per_operator: bool,
}

pub(super) struct Plan {
    /// Each stretch, after the nodes that ggml runs itself before it.
    stretches: Vec<(Vec<Tensor>, Stretch)>,
    /// Any node that does work, to dress a stretch as: ggml skips one that is empty or unmarked.
    template: Option<Tensor>,
    _tensors: PlanTensors,
}

impl Plan {
    pub(super) fn new(nodes: &[Tensor], setting: Setting) -> Self {
        let mut tensors = PlanTensors::default();
        let graph = tensors.copy(nodes);
        let mut tasks = operators::tasks(&graph, setting.workspace, &mut tensors);
        let per_thread = settle_modes(&mut tasks, &tensors);
        let steps = if setting.has_step_per_operator {
            (0..tasks.len()).map(|task| vec![task]).collect()
        } else {
            schedule::steps(&tasks.iter().map(|task| (task.mode, task.access())).collect::<Vec<_>>())
        };
        let roots_of = |step: &Vec<usize>| {
            step.iter().flat_map(|&task| tasks[task].tensors()).map(Tensor::root).collect()
        };
        let roots: Vec<_> = steps.iter().map(roots_of).collect();
        let own_bytes = tensors.place(&roots, &per_thread, setting.arena, setting.threads);

        let mut tasks: Vec<_> = tasks.into_iter().map(Some).collect();
        let mut stretches = vec![(Vec::new(), Stretch::new(own_bytes))];
        for step in steps {
            let (mut everywhere, mut divided, mut first_reads) = (Vec::new(), Vec::new(), Vec::new());
            for task in step.into_iter().filter_map(|task| tasks[task].take()) {
                first_reads.extend(task.tensors().flat_map(|tensor| first_reads_of(tensor, task.mode)));
                let operator: Box<dyn Operator> = match task.action {
                    Action::Own(operator) => operator,
                    Action::Stock(node) => {
                        setting.plain_copies.give_to(node, &mut tensors);
                        if task.mode == Mode::Alone {
                            add_alone(&mut stretches, node, setting.has_step_per_operator);
                            continue;
                        }
                        Box::new(Stock(node))
                    }
                };
                if task.mode == Mode::Everywhere { &mut everywhere } else { &mut divided }.push(operator);
            }
            if let Some((_, stretch)) = stretches.last_mut().filter(|_| everywhere.len() + divided.len() > 0)
            {
                stretch.steps.push(Step::new(everywhere, divided, first_reads));
            }
        }
        Self { stretches, template: graph.nodes.first().copied(), _tensors: tensors }
    }

    pub(super) fn steps(&self) -> usize {
        self.stretches.iter().map(|(_, stretch)| stretch.steps.len()).sum()
    }

    /// `choose` is given the bytes that each step streams.
    pub(super) fn choose_streaming(&mut self, mut choose: impl FnMut(usize) -> Streaming) {
        self.stretches.iter_mut().for_each(|(_, stretch)| stretch.choose_streaming(&mut choose));
    }

    pub(super) fn take_times(&mut self) -> impl Iterator<Item = StepTime> {
        self.stretches.iter_mut().flat_map(|(_, stretch)| stretch.take_times())
    }

    /// Calls `compute` with the nodes for ggml to run.
    pub(super) fn run<T>(&self, run: &Run, compute: impl FnOnce(&[*mut sys::ggml_tensor]) -> T) -> T {
        let Some(template) = self.template else { return compute(&[]) };
        let (src, view_src) = Default::default();
        let mut dresses = vec![sys::ggml_tensor { src, view_src, ..*template.raw() }; self.stretches.len()];
        let mut nodes = Vec::new();
        for ((alone, stretch), dress) in self.stretches.iter().zip(&mut dresses) {
            stretch.run.set(std::ptr::from_ref(run).cast());
            let data = std::ptr::from_ref(stretch).cast_mut().cast();
            // SAFETY: the node is ours, and it is used only within this call, while the stretch and `run` live.
            unsafe { shim::numaserve_make_custom(dress, Some(Stretch::compute), data) };
            nodes.extend(alone.iter().map(|node| node.as_ptr()).chain([std::ptr::from_mut(dress)]));
        }
        compute(&nodes)
    }
}

/// A small task runs on every thread only if each can have its own copy of what it writes. Gives those tensors.
fn settle_modes(tasks: &mut [Task], tensors: &PlanTensors) -> HashSet<Tensor> {
    let shared: HashSet<_> =
        tasks.iter().filter(|task| task.mode != Mode::Everywhere).flat_map(Task::written_roots).collect();
    let mut per_thread = HashSet::new();
    for task in tasks.iter_mut().filter(|task| task.mode == Mode::Everywhere) {
        let [root] = task.written_roots().collect::<Vec<_>>()[..] else {
            unreachable!("a small task has one result")
        };
        if tensors.is_unplaced(root) && !shared.contains(&root) {
            per_thread.insert(root);
        } else {
            task.mode = Mode::Divided;
        }
    }
    per_thread
}

/// The tensor's description, and a weight that every thread reads whole.
fn first_reads_of(tensor: Tensor, mode: Mode) -> [Range<usize>; 2] {
    const MOST_BYTES: usize = 16 << 10;
    let (start, is_read_whole) = (tensor.as_ptr().addr(), mode == Mode::Everywhere && tensor.is_weight());
    let weight = Some(tensor.span()).filter(|span| is_read_whole && span.len() <= MOST_BYTES);
    [start..start + std::mem::offset_of!(sys::ggml_tensor, name), weight.unwrap_or_default()]
}

fn add_alone(stretches: &mut Vec<(Vec<Tensor>, Stretch)>, node: Tensor, is_timed_apart: bool) {
    let (alone, last) = stretches.last().expect("a plan has a stretch");
    if !last.steps.is_empty() || (is_timed_apart && !alone.is_empty()) {
        stretches.push((Vec::new(), Stretch::new(last.own_bytes)));
    }
    let (alone, stretch) = stretches.last_mut().expect("a plan has a stretch");
    stretch.follows.get_or_insert_with(|| Stock(node).name());
    alone.push(node);
}
