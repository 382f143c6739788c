//! How a lender hands its mailbox to a sibling, over a Unix socket. The connection's end says that the lender has gone.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::{Builder, Thread, park, sleep};
use std::time::Duration;

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

use super::Siblings;
use super::mailbox::{Mailbox, Sizes};

const BETWEEN_TRIES: Duration = Duration::from_millis(20);

/// The model's edition, and then the mailbox's sizes.
type Greeting = [[u8; 8]; 4];

/// Sends the mailbox to whoever connects, for ever.
pub(super) fn offer(listener: &UnixListener, mailbox: &Mailbox, edition: u64) {
    let Sizes { seats, lanes, cache_bytes } = mailbox.sizes;
    let greeting: Greeting = [edition, seats as u64, lanes as u64, cache_bytes as u64].map(u64::to_le_bytes);
    let (mut owners, descriptors) = (Vec::<UnixStream>::new(), [mailbox.descriptor().as_raw_fd()]);
    loop {
        let Ok((owner, _)) = listener.accept() else {
            sleep(Duration::from_secs(1));
            continue;
        };
        owners.retain_mut(|old| {
            old.read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        });
        let (bytes, rights) =
            ([IoSlice::new(greeting.as_flattened())], [ControlMessage::ScmRights(&descriptors)]);
        let sent = sendmsg::<()>(owner.as_raw_fd(), &bytes, &rights, MsgFlags::MSG_NOSIGNAL, None);
        if sent.is_ok() && owner.set_nonblocking(true).is_ok() {
            owners.push(owner);
        }
    }
}

type Held = Mutex<Option<Arc<Mailbox>>>;

/// The owner's end. It has a thread, so that a dead lender's memory is freed even while the owner is idle.
pub(super) struct Link {
    held: Arc<Held>,
    thread: Thread,
}

impl Link {
    pub(super) fn start(siblings: &Siblings, seat: usize) -> io::Result<Self> {
        let (held, siblings) = (Arc::default(), siblings.clone());
        let target = Arc::downgrade(&held);
        let follow = move || {
            loop {
                drop(hold(&siblings, seat, &target));
                set(&target, None);
                sleep(BETWEEN_TRIES);
                park();
            }
        };
        Ok(Self { held, thread: Builder::new().name("link".into()).spawn(follow)?.thread().clone() })
    }

    /// If there is none, it looks for one in the background.
    pub(super) fn mailbox(&self) -> Option<Arc<Mailbox>> {
        let mailbox = self.held.lock().unwrap_or_else(PoisonError::into_inner).clone();
        if mailbox.is_none() {
            self.thread.unpark();
        }
        mailbox
    }
}

fn set(target: &Weak<Held>, mailbox: Option<Mailbox>) {
    if let Some(held) = target.upgrade() {
        // Unmapping the old one is slow, so it waits until the lock is free.
        let old = std::mem::replace(
            &mut *held.lock().unwrap_or_else(PoisonError::into_inner),
            mailbox.map(Arc::new),
        );
        drop(old);
    }
}

/// Returns when the sibling has gone. It takes no mailbox from another edition, whose weights differ.
fn hold(siblings: &Siblings, seat: usize, target: &Weak<Held>) -> io::Result<()> {
    let mut stream = UnixStream::connect(&siblings.sockets[seat])?;
    let (mut greeting, mut control) = (Greeting::default(), nix::cmsg_space!(RawFd));
    let buffers = &mut [IoSliceMut::new(greeting.as_flattened_mut())];
    let message = recvmsg::<()>(stream.as_raw_fd(), buffers, Some(&mut control), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let Some(ControlMessageOwned::ScmRights(descriptors)) = message.cmsgs()?.next() else { return Ok(()) };
    // SAFETY: the kernel has just made each of them for this process.
    let mut files = Vec::from_iter(descriptors.into_iter().map(|raw| unsafe { File::from_raw_fd(raw) }));
    let [own_edition, sizes @ ..] = greeting.map(u64::from_le_bytes);
    let [seats, lanes, cache_bytes] = sizes.map(crate::count);
    let file = files.pop().filter(|_| own_edition == siblings.edition);
    set(
        target,
        file.map(|file| Mailbox::open(file, Sizes { seats, lanes, cache_bytes }, &siblings.core_flags[seat]))
            .transpose()?,
    );
    io::copy(&mut stream, &mut io::sink()).map(drop)
}
