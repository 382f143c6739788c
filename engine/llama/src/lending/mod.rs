//! An idle replica computes parts of a sibling's products and attention, on its own cores and from its own copy of the weights.
//!
//! Each compute thread of the *owner* is paired with one thread of each *lender*. They share two slots in the lender's
//! [`mailbox`]. The owner posts inputs there, and gets finished rows back, so no sum is divided and the bits are the
//! same whoever computed them. It may use `graph`.

mod attention;
mod borrower;
mod contents;
mod lender;
mod lenders;
mod mailbox;
mod product;
mod shares;

use std::path::PathBuf;

pub(crate) use attention::{attend_runs, copy_cache, suits_lending};
pub use lender::Lender;
pub(crate) use lenders::{Lanes, Lenders};
pub use mailbox::CACHE_COPY_BYTES;
pub(crate) use product::SharedProduct;
pub(crate) use shares::Shares;

/// The most memory that one thread of a lender shares with one sibling.
pub const LANE_BYTES: usize = size_of::<[mailbox::Slot; mailbox::SLOTS_IN_LANE]>();

/// A replica's place among those of its model.
#[derive(Clone)]
pub struct Siblings {
    /// Only replicas of one edition have the same weights.
    pub edition: u64,
    /// Where each offers its mailbox, by its seat.
    pub sockets: Vec<PathBuf>,
    pub own_seat: usize,
    /// The other seats, nearest first.
    pub others: Vec<usize>,
}

impl Siblings {
    /// What a lender sends with its mailbox. An owner takes the mailbox only if its own is the same.
    fn greeting(&self) -> [u8; 16] {
        (u128::from(self.edition) << 64 | self.sockets.len() as u128).to_le_bytes()
    }
}
