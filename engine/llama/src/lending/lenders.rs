//! The owner's hold on its siblings' mailboxes. It never waits for a sibling.

use std::cell::Cell;
use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Weak};

use numaserve_kernels::{Attention, InputBlock};

use super::Siblings;
use super::account::{Account, Borrowed};
use super::cache_copy::{CacheCopies, LayerCopy};
use super::link::Link;
use super::mailbox::{INPUT_COPY_BLOCKS, Mailbox, SLOTS_IN_LANE, Slot};
use crate::graph::{Matrices, PackedWeights};

pub(crate) struct Lenders {
    own_seat: usize,
    /// By the address of some packed weights, their place among the model's.
    places: HashMap<usize, usize>,
    /// In the order of [`Siblings::others`].
    others: Vec<Other>,
    pub cache: CacheCopies,
    pub borrowed: Borrowed,
}

struct Other {
    link: Link,
    /// Held only while a graph runs.
    mailbox: Option<Arc<Mailbox>>,
    /// The one that [`Lenders::cache`] speaks of.
    last_mailbox: Weak<Mailbox>,
    /// When this graph began. All threads must agree on whether it gets a batch's inputs, keys and values.
    was_idle: bool,
}

/// What one of the owner's threads has of one lender.
#[derive(Clone, Copy)]
pub(super) struct Lane<'a> {
    /// Among [`Siblings::others`].
    pub lender: usize,
    pub mailbox: &'a Mailbox,
    pub slots: &'a [Slot; SLOTS_IN_LANE],
    seat: usize,
}

impl<'a> Lane<'a> {
    /// # Safety
    /// As for [`Mailbox::cache_copy`].
    pub(super) unsafe fn cache_copy(self) -> (usize, &'a [Cell<u8>]) {
        // SAFETY: the caller vouches for it.
        (self.lender, unsafe { self.mailbox.cache_copy(self.seat) })
    }
}

impl Lenders {
    pub(crate) fn start(siblings: &Siblings, weights: &PackedWeights) -> io::Result<Self> {
        let other = |&seat: &usize| {
            let link = Link::start(siblings, seat)?;
            Ok(Other { link, mailbox: None, last_mailbox: Weak::new(), was_idle: false })
        };
        Ok(Self {
            own_seat: siblings.own_seat,
            places: weights.iter().map(|matrices| matrices.address()).zip(0..).collect(),
            others: siblings.others.iter().map(other).collect::<io::Result<_>>()?,
            cache: CacheCopies::default(),
            borrowed: Borrowed::default(),
        })
    }

    /// `None` for the weights of another model, such as a draft's.
    pub(crate) fn place_of(&self, matrices: Matrices) -> Option<usize> {
        self.places.get(&matrices.address()).copied()
    }

    pub(crate) fn have_room_for_inputs(&self, blocks: usize) -> bool {
        !self.others.is_empty() && blocks <= INPUT_COPY_BLOCKS
    }

    pub(crate) fn begin_graph(&mut self) {
        for (lender, other) in self.others.iter_mut().enumerate() {
            other.mailbox = other.link.mailbox().filter(|mailbox| self.own_seat < mailbox.sizes.seats);
            other.was_idle = other.mailbox.as_ref().is_some_and(|mailbox| !mailbox.is_busy());
            if let Some(new) = other.mailbox.as_ref().map(Arc::downgrade)
                && !new.ptr_eq(&other.last_mailbox)
            {
                other.last_mailbox = new;
                self.cache.forget(lender);
            }
        }
    }

    pub(crate) fn end_graph<'a>(&mut self, accounts: impl ExactSizeIterator<Item = &'a mut Account>) {
        self.others.iter_mut().for_each(|other| other.mailbox = None);
        let threads = accounts.len() as f64;
        for Borrowed { exchanges, bytes, cache_bytes, time } in
            accounts.map(|account| std::mem::take(&mut account.borrowed))
        {
            self.borrowed.exchanges += exchanges;
            self.borrowed.bytes += bytes;
            self.borrowed.cache_bytes += cache_bytes;
            self.borrowed.time += time.div_f64(threads);
        }
    }

    /// Those that this graph's attention to `layer` may be lent to.
    fn holders_of<'a>(&'a self, layer: &LayerCopy) -> impl Iterator<Item = (usize, &'a Mailbox)> {
        let has_room = |&(lender, mailbox): &(usize, &Mailbox)| layer.fits(lender, mailbox.sizes.cache_bytes);
        self.with_copies().filter(has_room)
    }

    fn with_copies(&self) -> impl Iterator<Item = (usize, &Mailbox)> {
        self.mailboxes().filter(|&(lender, _)| self.others[lender].was_idle)
    }

    fn mailboxes(&self) -> impl Iterator<Item = (usize, &Mailbox)> {
        self.others.iter().enumerate().filter_map(|(lender, other)| Some((lender, other.mailbox.as_deref()?)))
    }
}

/// One thread's sole use of its lane in every mailbox.
pub(crate) struct Lanes<'a> {
    lenders: Option<&'a Lenders>,
    pub(super) account: &'a mut Account,
}

impl<'a> Lanes<'a> {
    /// # Safety
    /// Nothing else may use the account's lane until all work that is given these has returned.
    pub(crate) unsafe fn of(lenders: Option<&'a Lenders>, account: &'a mut Account) -> Self {
        Self { lenders, account }
    }

    /// Brings whole groups of keys up to date, for every lender that may get a batch's attention to them.
    ///
    /// # Safety
    /// No two threads may be given the same key, and no attention may be running.
    pub(crate) unsafe fn update_copies(self, layer: &LayerCopy, attention: &Attention, keys: Range<usize>) {
        let Some(lenders) = self.lenders else { return };
        for (lender, mailbox) in lenders.holders_of(layer) {
            // SAFETY: the caller vouches for it.
            let copy = unsafe { mailbox.cache_copy(lenders.own_seat) };
            let rows = (keys.clone(), 0..attention.shape.kv_heads);
            self.account.borrowed.cache_bytes += layer.update(attention, rows, (lender, copy));
        }
    }

    /// Gives some of a batch's inputs to every lender that may get its products. They then cross the link once,
    /// however many threads lend them.
    ///
    /// # Safety
    /// No two threads may be given the same block, and no product that reads the copies may be running.
    pub(crate) unsafe fn copy_inputs(&mut self, first: usize, blocks: &[InputBlock]) {
        let Some(lenders) = self.lenders else { return };
        assert!(first + blocks.len() <= INPUT_COPY_BLOCKS);
        for (_, mailbox) in lenders.with_copies() {
            let copy = mailbox.input_copy(lenders.own_seat).cast::<InputBlock>();
            // SAFETY: the copy has room for them, and the caller vouches for the rest.
            unsafe { copy.add(first).copy_from_nonoverlapping(blocks.as_ptr(), blocks.len()) };
            self.account.borrowed.bytes += size_of_val(blocks);
        }
    }

    pub(super) fn for_product(&self, reads_copy: bool) -> Vec<Lane<'a>> {
        match self.lenders {
            Some(lenders) if reads_copy => self.free(lenders, lenders.with_copies()),
            Some(lenders) => self.free(lenders, lenders.mailboxes()),
            None => Vec::new(),
        }
    }

    pub(super) fn for_attention(&self, layer: &LayerCopy) -> Vec<Lane<'a>> {
        self.lenders.map(|lenders| self.free(lenders, lenders.holders_of(layer))).unwrap_or_default()
    }

    /// Those that can take work now, nearest first. One whose lender is late with a slot cannot.
    /// A slot that is still posted is from an owner that died or gave up on it.
    fn free(&self, lenders: &Lenders, among: impl Iterator<Item = (usize, &'a Mailbox)>) -> Vec<Lane<'a>> {
        let (seat, lane) = (lenders.own_seat, self.account.lane);
        among
            .filter(|(_, mailbox)| lane < mailbox.sizes.lanes && !mailbox.is_busy())
            .map(|(lender, mailbox)| Lane { lender, mailbox, slots: mailbox.slots(seat, lane), seat })
            .filter(|lane| lane.slots.iter().all(|slot| slot.is_free() || slot.take_back()))
            .collect()
    }
}
