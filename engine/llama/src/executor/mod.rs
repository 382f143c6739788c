//! Runs each graph that llama.cpp computes: on our threads, with our operators, until cancelled.
//!
//! It may use `graph`, `operators`, `lending`, `settings` and the shim. It knows nothing of models or contexts.

mod balance;
mod barrier;
pub(crate) mod hooks;
mod plan;
mod pool;
mod seating;
mod step;
mod streaming;
pub(crate) mod timing;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use numaserve_kernels::{Kernels, Streaming};

use self::plan::Planner;
use self::pool::Pool;
use self::step::Run;
use self::streaming::Trial;
use self::timing::StepTime;
use crate::graph::{Graph, Work, all_nodes};
use crate::{ContextSettings, LlamaError, Split, shim, sys};

/// What contexts that take turns share, since a pool's idle threads spin.
struct Threads {
    batch: Pool,
    /// For single tokens, if they have threads of their own. In one pool the idle threads would spin.
    decode: Option<Pool>,
    streaming: Cell<Streaming>,
}

impl Threads {
    /// llama.cpp chooses by the same rule.
    fn pool(&self, tokens: usize) -> &Pool {
        self.decode.as_ref().filter(|_| tokens == 1).unwrap_or(&self.batch)
    }

    fn most(&self) -> usize {
        self.batch.threads.max(self.pool(1).threads)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Timing {
    /// With a barrier after every operator.
    Operators,
    /// Divided as for this many threads, if that is more than there are.
    Parts(usize),
    /// With the steps dealt among the ways of streaming.
    Streaming,
}

#[derive(Default)]
pub(crate) struct Recording {
    pub steps: Vec<StepTime>,
    /// The time in graphs, which leaves out their building and planning.
    pub computing: Duration,
    /// The threads and the work of the last graph.
    pub threads: usize,
    pub work: Work,
    trial: Trial,
}

pub(crate) struct Executor {
    threads: Rc<Threads>,
    /// The size of the batch in hand.
    pub tokens: usize,
    /// Batches with different numbers keep their plans beside each other.
    pub plan_slot: usize,
    fewest_parts: usize,
    /// `None` leaves every operator to llama.cpp.
    pub planner: Option<Planner>,
    pub recording: Option<(Timing, Recording)>,
}

impl Executor {
    pub(crate) fn new(
        settings: &ContextSettings,
        kernels: Option<Kernels>,
        split: &Split,
        beside: Option<&Self>,
    ) -> Result<Self, LlamaError> {
        let decode_cpus = settings.decode_cpus.as_deref().filter(|&cpus| cpus != settings.cpus);
        let pool = |cpus| Pool::new(cpus, settings, split);
        let threads = match beside {
            Some(other) => Rc::clone(&other.threads),
            None => Rc::new(Threads {
                batch: pool(&settings.cpus)?,
                decode: decode_cpus.map(pool).transpose()?,
                streaming: Cell::default(),
            }),
        };
        let planner = kernels.map(Planner::new);
        Ok(Self { threads, tokens: 0, plan_slot: 0, fewest_parts: settings.parts, planner, recording: None })
    }

    /// The pool for a batch of that many tokens, and its threads.
    pub(crate) fn pool(&self, tokens: usize) -> (*mut sys::ggml_threadpool, usize) {
        let pool = self.threads.pool(tokens);
        (pool.as_ptr(), pool.threads)
    }

    pub(crate) fn barriers(&self) -> u32 {
        self.threads.batch.barriers().wrapping_add(self.threads.decode.as_ref().map_or(0, Pool::barriers))
    }

    pub(crate) fn set_streaming(&mut self, streaming: Streaming) {
        self.threads.streaming.set(streaming);
    }

    /// From now on, streams in the way that was fastest in a recording of [`Timing::Streaming`].
    pub(crate) fn keep_fastest_streaming(
        &mut self,
        Recording { steps, mut trial, .. }: Recording,
    ) -> Streaming {
        steps.iter().for_each(|step| trial.record(step.streamed.0, step.streamed.1, step.elapsed));
        let winner = trial.winner();
        self.set_streaming(winner);
        winner
    }

    /// # Safety
    /// ggml must have passed both, for a computation within [`Self::lend`].
    unsafe fn compute(
        &mut self,
        backend: sys::ggml_backend_t,
        graph: *mut sys::ggml_cgraph,
        cancel: &AtomicBool,
    ) -> sys::ggml_status {
        // SAFETY: the graph is live. Its tensors stay put while it keeps its id, and a plan is used only until then.
        let (id, nodes) = unsafe { (shim::numaserve_graph_id(graph), || all_nodes(graph)) };
        let pool = self.threads.pool(self.tokens);
        // SAFETY: ggml passed both, and the nodes are the graph's own or its plan's.
        let on_ggml = |nodes: &[_]| unsafe { pool.compute(backend, graph, nodes, cancel) };
        let timing = self.recording.as_ref().map(|(timing, _)| *timing);
        if let Some((Timing::Operators, recording)) = &mut self.recording {
            // SAFETY: llama.cpp sets a graph's inputs before it asks for the computation.
            recording.work = unsafe { Work::of(&Graph::new(&nodes())) };
        }
        let Some(planner) = &mut self.planner else {
            return on_ggml(&nodes().iter().map(|node| node.as_ptr()).collect::<Vec<_>>());
        };

        let (plan, workspace) =
            planner.plan((id, self.plan_slot), nodes, self.threads.most(), timing == Some(Timing::Operators));
        // SAFETY: the graph is live, and has not begun.
        if !unsafe { workspace.journal.begin_graph(workspace.kernels, plan.recurrences.as_deref()) } {
            return sys::GGML_STATUS_ABORTED;
        }
        plan.choose_streaming(|bytes| match &mut self.recording {
            Some((Timing::Streaming, recording)) => recording.trial.deal(bytes),
            _ => self.threads.streaming.get(),
        });
        let parts = if let Some(Timing::Parts(parts)) = timing { parts } else { self.fewest_parts };
        if let Some(lenders) = &mut workspace.lenders {
            // SAFETY: llama.cpp sets a graph's inputs before it asks for the computation.
            plan.cache_writes.iter().for_each(|write| unsafe { write.outdate_copies() });
            lenders.begin_graph();
        }
        let started = Instant::now();
        let status = pool.balanced(workspace, parts, |workspace, bounds, nodes| {
            let (clock, seats) = (timing.map(|_| started.into()), &pool.seating.seats);
            plan.run(&Run { workspace, barrier: &pool.barrier, cancel, seats, bounds, nodes, clock }, on_ggml)
        });
        workspace.end_graph(pool.threads);
        if let Some((_, recording)) = &mut self.recording {
            recording.steps.extend(plan.take_times());
            recording.threads = pool.threads;
            recording.computing += started.elapsed();
        }
        status
    }
}
