//! Runs each graph that llama.cpp computes: on our threads, with our operators, until cancelled.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use numaserve_kernels::Kernels;

use super::graph::{Graph, all_nodes};
use super::measure::{Stopwatch, Work};
use super::plan::{PlainCopies, Plan, Setting};
use super::pool::Pool;
use super::serial::{SerialBackend, numaserve_compute_nodes};
use crate::operators::{Workspace, fusions};
use crate::{ContextSettings, LlamaError, c_int, sys};

unsafe extern "C" {
    fn numaserve_graph_id(graph: *const sys::ggml_cgraph) -> u64;
}

thread_local! {
    /// llama.cpp computes on its caller's thread, so this reaches every graph of a call.
    static LENT: Cell<Option<NonNull<Executor>>> = const { Cell::new(None) };
}

static STEPS: AtomicU64 = AtomicU64::new(0);

/// Rises for as long as this process's computing advances.
pub fn steps_computed() -> u64 {
    STEPS.load(Ordering::Relaxed)
}

pub(crate) fn count_step() {
    STEPS.fetch_add(1, Ordering::Relaxed);
}

pub(crate) struct Executor {
    /// Contexts that take turns share their pools, whose idle threads spin.
    batch_pool: Rc<Pool>,
    /// For single tokens, if they have threads of their own. In one pool the idle threads would spin.
    decode_pool: Option<Rc<Pool>>,
    /// The size of the batch in hand.
    pub tokens: usize,
    fewest_parts: usize,
    serial: SerialBackend,
    /// `None` leaves every operator to llama.cpp. Boxed, because a plan's steps point at it.
    workspace: Option<Box<Workspace>>,
    cancel: *const AtomicBool,
    /// The last graph's plan and id. Decoding reuses one graph for many tokens.
    plan: Option<(u64, Plan)>,
    plain_copies: PlainCopies,
    /// While profiling: the clock, and the last graph's work.
    profile: Option<(Stopwatch, Work)>,
}

impl Executor {
    pub(crate) fn new(
        settings: &ContextSettings,
        kernels: Option<Kernels>,
        beside: Option<&Self>,
    ) -> Result<Self, LlamaError> {
        let decode_cpus = settings.decode_cpus.as_deref().filter(|&cpus| cpus != settings.cpus);
        let pool = |cpus| Pool::new(cpus, settings.are_pinned).map(Rc::new);
        let (batch_pool, decode_pool) = match beside {
            Some(other) => (Rc::clone(&other.batch_pool), other.decode_pool.clone()),
            None => (pool(&settings.cpus)?, decode_cpus.map(pool).transpose()?),
        };
        Ok(Self {
            batch_pool,
            decode_pool,
            tokens: 0,
            fewest_parts: settings.parts,
            serial: SerialBackend::new()?,
            workspace: kernels.map(|kernels| Box::new(Workspace::new(kernels))),
            cancel: std::ptr::null(),
            plan: None,
            plain_copies: PlainCopies::default(),
            profile: None,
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

    /// The pool for a batch of that many tokens, and its threads. llama.cpp chooses by the same rule.
    pub(crate) fn pool(&self, tokens: usize) -> (*mut sys::ggml_threadpool, usize) {
        let pool = self.decode_pool.as_ref().filter(|_| tokens == 1).unwrap_or(&self.batch_pool);
        (pool.as_ptr(), pool.threads)
    }

    pub(crate) fn barriers(&self) -> u32 {
        self.batch_pool.barriers().wrapping_add(self.decode_pool.as_deref().map_or(0, Pool::barriers))
    }

    pub(crate) fn start_profile(&mut self) {
        (self.plan, self.profile) = (None, Some(Default::default()));
    }

    pub(crate) fn finish_profile(&mut self) -> Option<(BTreeMap<String, Duration>, Work)> {
        self.plan = None;
        self.profile.take().map(|(stopwatch, work)| (stopwatch.totals(), work))
    }

    pub(crate) fn own_nodes(&self) -> usize {
        self.plan.as_ref().map_or(0, |(_, plan)| plan.own_nodes())
    }
}

unsafe extern "C" fn is_cancelled(flag: *mut c_void) -> bool {
    count_step();
    // SAFETY: `compute` passes the flag that `lend` borrows for longer than the graph runs.
    unsafe { &*flag.cast::<AtomicBool>() }.load(Ordering::Relaxed)
}

/// Keeps a tensor's memory from reuse until a node has been computed.
pub(super) type KeepUntil = unsafe extern "C" fn(*mut c_void, *mut sys::ggml_tensor, *mut sys::ggml_tensor);

/// Runs before a graph's memory is allocated.
pub(super) unsafe extern "C" fn optimize(
    graph: *mut sys::ggml_cgraph,
    keep_until: KeepUntil,
    data: *mut c_void,
) {
    // SAFETY: `lend` gave up its `&mut` for the length of the call that this is part of. ggml passes a live
    // graph, and a function that takes its own data and that graph's tensors.
    unsafe {
        if LENT.get().is_some_and(|executor| executor.as_ref().workspace.is_some()) {
            for fusion in fusions(&Graph::new(graph)) {
                fusion.keep.iter().for_each(|kept| keep_until(data, kept.as_ptr(), fusion.last().as_ptr()));
            }
        }
    }
}

pub(super) unsafe extern "C" fn compute(
    backend: sys::ggml_backend_t,
    graph: *mut sys::ggml_cgraph,
) -> sys::ggml_status {
    // SAFETY: `lend` gave up its `&mut` for the length of the call that this is part of. ggml passes a live graph.
    let (executor, id, all) = unsafe {
        (
            LENT.get().expect("graphs are computed inside `lend`").as_mut(),
            numaserve_graph_id(graph),
            all_nodes(graph),
        )
    };
    let (pool, threads) = executor.pool(executor.tokens);
    let stopwatch = executor.profile.as_mut().map(|(stopwatch, work)| {
        // SAFETY: the graph is live, and llama.cpp sets its inputs before it asks for the computation.
        *work = unsafe { Work::of(&Graph::new(graph)) };
        &*stopwatch
    });
    let nodes = match &mut executor.workspace {
        None => all,
        Some(workspace) => {
            workspace.prepare(threads.max(executor.fewest_parts), executor.cancel);
            // An id of zero names no graph.
            executor.plan.take_if(|(planned, _)| *planned != id || id == 0);
            let serial = (executor.serial.raw, graph.cast_const());
            let setting = Setting { workspace, plain_copies: &mut executor.plain_copies, serial, stopwatch };
            // SAFETY: a graph and its tensors stay put while it keeps its id, and a plan is used only until then.
            executor
                .plan
                .get_or_insert_with(|| (id, Plan::new(&unsafe { Graph::new(graph) }, setting)))
                .1
                .nodes()
        }
    };
    stopwatch.inspect(|stopwatch| stopwatch.start());
    // SAFETY: the backend is the CPU's. The pool, the flag and the nodes all outlive the computation.
    unsafe {
        sys::ggml_backend_cpu_set_threadpool(backend, pool);
        sys::ggml_backend_cpu_set_n_threads(backend, c_int(threads));
        sys::ggml_backend_cpu_set_abort_callback(
            backend,
            Some(is_cancelled),
            executor.cancel.cast_mut().cast(),
        );
        numaserve_compute_nodes(backend, graph, nodes.as_ptr(), c_int(nodes.len()))
    }
}
