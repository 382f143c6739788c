//! The lender's side: threads that sleep until a sibling posts work.

use std::cell::Cell;
use std::io;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::Builder;
use std::time::{Duration, Instant};

use numaserve_kernels::{Kernels, Scratch, Streaming};

use super::contents::{Contents, Order};
use super::mailbox::{MOST_LANES, Mailbox, Sizes, Slot};
use super::{Siblings, attention, link, product};
use crate::graph::PackedWeights;
use crate::{ContextSettings, pin_to};

/// Long enough for the owner to sample a token, so that a thread stays awake through an answer.
const LONGEST_SPIN: Duration = Duration::from_millis(3);
/// It counts as lending through the steps that the owner does alone.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Its threads last as long as the process.
pub struct Lender {
    mailbox: Mailbox,
    /// The seat that its first thread last worked for, and when.
    last_owner: Mutex<Option<(usize, Instant)>>,
}

impl Lender {
    /// It has a thread on each of the CPUs in `settings`, and room for `cache_bytes` of each sibling's KV cache.
    pub fn start(
        model: Arc<impl AsRef<PackedWeights> + Send + Sync + 'static>,
        arithmetic: (Kernels, Streaming),
        settings: &ContextSettings,
        siblings: &Siblings,
        (name, cache_bytes): (&str, usize),
    ) -> io::Result<Arc<Self>> {
        let (cpus, are_pinned) = (settings.lane_cpus(), settings.are_pinned);
        let sizes = Sizes { seats: siblings.sockets.len(), lanes: cpus.len().min(MOST_LANES), cache_bytes };
        let lender = Arc::new(Self {
            mailbox: Mailbox::new(name, sizes, &siblings.core_flags[siblings.own_seat])?,
            last_owner: Mutex::default(),
        });
        for (lane, cpu) in (0..sizes.lanes).zip(cpus) {
            let (lender, model, seats) = (Arc::clone(&lender), Arc::clone(&model), siblings.others.clone());
            Builder::new().name("lender".into()).spawn(move || {
                // Unpinned it is only slower: the process as a whole stays bound to its node.
                let _ = are_pinned.then(|| pin_to(cpu));
                lender.serve(lane, &seats, (*model).as_ref(), arithmetic);
            })?;
        }
        let (socket, edition) = (&siblings.sockets[siblings.own_seat], siblings.edition);
        drop(std::fs::remove_file(socket));
        let (listener, offered) = (UnixListener::bind(socket)?, Arc::clone(&lender));
        Builder::new()
            .name("lender-socket".into())
            .spawn(move || link::offer(&listener, &offered.mailbox, edition))?;
        Ok(lender)
    }

    /// Runs `own_work`, during which it claims nothing. What it has claimed is finished or handed back in a few milliseconds.
    pub fn pausing<T>(&self, own_work: impl FnOnce() -> T) -> T {
        self.mailbox.set_busy(true);
        let result = own_work();
        self.mailbox.set_busy(false);
        result
    }

    /// The seat that it is computing for.
    pub fn owner(&self) -> Option<usize> {
        let last = *self.last_owner.lock().unwrap_or_else(PoisonError::into_inner);
        last.filter(|(_, when)| when.elapsed() < LONGEST_PAUSE).map(|(seat, _)| seat)
    }

    fn serve(&self, lane: usize, seats: &[usize], weights: &PackedWeights, arithmetic: (Kernels, Streaming)) {
        let (mailbox, scratch, mask) = (&self.mailbox, &mut Scratch::default(), &mut Vec::new());
        // A wrong number in an order fails a check of bounds. That ends this worker, and the owner does the work.
        let mut fill = |seat, slot: &Slot, contents: &mut Contents| {
            let (started, is_whole) = (Instant::now(), Cell::new(true));
            let is_wanted = || {
                slot.beat();
                is_whole.update(|is_whole| is_whole && !mailbox.is_busy());
                is_whole.get()
            };
            let (order, outputs) = contents.order_and_outputs();
            let outputs = Cell::from_mut(outputs).as_slice_of_cells();
            match order {
                Order::Product(order) => {
                    // SAFETY: a lender only reads it.
                    let inputs = unsafe { &*mailbox.input_copy(seat) };
                    product::fill(order, (outputs, inputs), weights, arithmetic, scratch);
                }
                Order::Attention(order) => {
                    // SAFETY: a lender only reads it.
                    let cache = unsafe { mailbox.cache_copy(seat) };
                    attention::fill(order, (outputs, cache), arithmetic.0, (scratch, mask), &is_wanted);
                }
            }
            contents.nanoseconds = started.elapsed().as_nanos().try_into().unwrap_or(u32::MAX);
            is_whole.get()
        };
        let slots =
            || seats.iter().flat_map(|&seat| mailbox.slots(seat, lane).iter().map(move |slot| (seat, slot)));
        loop {
            mailbox
                .bell(lane)
                .sleep_unless(|| !mailbox.is_busy() && slots().any(|(_, slot)| slot.is_posted()));
            let mut last_work = Instant::now();
            while !mailbox.is_busy() && last_work.elapsed() < LONGEST_SPIN {
                for (seat, slot) in slots() {
                    if !mailbox.is_busy() && slot.claim(|contents| fill(seat, slot, contents)) {
                        last_work = Instant::now();
                        if lane == 0 {
                            *self.last_owner.lock().unwrap_or_else(PoisonError::into_inner) =
                                Some((seat, last_work));
                        }
                    }
                }
                std::hint::spin_loop();
            }
        }
    }
}
