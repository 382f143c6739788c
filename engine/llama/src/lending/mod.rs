//! An idle replica computes parts of a sibling's products and attention, on its own cores and from its own memory.
//!
//! Each compute thread of the *owner* is paired with one thread of each *lender*. They share two slots in the lender's
//! [`mailbox`]. The owner posts inputs there, and gets finished rows back, so no sum is divided and the bits are the
//! same whoever computed them. It may use `graph` and `affinity`.

mod account;
mod attention;
mod borrower;
mod cache_copy;
mod contents;
mod lender;
mod lenders;
mod link;
mod mailbox;
mod mask;
mod product;

use std::path::PathBuf;

pub(crate) use account::Account;
pub use account::Borrowed;
pub(crate) use attention::{attend, attend_chunks, suits_lending};
pub(crate) use borrower::{Pace, Work};
pub(crate) use cache_copy::{CacheWrite, LayerCopy};
pub use lender::Lender;
pub(crate) use lenders::{Lanes, Lenders};
pub use mailbox::INPUT_COPY_BYTES;
pub use mask::MASK_BYTES;
pub(crate) use product::{Lent, multiply};

/// The most memory that one thread of a lender shares with one sibling.
pub const LANE_BYTES: usize = size_of::<[mailbox::Slot; mailbox::SLOTS_IN_LANE]>();

/// A replica's place among those of its model.
#[derive(Clone)]
pub struct Siblings {
    /// Only replicas of one edition have the same weights.
    pub edition: u64,
    /// Where each offers its mailbox, by its seat.
    pub sockets: Vec<PathBuf>,
    /// Likewise, a file whose one byte is 1 while another model has its cores.
    pub core_flags: Vec<PathBuf>,
    pub own_seat: usize,
    /// The other seats, nearest first.
    pub others: Vec<usize>,
}
