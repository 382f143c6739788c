//! The memory that a lender shares with its siblings. All access to it is through this file.

use std::cell::{Cell, UnsafeCell};
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use nix::fcntl::posix_fallocate;
use nix::libc;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

use super::contents::Contents;

/// For one layer's keys and values, from each sibling.
pub const CACHE_COPY_BYTES: usize = 32 << 20;
/// With two, the lender has the next one while the owner is busy with a run of its own.
pub(super) const SLOTS_IN_LANE: usize = 2;
const MOST_LANES: usize = 512;

/// The owner may touch its contents. If it had posted them, the outputs are there.
const FREE: u32 = 0;
/// Nobody may touch them until the lender claims them or the owner takes them back.
const POSTED: u32 = 1;
/// The lender may, for however long it takes. So a write that comes late lands where nobody reads.
const CLAIMED: u32 = 2;

#[repr(C, align(128))]
pub(super) struct Slot {
    state: AtomicU32,
    contents: UnsafeCell<Contents>,
}

impl Slot {
    pub(super) fn is_free(&self) -> bool {
        self.state.load(Acquire) == FREE
    }

    pub(super) fn is_posted(&self) -> bool {
        self.state.load(SeqCst) == POSTED
    }

    /// # Safety
    /// The caller must be the one thread that has this slot's lane and seat, and hold no other reference to them.
    #[expect(clippy::mut_from_ref, reason = "the state says whose they are")]
    pub(super) unsafe fn contents_if_free(&self) -> Option<&mut Contents> {
        // SAFETY: the lender does not touch a free slot, and any bits are valid contents.
        self.is_free().then(|| unsafe { &mut *self.contents.get() })
    }

    pub(super) fn post(&self) {
        self.state.store(POSTED, SeqCst);
    }

    /// False if the lender has claimed it, or has finished it.
    pub(super) fn take_back(&self) -> bool {
        self.is_posted() && self.state.compare_exchange(POSTED, FREE, Acquire, Relaxed).is_ok()
    }

    /// For the lender: runs `work` on the contents if they are posted.
    pub(super) fn claim(&self, work: impl FnOnce(&mut Contents)) -> bool {
        let is_claimed =
            self.is_posted() && self.state.compare_exchange(POSTED, CLAIMED, Acquire, Relaxed).is_ok();
        if is_claimed {
            // SAFETY: only this thread has claimed the slot, and any bits are valid contents.
            work(unsafe { &mut *self.contents.get() });
            self.state.store(FREE, Release);
        }
        is_claimed
    }
}

/// What one of the lender's threads sleeps on. It is 1 while the thread sleeps.
#[repr(C, align(128))]
pub(super) struct Bell(AtomicU32);

impl Bell {
    /// It may also return for no reason.
    pub(super) fn sleep_unless(&self, has_work: impl FnOnce() -> bool) {
        self.0.store(1, SeqCst);
        if !has_work() {
            self.futex(libc::FUTEX_WAIT);
        }
        self.0.store(0, SeqCst);
    }

    pub(super) fn ring(&self) {
        if self.0.load(SeqCst) == 1 {
            self.0.store(0, SeqCst);
            self.futex(libc::FUTEX_WAKE);
        }
    }

    /// The 1 is the value to sleep on, or the number of threads to wake.
    fn futex(&self, operation: libc::c_int) {
        // SAFETY: the word is live and aligned, and a null timeout is none.
        unsafe {
            libc::syscall(libc::SYS_futex, self.0.as_ptr(), operation, 1, std::ptr::null::<libc::timespec>())
        };
    }
}

/// After it come a copy of a cache for each seat, and then the slots, by seat and by lane.
#[repr(C, align(128))]
struct Header {
    /// The lender has a request of its own.
    is_busy: AtomicU32,
    bells: [Bell; MOST_LANES],
}

pub(super) struct Mailbox {
    file: File,
    start: NonNull<Header>,
    bytes: usize,
    pub seats: usize,
    /// One for each of the lender's threads.
    pub lanes: usize,
}

// SAFETY: the mapping belongs to no thread, and atomics guard all that is in it.
unsafe impl Send for Mailbox {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mailbox {}

impl Mailbox {
    /// Only the slots that are used take memory.
    pub(super) fn new(seats: usize, lanes: usize) -> io::Result<Self> {
        let file = File::from(memfd_create(c"numaserve-mailbox", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(
            (slots_offset(seats) + seats * lanes.min(MOST_LANES) * size_of::<[Slot; SLOTS_IN_LANE]>()) as u64,
        )?;
        Self::open(file, seats)
    }

    pub(super) fn open(file: File, seats: usize) -> io::Result<Self> {
        let bytes = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        let lanes = bytes.saturating_sub(slots_offset(seats)) / size_of::<[Slot; SLOTS_IN_LANE]>() / seats;
        let length = NonZeroUsize::new(bytes).filter(|_| (1..=MOST_LANES).contains(&lanes));
        let (length, access) =
            (length.ok_or(io::ErrorKind::InvalidData)?, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
        // SAFETY: it is a new mapping, of a file that nobody shortens.
        let start = unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, &file, 0) }?.cast();
        Ok(Self { file, start, bytes, seats, lanes })
    }

    /// Takes the pages for a seat's copy of the cache now, so that they lie on this process's node, where they are read.
    pub(super) fn reserve_cache_copy(&self, seat: usize) -> io::Result<()> {
        let [start, bytes] =
            [size_of::<Header>() + seat * CACHE_COPY_BYTES, CACHE_COPY_BYTES].map(i64::try_from);
        Ok(posix_fallocate(&self.file, start.map_err(io::Error::other)?, bytes.map_err(io::Error::other)?)?)
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub(super) fn is_busy(&self) -> bool {
        self.header().is_busy.load(Relaxed) != 0
    }

    pub(super) fn set_busy(&self, is_busy: bool) {
        self.header().is_busy.store(is_busy.into(), Relaxed);
    }

    pub(super) fn bell(&self, lane: usize) -> &Bell {
        &self.header().bells[lane]
    }

    pub(super) fn slots(&self, seat: usize, lane: usize) -> &[Slot; SLOTS_IN_LANE] {
        assert!(seat < self.seats && lane < self.lanes);
        // SAFETY: `open` counted the lanes that the mapping has room for. It is aligned to a page, the offset is a
        // multiple of a slot's alignment, and all that changes in a slot is in cells.
        unsafe {
            let slots = self.start.byte_add(slots_offset(self.seats)).cast::<[Slot; SLOTS_IN_LANE]>();
            slots.add(seat * self.lanes + lane).as_ref()
        }
    }

    /// # Safety
    /// The owner's threads must write different bytes, and only while none of them has attention out on loan. A lender
    /// that was given up on may still be reading. It takes no address from these bytes, and nobody reads its outputs.
    pub(super) unsafe fn cache_copy(&self, seat: usize) -> &[Cell<u8>] {
        assert!(seat < self.seats);
        // SAFETY: the mapping has a copy for each seat after its header, and the caller vouches for the rest.
        unsafe { self.start.add(1).cast::<[Cell<u8>; CACHE_COPY_BYTES]>().add(seat).as_ref() }
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping begins with it, and it holds only atomics.
        unsafe { self.start.as_ref() }
    }
}

fn slots_offset(seats: usize) -> usize {
    size_of::<Header>() + seats * CACHE_COPY_BYTES
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        // SAFETY: every reference into the mapping borrowed `self`.
        let _ = unsafe { munmap(self.start.cast(), self.bytes) };
    }
}
