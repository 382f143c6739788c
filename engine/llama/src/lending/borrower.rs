//! The owner's side: one thread gives parts of an operator to its lenders, and computes whatever does not come back.

use std::time::{Duration, Instant};

use numaserve_kernels::Scratch;

use super::contents::Contents;
use super::lenders::Lane;
use super::mailbox::Slot;

/// A slot's work takes a few milliseconds. A lender that takes this long is stopped or dead.
const PATIENCE: Duration = Duration::from_millis(40);

/// An operator whose parts give the same bits on either side.
pub(super) trait Lendable {
    type Part;

    /// Orders the first of `parts` that fit, and gives how many those are.
    fn write_order(&self, contents: &mut Contents, parts: &[Self::Part]) -> usize;
    fn take_outputs(&self, outputs: &[f32], parts: &[Self::Part]);
    fn compute(&self, part: Self::Part, scratch: &mut Scratch);
}

pub(super) struct Borrower<'a, L: Lendable> {
    pub operator: L,
    pub scratch: &'a mut Scratch,
    pub lanes: Vec<Lane<'a>>,
    pub loans: Vec<Loan<'a, L::Part>>,
}

/// A slot that was posted, with its parts.
pub(super) struct Loan<'a, Part> {
    pub lender: usize,
    pub slot: &'a Slot,
    pub parts: Vec<Part>,
}

impl<Part> Loan<'_, Part> {
    /// Puts its outputs in place, if the lender has finished.
    fn collect(&self, operator: &impl Lendable<Part = Part>) -> bool {
        // SAFETY: the lane is this thread's, and this loan is the slot's only one.
        let contents = unsafe { self.slot.contents_if_free() };
        contents.map(|contents| operator.take_outputs(&contents.outputs, &self.parts)).is_some()
    }
}

impl<'a, L: Lendable> Borrower<'a, L> {
    pub(super) fn new(operator: L, lanes: Vec<Lane<'a>>, scratch: &'a mut Scratch) -> Self {
        Self { operator, scratch, lanes, loans: Vec::new() }
    }

    /// Gives the part to a slot that is free, or else computes it. [`Self::settle`] must follow the last call.
    pub(super) fn lend_or_compute(&mut self, part: L::Part) {
        let kept = match self.free_slot() {
            Some((lane, slot)) => self.post(lane, slot, vec![part]),
            None => vec![part],
        };
        kept.into_iter().for_each(|part| self.operator.compute(part, self.scratch));
    }

    /// Posts the first of `parts` that fit in a slot which has no loan, and gives back the rest.
    pub(super) fn post(&mut self, lane: Lane, slot: &'a Slot, mut parts: Vec<L::Part>) -> Vec<L::Part> {
        // SAFETY: the lane is this thread's, and no loan refers to the slot.
        let contents = unsafe { slot.contents_if_free() };
        let rest =
            parts.split_off(contents.map_or(0, |contents| self.operator.write_order(contents, &parts)));
        if !parts.is_empty() {
            slot.post();
            lane.bell.ring();
            self.loans.push(Loan { lender: lane.lender, slot, parts });
        }
        rest
    }

    /// Puts every lent part's outputs in place. False if it had to compute any of them itself.
    pub(super) fn settle(&mut self) -> bool {
        let Self { operator, scratch, loans, .. } = self;
        let mut all_came_back = true;
        let mut compute = |loan: Loan<L::Part>| {
            all_came_back = false;
            loan.parts.into_iter().for_each(|part| operator.compute(part, scratch));
        };
        // The last to be posted is the last that a lender would reach.
        while let Some(unclaimed) = loans.iter().rposition(|loan| loan.slot.take_back()) {
            compute(loans.remove(unclaimed));
        }
        let mut waiting_since = None;
        for loan in loans.drain(..) {
            while !loan.collect(operator) {
                if waiting_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                    compute(loan);
                    break;
                }
                std::hint::spin_loop();
            }
        }
        all_came_back
    }

    /// Every lender gets one slot's work before any gets a second.
    fn free_slot(&mut self) -> Option<(Lane<'a>, &'a Slot)> {
        self.loans.retain(|loan| !loan.collect(&self.operator));
        let lent_to = |lane: &&Lane| self.loans.iter().filter(|loan| loan.lender == lane.lender).count();
        let lane = *self.lanes.iter().filter(|lane| !lane.mailbox.is_busy()).min_by_key(lent_to)?;
        // Its state will not do: it may have come free since, with outputs that are yet to be collected.
        let is_unused = |slot: &&Slot| !self.loans.iter().any(|loan| std::ptr::eq(loan.slot, *slot));
        lane.slots.iter().find(is_unused).map(|slot| (lane, slot))
    }
}
