//! The gated delta net, the recurrent layer of Qwen3.5 and Qwen3-Next.
//!
//! For each token, a head's state `S` decays, and is corrected so that it maps the key nearer to the value:
//! `S = g S + (v - g S k) beta k'`. The output is `S q`. Each row of `S` evolves on its own.

use std::cell::Cell;
use std::ops::Range;

use crate::accumulate::{CACHE_LINE, prefetch};
use crate::floats::Floats;
use crate::isa::{Isa, Kernel, Kernels, with_isa};
use crate::rows::{F32, Heads, Row, dots};
use crate::runs_within;

/// Small enough that twenty threads divide sixteen heads evenly.
const PART_ROWS: usize = 4;
/// The rows that go through all the tokens together, in the first-level cache.
const CACHED_ROWS: usize = 32;

pub struct DeltaNet<'a> {
    pub tokens: usize,
    /// All three are `f32` of one length. Value head `h` uses query and key head `h % count`.
    pub queries: Heads<'a>,
    pub keys: Heads<'a>,
    pub values: Heads<'a>,
    /// For each token, one for each value head.
    pub log_decays: &'a [f32],
    pub betas: &'a [f32],
    /// A square for each value head. `next_state` may be `state` itself.
    pub state: &'a [Cell<f32>],
    pub next_state: &'a [Cell<f32>],
    /// For each token, a row for each value head.
    pub outputs: &'a [Cell<f32>],
}

impl DeltaNet<'_> {
    /// The units of work: groups of the state's rows.
    pub fn parts(&self) -> usize {
        self.values.count * self.values.first.length / PART_ROWS
    }
}

impl Kernels {
    pub fn delta_net(self, net: &DeltaNet, parts: Range<usize>) {
        for (head, rows) in
            runs_within(parts.start * PART_ROWS..parts.end * PART_ROWS, net.values.first.length)
        {
            for first in rows.clone().step_by(CACHED_ROWS) {
                let rows = first..rows.end.min(first + CACHED_ROWS);
                with_isa!(self, isa => isa.run(StateRows { net, head, rows }));
            }
        }
    }
}

struct StateRows<'a> {
    net: &'a DeltaNet<'a>,
    head: usize,
    rows: Range<usize>,
}

impl<I: Isa> Kernel<I> for StateRows<'_> {
    #[inline(always)]
    fn run(self, isa: I) {
        let Self { net, head, rows } = self;
        let (size, heads) = (net.values.first.length, net.values.count);
        let (queries, keys) =
            (net.queries.head(head % net.queries.count), net.keys.head(head % net.keys.count));
        let values = net.values.head(head);
        let own = (head * size + rows.start) * size..(head * size + rows.end) * size;
        let (mut state, next_state) = (&net.state[own.clone()], &net.next_state[own]);
        let scale = (size as f32).sqrt().recip();
        for token in 0..net.tokens {
            [queries, keys, values].iter().for_each(|rows| rows.prefetch(token + 2));
            let (query, key, value) =
                (queries.row::<F32>(token), keys.row::<F32>(token), values.row::<F32>(token));
            let (decay, beta) = (net.log_decays[token * heads + head].exp(), net.betas[token * heads + head]);
            let [[key_by_query, ..]] = dots(isa, [key; 4], [query]);
            let outputs = &net.outputs[(token * heads + head) * size..][rows.clone()];

            // Both products use the old state, so that one pass reads it and one more updates it.
            let mut corrections = [0.0; CACHED_ROWS];
            for (part, old) in state.chunks_exact(PART_ROWS * size).enumerate() {
                let old = [0, 1, 2, 3].map(|place| Row::of_cells(&old[place * size..][..size]));
                let [by_key, by_query] = dots(isa, old, [key, query]);
                for (place, row) in (part * PART_ROWS..).take(PART_ROWS).enumerate() {
                    corrections[row] = (value.get(rows.start + row) - decay * by_key[place]) * beta;
                    outputs[row].set((decay * by_query[place] + corrections[row] * key_by_query) * scale);
                }
            }
            let parts = state.chunks_exact(PART_ROWS * size).zip(next_state.chunks_exact(PART_ROWS * size));
            for ((old, new), corrections) in parts.zip(corrections.as_chunks().0) {
                if token + 1 == net.tokens {
                    // This pass reads only the cache, so it can fetch the rows that come next.
                    let later = old.as_ptr().wrapping_add(CACHED_ROWS * size).cast::<u8>();
                    (0..size_of_val(old))
                        .step_by(CACHE_LINE)
                        .for_each(|byte| prefetch(later.wrapping_add(byte)));
                }
                update(isa, old, new, decay, corrections, key);
            }
            state = next_state;
        }
    }
}

#[inline(always)]
fn update<I: Isa>(
    isa: I,
    old: &[Cell<f32>],
    new: &[Cell<f32>],
    decay: f32,
    corrections: &[f32; PART_ROWS],
    key: Row<F32>,
) {
    let size = key.vectors::<I>() * I::LANES;
    assert!(old.len() == PART_ROWS * size && new.len() == old.len());
    for index in 0..key.vectors::<I>() {
        let key = key.vector(isa, index);
        for (row, &correction) in corrections.iter().enumerate() {
            let at = row * size + index * I::LANES;
            // SAFETY: both slices were checked to hold every row, and each row this vector.
            let (old, new) =
                unsafe { (old.get_unchecked(at..at + I::LANES), new.get_unchecked(at..at + I::LANES)) };
            isa.write(
                new,
                isa.mul_add(key, isa.splat_float(correction), isa.mul(isa.read(old), isa.splat_float(decay))),
            );
        }
    }
}
