//! The memory that operators share, and each thread's own.

use std::cell::{Cell, UnsafeCell};
use std::ops::{Range, RangeInclusive};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use numaserve_kernels::{InputBlock, Kernels, Routing, Scratch};

#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Private {
    pub scratch: Scratch,
    pub routing: Routing,
    pub inputs: Vec<InputBlock>,
    pub bytes: Vec<u8>,
}

pub(crate) struct Workspace {
    pub(super) kernels: Kernels,
    cancel: *const AtomicBool,
    inputs: Vec<UnsafeCell<InputBlock>>,
    partials: Vec<Cell<f32>>,
    private: Vec<UnsafeCell<Private>>,
    parts: usize,
}

impl Workspace {
    pub(crate) fn new(kernels: Kernels) -> Self {
        Self {
            kernels,
            cancel: std::ptr::null(),
            inputs: Vec::new(),
            private: Vec::new(),
            parts: 0,
            partials: Vec::new(),
        }
    }

    /// Each operator is divided into `parts`, which the threads take in turn if there are fewer of them.
    pub(crate) fn prepare(&mut self, parts: usize, cancel: *const AtomicBool) {
        self.private.resize_with(parts.max(self.private.len()), UnsafeCell::default);
        (self.parts, self.cancel) = (parts, cancel);
    }

    pub(crate) fn parts(&self) -> usize {
        self.parts
    }

    pub(super) fn reserve_partials(&mut self, floats: usize) {
        self.partials.resize(floats.max(self.partials.len()), Cell::new(0.0));
    }

    pub(super) fn reserve_inputs(&mut self, blocks: usize) {
        self.inputs.resize_with(blocks.max(self.inputs.len()), UnsafeCell::default);
    }
}

/// One thread's view of the workspace, for the length of one operator.
pub(crate) struct Thread<'a> {
    pub kernels: Kernels,
    pub private: &'a mut Private,
    pub team: Team<'a>,
}

impl<'a> Thread<'a> {
    /// # Safety
    /// No other thread may hold `index`, and the flag that the workspace watches must be live.
    pub(crate) unsafe fn new(workspace: &'a Workspace, index: usize, count: usize) -> Self {
        // SAFETY: the caller vouches for both.
        let (private, cancel) = unsafe { (&mut *workspace.private[index].get(), &*workspace.cancel) };
        Self { kernels: workspace.kernels, private, team: Team { workspace, cancel, index, count } }
    }
}

/// The next ticket of one operator's work.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Dealer(AtomicUsize);

/// A thread's place among the others.
#[derive(Clone, Copy)]
pub(crate) struct Team<'a> {
    workspace: &'a Workspace,
    cancel: &'a AtomicBool,
    index: usize,
    count: usize,
}

impl<'a> Team<'a> {
    pub(crate) fn kernels(self) -> Kernels {
        self.workspace.kernels
    }

    /// This thread's even share of `total` items.
    pub(crate) fn share(self, total: usize) -> Range<usize> {
        total * self.index / self.count..total * (self.index + 1) / self.count
    }

    /// Deals out `total` items in runs of one of `lengths`, to whichever thread is free, until cancelled.
    /// Every thread must call this once, with the same arguments.
    pub(crate) fn deal(
        self,
        Dealer(tickets): &Dealer,
        total: usize,
        lengths: RangeInclusive<usize>,
        mut work: impl FnMut(Range<usize>),
    ) {
        const RUNS_PER_THREAD: usize = 8;
        let length = (total / (self.count * RUNS_PER_THREAD))
            .next_multiple_of(2)
            .clamp(*lengths.start(), *lengths.end());
        let runs = total.div_ceil(length);
        loop {
            // Read first: then whoever skips a run did so before the last ticket went, and ggml's own check
            // after this operator sees the cancel too. Nothing ever computes on what was skipped.
            let cancelled = self.cancel.load(Ordering::Relaxed);
            let ticket = tickets.fetch_add(1, Ordering::AcqRel);
            if ticket >= runs {
                // Each thread draws one blank. The last to do so leaves the counter ready for the next run.
                if ticket == runs + self.count - 1 {
                    tickets.store(0, Ordering::Relaxed);
                }
                return;
            }
            if self.index == 0 {
                crate::seams::count_step();
            }
            if !cancelled {
                work(ticket * length..total.min((ticket + 1) * length));
            }
        }
    }

    /// # Safety
    /// No thread may touch a cell that another writes.
    pub(crate) unsafe fn partials(self) -> &'a [Cell<f32>] {
        &self.workspace.partials
    }

    /// # Safety
    /// No thread may write these blocks while the slice lives.
    pub(crate) unsafe fn inputs(self, blocks: Range<usize>) -> &'a [InputBlock] {
        let cells = &self.workspace.inputs[blocks];
        // SAFETY: a cell has its value's layout, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts(cells.as_ptr().cast(), cells.len()) }
    }

    /// # Safety
    /// No other thread may touch these blocks while the slice lives.
    pub(crate) unsafe fn inputs_mut(self, blocks: Range<usize>) -> &'a mut [InputBlock] {
        let cells = &self.workspace.inputs[blocks];
        // SAFETY: as in `inputs`.
        unsafe { std::slice::from_raw_parts_mut(UnsafeCell::raw_get(cells.as_ptr()), cells.len()) }
    }
}
