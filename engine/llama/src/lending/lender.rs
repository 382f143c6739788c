//! The lender's side: threads that sleep until a sibling posts work.

use std::cell::Cell;
use std::io::{self, IoSlice, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::Builder;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use nix::unistd::Pid;
use numaserve_kernels::{Kernels, Scratch, Streaming};

use super::contents::{Contents, Order};
use super::mailbox::Mailbox;
use super::{Siblings, attention, product};
use crate::graph::PackedWeights;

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
    /// `cpus` has the CPU of each thread, if it is to be pinned.
    pub fn start(
        model: Arc<impl AsRef<PackedWeights> + Send + Sync + 'static>,
        arithmetic: (Kernels, Streaming),
        cpus: &[Option<usize>],
        siblings: &Siblings,
    ) -> io::Result<Arc<Self>> {
        let mailbox = Mailbox::new(siblings.sockets.len(), cpus.len())?;
        siblings.others.iter().try_for_each(|&seat| mailbox.reserve_cache_copy(seat))?;
        let lender = Arc::new(Self { mailbox, last_owner: Mutex::default() });
        for (lane, &cpu) in cpus.iter().enumerate().take(lender.mailbox.lanes) {
            let (lender, model, seats) = (Arc::clone(&lender), Arc::clone(&model), siblings.others.clone());
            Builder::new().name("lender".into()).spawn(move || {
                // Unpinned it is only slower: the process as a whole stays bound to its node.
                let _ = cpu.map(pin_to);
                lender.serve(lane, &seats, (*model).as_ref(), arithmetic);
            })?;
        }
        let (socket, greeting) = (&siblings.sockets[siblings.own_seat], siblings.greeting());
        drop(std::fs::remove_file(socket));
        let (listener, offered) = (UnixListener::bind(socket)?, Arc::clone(&lender));
        Builder::new().name("lender-socket".into()).spawn(move || offered.offer(&listener, &greeting))?;
        Ok(lender)
    }

    /// Runs `own_work`, during which it claims nothing. What it has already claimed takes a few milliseconds.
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

    /// Sends its mailbox to whoever connects. The connection's end tells them that it has gone.
    fn offer(&self, listener: &UnixListener, greeting: &[u8]) {
        let (mut owners, mailbox) = (Vec::<UnixStream>::new(), [self.mailbox.descriptor().as_raw_fd()]);
        loop {
            let Ok((owner, _)) = listener.accept() else {
                std::thread::sleep(Duration::from_secs(1));
                continue;
            };
            owners.retain_mut(|old| {
                old.read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
            });
            let rights = [ControlMessage::ScmRights(&mailbox)];
            let sent = sendmsg::<()>(
                owner.as_raw_fd(),
                &[IoSlice::new(greeting)],
                &rights,
                MsgFlags::MSG_NOSIGNAL,
                None,
            );
            if sent.is_ok() && owner.set_nonblocking(true).is_ok() {
                owners.push(owner);
            }
        }
    }

    fn serve(&self, lane: usize, seats: &[usize], weights: &PackedWeights, arithmetic: (Kernels, Streaming)) {
        let (mailbox, scratch) = (&self.mailbox, &mut Scratch::default());
        // A wrong number in an order fails a check of bounds. That ends this worker, and the owner does the work.
        let mut fill = |seat, contents: &mut Contents| {
            let (order, outputs) = contents.order_and_outputs();
            let outputs = Cell::from_mut(outputs).as_slice_of_cells();
            match order {
                Order::Product(order) => product::fill(order, outputs, weights, arithmetic, scratch),
                Order::Attention(order) => {
                    // SAFETY: a lender only reads it.
                    attention::fill(
                        order,
                        outputs,
                        unsafe { mailbox.cache_copy(seat) },
                        arithmetic.0,
                        scratch,
                    );
                }
            }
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
                    if !mailbox.is_busy() && slot.claim(|contents| fill(seat, contents)) {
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

fn pin_to(cpu: usize) -> nix::Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu)?;
    sched_setaffinity(Pid::from_raw(0), &only)
}
