//! The memory that a lender shares with its siblings. All access to it is through this file.

use std::cell::{Cell, UnsafeCell};
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32};

use nix::libc;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use numaserve_kernels::InputBlock;

use super::contents::Contents;
use crate::affinity::bind_as_own;

/// For each sibling's copy of a product's inputs in a batch.
pub const INPUT_COPY_BYTES: usize = 64 << 20;
pub(super) const INPUT_COPY_BLOCKS: usize = INPUT_COPY_BYTES / size_of::<InputBlock>();
/// With two, the lender has the next one while the owner is busy with a run of its own.
pub(super) const SLOTS_IN_LANE: usize = 2;
pub(super) const MOST_LANES: usize = 512;

/// The owner may touch its contents. If it had posted them, the outputs are there.
const FREE: u32 = 0;
/// Nobody may touch them until the lender claims them or the owner takes them back.
const POSTED: u32 = 1;
/// The lender may, for however long it takes. So a write that comes late lands where nobody reads.
const CLAIMED: u32 = 2;

#[repr(C, align(128))]
pub(super) struct Slot {
    state: AtomicU32,
    /// Rises while the lender is at a long piece of work.
    pulse: AtomicU32,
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

    pub(super) fn pulse(&self) -> u32 {
        self.pulse.load(Relaxed)
    }

    pub(super) fn beat(&self) {
        self.pulse.store(self.pulse().wrapping_add(1), Relaxed);
    }

    /// For the lender: runs `work` on the contents if they are posted. Unless it says that it finished, they are posted again.
    pub(super) fn claim(&self, work: impl FnOnce(&mut Contents) -> bool) -> bool {
        let is_claimed =
            self.is_posted() && self.state.compare_exchange(POSTED, CLAIMED, Acquire, Relaxed).is_ok();
        if is_claimed {
            // SAFETY: only this thread has claimed the slot, and any bits are valid contents.
            let has_finished = work(unsafe { &mut *self.contents.get() });
            self.state.store(if has_finished { FREE } else { POSTED }, Release);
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

/// After it come the slots, by seat and by lane, and then for each seat a copy of some inputs and of a KV cache.
#[repr(C, align(128))]
struct Header {
    /// The lender has a request of its own.
    is_busy: AtomicU32,
    bells: [Bell; MOST_LANES],
}

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub seats: usize,
    /// One for each of the lender's threads.
    pub lanes: usize,
    /// Of each seat's copy of its KV cache.
    pub cache_bytes: usize,
}

impl Sizes {
    fn copies_offset(self, seat: usize) -> usize {
        let slots = self.seats * self.lanes * size_of::<[Slot; SLOTS_IN_LANE]>();
        size_of::<Header>()
            + slots
            + seat * (INPUT_COPY_BYTES + self.cache_bytes.next_multiple_of(align_of::<Header>()))
    }

    fn bytes(self) -> usize {
        self.copies_offset(self.seats)
    }
}

/// A byte that the daemon keeps at 1 while another model computes or loads on the lender's cores.
struct CoreFlag(NonNull<AtomicU8>);

impl CoreFlag {
    /// Whoever comes first makes the file.
    fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.set_len(1)?;
        // SAFETY: it is a new mapping, of a file that nobody shortens.
        let start =
            unsafe { mmap(None, NonZeroUsize::MIN, ProtFlags::PROT_READ, MapFlags::MAP_SHARED, &file, 0) }?;
        Ok(Self(start.cast()))
    }

    fn is_set(&self) -> bool {
        // SAFETY: the mapping lives as long as `self`, and a relaxed load of one byte needs no right to write.
        unsafe { self.0.as_ref() }.load(Relaxed) != 0
    }
}

impl Drop for CoreFlag {
    fn drop(&mut self) {
        // SAFETY: no reference into the mapping is left.
        let _ = unsafe { munmap(self.0.cast(), 1) };
    }
}

pub(super) struct Mailbox {
    file: File,
    core_flag: CoreFlag,
    start: NonNull<Header>,
    pub sizes: Sizes,
}

// SAFETY: the mapping belongs to no thread, and atomics guard all that is in it.
unsafe impl Send for Mailbox {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mailbox {}

impl Mailbox {
    /// Only the pages that are used take memory, on this process's node. The daemon's proof finds them by `name`.
    pub(super) fn new(name: &str, sizes: Sizes, core_flag: &Path) -> io::Result<Self> {
        let file = File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC)?);
        file.set_len(sizes.bytes() as u64)?;
        let mailbox = Self::open(file, sizes, core_flag)?;
        let start = mailbox.start.as_ptr().addr();
        bind_as_own(start..start + sizes.bytes());
        Ok(mailbox)
    }

    pub(super) fn open(file: File, sizes: Sizes, core_flag: &Path) -> io::Result<Self> {
        let core_flag = CoreFlag::open(core_flag)?;
        let fits = sizes.lanes <= MOST_LANES && file.metadata()?.len() == sizes.bytes() as u64;
        let length = NonZeroUsize::new(sizes.bytes()).filter(|_| fits).ok_or(io::ErrorKind::InvalidData)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: it is a new mapping, of a file that nobody shortens.
        let start = unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, &file, 0) }?.cast();
        Ok(Self { file, core_flag, start, sizes })
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub(super) fn is_busy(&self) -> bool {
        self.header().is_busy.load(Relaxed) != 0 || self.core_flag.is_set()
    }

    pub(super) fn set_busy(&self, is_busy: bool) {
        self.header().is_busy.store(is_busy.into(), Relaxed);
    }

    pub(super) fn bell(&self, lane: usize) -> &Bell {
        &self.header().bells[lane]
    }

    pub(super) fn slots(&self, seat: usize, lane: usize) -> &[Slot; SLOTS_IN_LANE] {
        assert!(seat < self.sizes.seats && lane < self.sizes.lanes);
        // SAFETY: `open` checked that the mapping has room for them. It is aligned to a page, the header's size is a
        // multiple of a slot's alignment, and all that changes in a slot is in cells.
        unsafe {
            self.start.add(1).cast::<[Slot; SLOTS_IN_LANE]>().add(seat * self.sizes.lanes + lane).as_ref()
        }
    }

    /// # Safety
    /// The owner's threads must write different bytes, and none that work out on loan reads. A lender that was
    /// given up on may still be reading. It takes no address from these bytes, and nobody reads its outputs.
    pub(super) unsafe fn cache_copy(&self, seat: usize) -> &[Cell<u8>] {
        assert!(seat < self.sizes.seats);
        // SAFETY: the mapping has a copy for each seat, and the caller vouches for the rest.
        unsafe {
            let start = self.start.byte_add(self.sizes.copies_offset(seat) + INPUT_COPY_BYTES);
            std::slice::from_raw_parts(start.as_ptr().cast(), self.sizes.cache_bytes)
        }
    }

    /// Any bits are valid blocks. They may be touched as [`Self::cache_copy`]'s may.
    pub(super) fn input_copy(&self, seat: usize) -> *mut [InputBlock; INPUT_COPY_BLOCKS] {
        assert!(seat < self.sizes.seats);
        self.start.as_ptr().wrapping_byte_add(self.sizes.copies_offset(seat)).cast()
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping begins with it, and it holds only atomics.
        unsafe { self.start.as_ref() }
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        // SAFETY: every reference into the mapping borrowed `self`.
        let _ = unsafe { munmap(self.start.cast(), self.sizes.bytes()) };
    }
}
