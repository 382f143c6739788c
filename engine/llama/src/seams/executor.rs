//! Runs each graph that llama.cpp computes: on our threads, with our operators, until cancelled.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use numaserve_kernels::Kernels;

use super::measure::{Stopwatch, Work};
use super::plan::{PlainCopies, Plan};
use super::pool::Pool;
use super::tensor::Tensor;
use crate::operators::Workspace;
use crate::{LlamaError, c_int, count, sys};

unsafe extern "C" {
    fn numaserve_graph_id(graph: *const sys::ggml_cgraph) -> u64;
    fn numaserve_compute_nodes(
        backend: sys::ggml_backend_t,
        graph: *const sys::ggml_cgraph,
        nodes: *mut *mut sys::ggml_tensor,
        count: i32,
    ) -> sys::ggml_status;
}

thread_local! {
    /// llama.cpp computes on its caller's thread, so this reaches every graph of a call.
    static LENT: Cell<Option<NonNull<Executor>>> = const { Cell::new(None) };
}

pub(crate) struct Executor {
    pool: Pool,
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
    pub(crate) fn new(cpus: &[usize], kernels: Option<Kernels>) -> Result<Self, LlamaError> {
        Ok(Self {
            pool: Pool::new(cpus)?,
            workspace: kernels.map(|kernels| Box::new(Workspace::new(kernels, cpus.len()))),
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

    pub(crate) fn pool(&self) -> *mut sys::ggml_threadpool {
        self.pool.as_ptr()
    }

    pub(crate) fn barriers(&self) -> u32 {
        self.pool.barriers()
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
    // SAFETY: `compute` passes the flag that `lend` borrows for longer than the graph runs.
    unsafe { &*flag.cast::<AtomicBool>() }.load(Ordering::Relaxed)
}

pub(super) unsafe extern "C" fn compute(
    backend: sys::ggml_backend_t,
    graph: *mut sys::ggml_cgraph,
) -> sys::ggml_status {
    // SAFETY: `lend` gave up its `&mut` for the length of the call that this is part of.
    let executor = unsafe { LENT.get().expect("graphs are computed inside `lend`").as_mut() };
    // SAFETY: ggml passes a live graph, which owns that many nodes.
    let (id, nodes) = unsafe {
        let length = count(sys::ggml_graph_n_nodes(graph));
        (numaserve_graph_id(graph), std::slice::from_raw_parts_mut(sys::ggml_graph_nodes(graph), length))
    };
    // SAFETY: the nodes live as long as the graph keeps its id, and a plan is used only until then.
    let tensors = || nodes.iter().map(|&node| unsafe { Tensor::new(node) }).collect::<Vec<_>>();
    let stopwatch = executor.profile.as_mut().map(|(stopwatch, work)| {
        // SAFETY: llama.cpp sets a graph's inputs before it asks for the computation.
        *work = unsafe { Work::of(&tensors()) };
        &*stopwatch
    });
    let nodes = match &mut executor.workspace {
        None => nodes,
        Some(workspace) => {
            workspace.watch(executor.cancel);
            // An id of zero names no graph.
            executor.plan.take_if(|(planned, _)| *planned != id || id == 0);
            let plan = || (id, Plan::new(&tensors(), workspace, &mut executor.plain_copies, stopwatch));
            executor.plan.get_or_insert_with(plan).1.nodes()
        }
    };
    stopwatch.inspect(|stopwatch| stopwatch.start());
    // SAFETY: the backend is the CPU's. The pool, the flag and the nodes all outlive the computation.
    unsafe {
        sys::ggml_backend_cpu_set_threadpool(backend, executor.pool.as_ptr());
        sys::ggml_backend_cpu_set_abort_callback(
            backend,
            Some(is_cancelled),
            executor.cancel.cast_mut().cast(),
        );
        numaserve_compute_nodes(backend, graph, nodes.as_mut_ptr(), c_int(nodes.len()))
    }
}
