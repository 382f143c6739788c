//! The owner's hold on its siblings' mailboxes. It never waits for a sibling.

use std::cell::Cell;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

use super::Siblings;
use super::mailbox::{Bell, Mailbox, SLOTS_IN_LANE, Slot};
use crate::graph::{Matrices, PackedWeights};

const BETWEEN_LOOKS: Duration = Duration::from_millis(50);

pub(crate) struct Lenders {
    siblings: Siblings,
    /// By the address of some packed weights, their place among the model's.
    places: HashMap<usize, usize>,
    /// In the order of [`Siblings::others`].
    links: Vec<Option<Link>>,
    next_look: Instant,
}

struct Link {
    stream: UnixStream,
    /// `None` until it has come, and for a sibling of another edition.
    mailbox: Option<Mailbox>,
    /// It was idle when this graph began. All threads must agree on whether its copy of the cache is whole.
    gets_cache: bool,
}

/// What one of the owner's threads has of one lender.
#[derive(Clone, Copy)]
pub(super) struct Lane<'a> {
    /// Among [`Siblings::others`].
    pub lender: usize,
    pub slots: &'a [Slot; SLOTS_IN_LANE],
    pub mailbox: &'a Mailbox,
    pub bell: &'a Bell,
}

impl Lenders {
    pub(crate) fn new(siblings: Siblings, weights: &PackedWeights) -> Self {
        let places = weights.iter().map(address_of).zip(0..).collect();
        Self {
            links: siblings.others.iter().map(|_| None).collect(),
            siblings,
            places,
            next_look: Instant::now(),
        }
    }

    /// To be called before each graph.
    pub(crate) fn refresh(&mut self) {
        if Instant::now() >= self.next_look {
            self.find_siblings();
        }
        for link in self.links.iter_mut().flatten() {
            link.gets_cache = link.mailbox.as_ref().is_some_and(|mailbox| !mailbox.is_busy());
        }
    }

    /// Notices those that have come or gone.
    fn find_siblings(&mut self) {
        self.next_look = Instant::now() + BETWEEN_LOOKS;
        for (link, &seat) in self.links.iter_mut().zip(&self.siblings.others) {
            link.take_if(|link| link.listen(&self.siblings).is_err());
            if link.is_none() {
                let stream = UnixStream::connect(&self.siblings.sockets[seat]);
                *link = stream.ok().map(|stream| Link { stream, mailbox: None, gets_cache: false });
            }
        }
    }

    /// # Safety
    /// As for [`Mailbox::cache_copy`].
    pub(super) unsafe fn cache_copies(&self) -> impl Iterator<Item = &[Cell<u8>]> {
        let mailboxes =
            self.links.iter().flatten().filter(|link| link.gets_cache).flat_map(|link| &link.mailbox);
        // SAFETY: the caller vouches for it.
        mailboxes.map(|mailbox| unsafe { mailbox.cache_copy(self.siblings.own_seat) })
    }
}

/// One thread's sole use of its lane in every mailbox.
pub(crate) struct Lanes<'a> {
    lenders: Option<&'a Lenders>,
    thread: usize,
}

impl<'a> Lanes<'a> {
    /// # Safety
    /// Nothing else may use `thread`'s lanes until all work that is given these has returned.
    pub(crate) unsafe fn of(lenders: Option<&'a Lenders>, thread: usize) -> Self {
        Self { lenders, thread }
    }

    /// With the weights' place among the model's. `None` for those of another model, such as a draft's.
    pub(super) fn for_weights(self, matrices: &Matrices) -> Option<(usize, Vec<Lane<'a>>)> {
        Some((*self.lenders?.places.get(&address_of(matrices))?, self.free(|_| true)))
    }

    pub(super) fn with_cache_copy(self) -> Vec<Lane<'a>> {
        self.free(|link| link.gets_cache)
    }

    /// Those that can take work now, nearest first. One whose lender is late with a slot cannot.
    /// A slot that is still posted is from an owner that died.
    fn free(self, is_wanted: impl Fn(&Link) -> bool) -> Vec<Lane<'a>> {
        let Self { lenders: Some(lenders), thread } = self else { return Vec::new() };
        let lane = |(lender, link): (usize, &'a Option<Link>)| {
            let mailbox = link.as_ref().filter(|link| is_wanted(link))?.mailbox.as_ref()?;
            let slots = (thread < mailbox.lanes && !mailbox.is_busy())
                .then(|| mailbox.slots(lenders.siblings.own_seat, thread))?;
            slots.iter().all(|slot| slot.is_free() || slot.take_back()).then(|| Lane {
                lender,
                slots,
                mailbox,
                bell: mailbox.bell(thread),
            })
        };
        lenders.links.iter().enumerate().filter_map(lane).collect()
    }
}

fn address_of(matrices: &Matrices) -> usize {
    matrices.packed().as_ptr().addr()
}

impl Link {
    /// Takes the sibling's mailbox if it has come. Fails once the sibling has gone.
    fn listen(&mut self, siblings: &Siblings) -> io::Result<()> {
        let (mut greeting, mut control) = ([0; 16], nix::cmsg_space!(RawFd));
        let (buffers, flags) =
            (&mut [IoSliceMut::new(&mut greeting)], MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC);
        let message = match recvmsg::<()>(self.stream.as_raw_fd(), buffers, Some(&mut control), flags) {
            Err(Errno::EAGAIN) => return Ok(()),
            message => message?,
        };
        let Some(ControlMessageOwned::ScmRights(descriptors)) = message.cmsgs()?.next() else {
            return Err(io::ErrorKind::UnexpectedEof.into());
        };
        // SAFETY: the kernel has just made each of them for this process.
        let mut files = Vec::from_iter(descriptors.into_iter().map(|raw| unsafe { File::from_raw_fd(raw) }));
        let file = files.pop().filter(|_| greeting == siblings.greeting());
        self.mailbox = file.map(|file| Mailbox::open(file, siblings.sockets.len())).transpose()?;
        Ok(())
    }
}
