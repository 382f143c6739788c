//! Runs each graph that llama.cpp computes: on our threads, with our operators, until cancelled.
//!
//! It may use `graph`, `operators` and `settings`. It knows nothing of models or contexts.

mod balance;
mod barrier;
pub(crate) mod hooks;
mod plan;
mod pool;
mod step;
mod streaming;
pub(crate) mod timing;

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use numaserve_kernels::{Kernels, Streaming};

use self::balance::Balance;
use self::plan::{PlainCopies, Plan, Setting};
use self::pool::Pool;
use self::step::Run;
use self::streaming::Trial;
use self::timing::StepTime;
use crate::graph::{Arena, Graph, Work, all_nodes};
use crate::operators::{Workspace, fusions};
use crate::progress::count_step;
use crate::{ContextSettings, LlamaError, c_int, shim, sys};

thread_local! {
    /// llama.cpp computes on its caller's thread, so this reaches every graph of a call.
    static LENT: Cell<Option<NonNull<Executor>>> = const { Cell::new(None) };
}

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
    fewest_parts: usize,
    /// `None` leaves every operator to llama.cpp.
    workspace: Option<Workspace>,
    cancel: *const AtomicBool,
    /// The last graph's id, whether its operators are apart, and its plan. Decoding reuses one for many tokens.
    plan: Option<((u64, bool), Plan)>,
    plain_copies: PlainCopies,
    arena: Arena,
    recording: Option<(Timing, Recording)>,
}

impl Executor {
    pub(crate) fn new(
        settings: &ContextSettings,
        kernels: Option<Kernels>,
        beside: Option<&Self>,
    ) -> Result<Self, LlamaError> {
        let decode_cpus = settings.decode_cpus.as_deref().filter(|&cpus| cpus != settings.cpus);
        let pool = |cpus| Pool::new(cpus, settings.are_pinned);
        let threads = match beside {
            Some(other) => Rc::clone(&other.threads),
            None => Rc::new(Threads {
                batch: pool(&settings.cpus)?,
                decode: decode_cpus.map(pool).transpose()?,
                streaming: Cell::default(),
            }),
        };
        Ok(Self {
            threads,
            tokens: 0,
            fewest_parts: settings.parts,
            workspace: kernels.map(Workspace::new),
            cancel: std::ptr::null(),
            plan: None,
            plain_copies: PlainCopies::default(),
            arena: Arena::default(),
            recording: None,
        })
    }

    /// Runs `call`, whose graphs this executor computes until `cancel` is set.
    pub(crate) fn lend<T>(&mut self, cancel: &AtomicBool, call: impl FnOnce() -> T) -> T {
        self.cancel = cancel;
        LENT.set(Some(NonNull::from(self)));
        let result = call();
        LENT.set(None);
        result
    }

    /// The pool for a batch of that many tokens, and its threads.
    pub(crate) fn pool(&self, tokens: usize) -> (*mut sys::ggml_threadpool, usize) {
        let pool = self.threads.pool(tokens);
        (pool.as_ptr(), pool.threads)
    }

    pub(crate) fn barriers(&self) -> u32 {
        self.threads.batch.barriers().wrapping_add(self.threads.decode.as_ref().map_or(0, Pool::barriers))
    }

    pub(crate) fn start_recording(&mut self, timing: Timing) {
        self.recording = Some((timing, Recording::default()));
    }

    pub(crate) fn finish_recording(&mut self) -> Recording {
        self.recording.take().map(|(_, recording)| recording).unwrap_or_default()
    }

    /// From now on, streams in the way that was fastest in a recording of [`Timing::Streaming`].
    pub(crate) fn keep_fastest_streaming(
        &mut self,
        Recording { steps, mut trial, .. }: Recording,
    ) -> Streaming {
        steps.iter().for_each(|step| trial.record(step.streamed.0, step.streamed.1, step.elapsed));
        self.threads.streaming.set(trial.winner());
        self.threads.streaming.get()
    }

    pub(crate) fn own_steps(&self) -> usize {
        self.plan.as_ref().map_or(0, |(_, plan)| plan.steps())
    }

    /// # Safety
    /// ggml must have passed both, for a computation within [`Self::lend`].
    unsafe fn compute(
        &mut self,
        backend: sys::ggml_backend_t,
        graph: *mut sys::ggml_cgraph,
    ) -> sys::ggml_status {
        // SAFETY: the graph is live, and `lend` borrows the flag for longer than it runs.
        let (id, cancel) = unsafe { (shim::numaserve_graph_id(graph), &*self.cancel) };
        // SAFETY: a graph's tensors stay put while it keeps its id, and a plan is used only until then.
        let nodes = || unsafe { all_nodes(graph) };
        let pool = self.threads.pool(self.tokens);
        // SAFETY: the backend is the CPU's. The pool, the flag and the nodes all outlive the computation.
        let on_ggml = |nodes: &[*mut sys::ggml_tensor]| unsafe {
            sys::ggml_backend_cpu_set_threadpool(backend, pool.as_ptr());
            sys::ggml_backend_cpu_set_n_threads(backend, c_int(pool.threads));
            sys::ggml_backend_cpu_set_abort_callback(backend, Some(is_cancelled), cancel.as_ptr().cast());
            shim::numaserve_compute_nodes(backend, graph, nodes.as_ptr().cast_mut(), c_int(nodes.len()))
        };
        let timing = self.recording.as_ref().map(|(timing, _)| *timing);
        if let Some((Timing::Operators, recording)) = &mut self.recording {
            // SAFETY: llama.cpp sets a graph's inputs before it asks for the computation.
            recording.work = unsafe { Work::of(&Graph::new(&nodes())) };
        }
        let Some(workspace) = &mut self.workspace else {
            return on_ggml(&nodes().iter().map(|node| node.as_ptr()).collect::<Vec<_>>());
        };

        let (has_step_per_operator, decode) = (timing == Some(Timing::Operators), self.threads.pool(1));
        let threads = self.threads.batch.threads.max(decode.threads);
        // An id of zero names no graph.
        self.plan.take_if(|(planned, _)| *planned != (id, has_step_per_operator) || id == 0);
        let (_, plan) = self.plan.get_or_insert_with(|| {
            workspace.reserve_threads(threads);
            let (plain_copies, arena) = (&mut self.plain_copies, &mut self.arena);
            let setting = Setting { workspace, plain_copies, arena, threads, has_step_per_operator };
            ((id, has_step_per_operator), Plan::new(&nodes(), setting))
        });
        match &mut self.recording {
            Some((Timing::Streaming, recording)) => {
                plan.choose_streaming(|bytes| recording.trial.deal(bytes))
            }
            _ => plan.choose_streaming(|_| self.threads.streaming.get()),
        }

        let parts = if let Some(Timing::Parts(parts)) = timing { parts } else { self.fewest_parts };
        let (mut learnt, mut imagined) = (pool.balance.borrow_mut(), None);
        let balance = if parts > pool.threads { imagined.insert(Balance::even(parts)) } else { &mut *learnt };
        let (started, bounds) = (Instant::now(), balance.bounds());
        let clock = timing.map(|_| started.into());
        let status = plan.run(&Run { workspace, barrier: &pool.barrier, cancel, bounds, clock }, on_ggml);
        let times = workspace.take_streaming_times(pool.threads);
        if status == sys::GGML_STATUS_SUCCESS && parts <= pool.threads {
            learnt.learn(&times);
        }
        if let Some((_, recording)) = &mut self.recording {
            recording.steps.extend(plan.take_times());
            (recording.threads, recording.computing) =
                (pool.threads, recording.computing + started.elapsed());
        }
        status
    }
}

unsafe extern "C" fn is_cancelled(flag: *mut c_void) -> bool {
    count_step();
    // SAFETY: `compute` passes the flag that `lend` borrows for longer than the graph runs.
    unsafe { &*flag.cast::<AtomicBool>() }.load(Ordering::Relaxed)
}

/// Runs before a graph's memory is allocated.
unsafe extern "C" fn optimize(graph: *mut sys::ggml_cgraph, keep_until: shim::keep_until, data: *mut c_void) {
    let keep_until = keep_until.expect("the scheduler can keep tensors");
    // SAFETY: `lend` gave up its `&mut` for the length of the call that this is part of. ggml passes a live
    // graph, and a function that takes its own data and that graph's tensors.
    unsafe {
        if LENT.get().is_some_and(|executor| executor.as_ref().workspace.is_some()) {
            for fusion in fusions(&Graph::new(&all_nodes(graph))) {
                fusion.keep.iter().for_each(|kept| keep_until(data, kept.as_ptr(), fusion.last().as_ptr()));
            }
        }
    }
}

unsafe extern "C" fn compute(backend: sys::ggml_backend_t, graph: *mut sys::ggml_cgraph) -> sys::ggml_status {
    // SAFETY: `lend` gave up its `&mut` for the length of the call that this is part of.
    unsafe { LENT.get().expect("graphs are computed inside `lend`").as_mut().compute(backend, graph) }
}
