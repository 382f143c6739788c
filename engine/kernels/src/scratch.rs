//! One thread's working memory.

use std::cell::Cell;

use crate::accumulate::{CACHE_LINE, Sums};
use crate::floats::FLOAT_GROUP;
use crate::formats::{Q2K, Unpacked, Weights};

/// Four blocks of Q2_K, which unpacks to the most. It stays in the first-level cache.
pub(crate) const PANEL_BYTES: usize = 4 * Unpacked::<Q2K>::BLOCK_BYTES;

#[repr(C, align(64))]
pub(crate) struct Panel(pub [u8; PANEL_BYTES]);

pub struct Scratch {
    pub(crate) panel: Box<Panel>,
    pub(crate) sums: Vec<Sums>,
    floats: Vec<f32>,
}

impl Default for Scratch {
    fn default() -> Self {
        Self { panel: Box::new(Panel([0; _])), sums: Vec::new(), floats: Vec::new() }
    }
}

impl Scratch {
    /// Arrays of the given lengths, each on a cache line of its own. They hold whatever was there.
    pub(crate) fn floats<const N: usize>(&mut self, lengths: [usize; N]) -> [&[Cell<f32>]; N] {
        let needed =
            lengths.iter().map(|length| length.next_multiple_of(FLOAT_GROUP)).sum::<usize>() + FLOAT_GROUP;
        self.floats.resize(needed.max(self.floats.len()), 0.0);
        let mut start = self.floats.as_ptr().align_offset(CACHE_LINE);
        let cells = Cell::from_mut(self.floats.as_mut_slice()).as_slice_of_cells();
        lengths.map(|length| {
            let array = &cells[start..][..length];
            start += length.next_multiple_of(FLOAT_GROUP);
            array
        })
    }
}
