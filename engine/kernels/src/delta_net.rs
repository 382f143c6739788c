//! The gated delta net, the recurrent layer of Qwen3.5 and Qwen3-Next.
//!
//! For each token, a head's state `S` decays, and is corrected so that it maps the key nearer to the value:
//! `S = g S + (v - g S k) beta k'`. The output is `S q`. Each row of `S` evolves on its own.

use std::cell::Cell;
use std::ops::Range;

use crate::accumulate::CACHE_LINE;
use crate::deferred::Deferred;
use crate::floats::{FLOAT_GROUP, Floats};
use crate::isa::{Isa, Kernel, Kernels, prefetch, with_isa};
use crate::rows::{F32, Heads, Row, dots};
use crate::runs_within;
use crate::scratch::Scratch;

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
    pub deferred: Deferred<'a>,
}

impl DeltaNet<'_> {
    /// For one token. Each head has its key, each row's correction, and its decay.
    pub const fn logged_floats(heads: usize, size: usize) -> usize {
        heads * (2 * size + FLOAT_GROUP)
    }

    /// The units of work: groups of the state's rows.
    pub fn parts(&self) -> usize {
        self.values.count * self.values.first.length / PART_ROWS
    }
}

impl Kernels {
    pub fn delta_net(self, net: &DeltaNet, parts: Range<usize>, scratch: &mut Scratch) {
        let size = net.values.first.length;
        let [guessed_state] = scratch.floats([CACHED_ROWS * size]);
        for (head, rows) in runs_within(parts.start * PART_ROWS..parts.end * PART_ROWS, size) {
            for first in rows.clone().step_by(CACHED_ROWS) {
                let rows = first..rows.end.min(first + CACHED_ROWS);
                with_isa!(self, isa => isa.run(StateRows { net, head, rows, guessed_state }));
            }
        }
    }

    /// Applies [accepted](Deferred::accepted) updates to a whole state, without a batch.
    pub fn update_delta_net(self, state: &[Cell<f32>], size: usize, accepted: &[Cell<f32>]) {
        let heads = state.len() / (size * size);
        for (head, old) in state.chunks_exact(size * size).enumerate() {
            with_isa!(self, isa => isa.run(Replay { accepted, heads, head, size, first_row: 0, old, new: old }));
        }
    }
}

/// One head's part of one token's log.
struct Logged<'a> {
    key: &'a [Cell<f32>],
    corrections: &'a [Cell<f32>],
    decay: &'a Cell<f32>,
}

#[inline(always)]
fn logged(
    log: &[Cell<f32>],
    heads: usize,
    head: usize,
    size: usize,
) -> impl ExactSizeIterator<Item = Logged<'_>> {
    log.chunks_exact(DeltaNet::logged_floats(heads, size)).map(move |token| {
        let own = &token[DeltaNet::logged_floats(head, size)..];
        Logged { key: &own[..size], corrections: &own[size..2 * size], decay: &own[2 * size] }
    })
}

/// Repeats the arithmetic of [`update`] on some rows, for each accepted token.
struct Replay<'a> {
    accepted: &'a [Cell<f32>],
    heads: usize,
    head: usize,
    size: usize,
    first_row: usize,
    old: &'a [Cell<f32>],
    new: &'a [Cell<f32>],
}

impl<I: Isa> Kernel<I> for Replay<'_> {
    #[inline(always)]
    fn run(self, isa: I) {
        let Self { accepted, heads, head, size, first_row, mut old, new } = self;
        for Logged { key, corrections, decay } in logged(accepted, heads, head, size) {
            let decay = isa.splat_float(decay.get());
            for ((old, new), correction) in
                old.chunks_exact(size).zip(new.chunks_exact(size)).zip(&corrections[first_row..])
            {
                let correction = isa.splat_float(correction.get());
                for ((old, new), key) in
                    old.chunks_exact(I::LANES).zip(new.chunks_exact(I::LANES)).zip(key.chunks_exact(I::LANES))
                {
                    isa.write(new, isa.mul_add(isa.read(key), correction, isa.mul(isa.read(old), decay)));
                }
            }
            old = new;
        }
    }
}

struct StateRows<'a> {
    net: &'a DeltaNet<'a>,
    head: usize,
    rows: Range<usize>,
    /// What the rows become with the guesses.
    guessed_state: &'a [Cell<f32>],
}

impl<I: Isa> Kernel<I> for StateRows<'_> {
    #[inline(always)]
    fn run(self, isa: I) {
        let Self { net, head, rows, guessed_state } = self;
        let (size, heads) = (net.values.first.length, net.values.count);
        let (queries, keys) =
            (net.queries.head(head % net.queries.count), net.keys.head(head % net.keys.count));
        let values = net.values.head(head);
        let own = (head * size + rows.start) * size..(head * size + rows.end) * size;
        let (mut state, lasting_state) = (&net.state[own.clone()], &net.next_state[own]);
        let Deferred { accepted, guesses } = net.deferred;
        if !accepted.is_empty() {
            Replay { accepted, heads, head, size, first_row: rows.start, old: state, new: lasting_state }
                .run(isa);
            state = lasting_state;
        }
        let mut guesses = logged(guesses, heads, head, size);
        let first_guess = net.tokens - guesses.len();
        let scale = (size as f32).sqrt().recip();
        // What the state makes of the coming token's key. Each token's pass finds it for the next.
        let mut recalled = [[0.0; PART_ROWS]; CACHED_ROWS / PART_ROWS];
        for (old, recalled) in state.chunks_exact(PART_ROWS * size).zip(&mut recalled) {
            let old = [0, 1, 2, 3].map(|place| Row::of_cells(&old[place * size..][..size]));
            [*recalled] = dots(isa, old, [keys.row(0)]);
        }
        for token in 0..net.tokens {
            [queries, keys, values].iter().for_each(|rows| rows.prefetch(token + 3));
            let vectors = [keys.row(token), queries.row(token), keys.row((token + 1).min(net.tokens - 1))];
            let (decay, beta) = (net.log_decays[token * heads + head].exp(), net.betas[token * heads + head]);
            let value = values.row::<F32>(token);
            let outputs =
                net.outputs[(token * heads + head) * size..][rows.clone()].as_chunks::<PART_ROWS>().0;
            let log = if token >= first_guess { guesses.next() } else { None };
            if let Some(log) = log.as_ref().filter(|_| rows.start == 0) {
                log.key.iter().enumerate().for_each(|(index, cell)| cell.set(vectors[0].get(index)));
                log.decay.set(decay);
            }
            let next_state = if log.is_some() { &guessed_state[..state.len()] } else { lasting_state };
            let parts = state.chunks_exact(PART_ROWS * size).zip(next_state.chunks_exact(PART_ROWS * size));
            for (part, ((old, new), outputs)) in parts.zip(outputs).enumerate() {
                if token + 1 == net.tokens {
                    // This pass reads only the cache, so it can fetch the rows that come next.
                    let later = lasting_state
                        .as_ptr()
                        .wrapping_add((CACHED_ROWS + part * PART_ROWS) * size)
                        .cast::<u8>();
                    (0..size_of_val(old))
                        .step_by(CACHE_LINE)
                        .for_each(|byte| prefetch(later.wrapping_add(byte)));
                }
                let mut corrections = recalled[part];
                for (row, correction) in (rows.start + part * PART_ROWS..).zip(&mut corrections) {
                    *correction = (value.get(row) - decay * *correction) * beta;
                }
                if let Some(log) = &log {
                    let cells = &log.corrections[rows.start + part * PART_ROWS..];
                    cells.iter().zip(corrections).for_each(|(cell, correction)| cell.set(correction));
                }
                let [by_query, by_next_key] = update(isa, old, new, decay, corrections, vectors);
                outputs.iter().zip(by_query).for_each(|(output, product)| output.set(product * scale));
                recalled[part] = by_next_key;
            }
            state = next_state;
        }
    }
}

/// Updates some rows by `key`, and gives their products with the other two. It sums as [`dots`] does, so a
/// token's bits are the same wherever it stands in a batch.
#[inline(always)]
fn update<I: Isa>(
    isa: I,
    old: &[Cell<f32>],
    new: &[Cell<f32>],
    decay: f32,
    corrections: [f32; PART_ROWS],
    [key, query, next_key]: [Row<F32>; 3],
) -> [[f32; PART_ROWS]; 2] {
    let vectors = key.vectors::<I>();
    assert!(query.vectors::<I>() == vectors && next_key.vectors::<I>() == vectors);
    assert!(old.len() == PART_ROWS * vectors * I::LANES && new.len() == old.len());
    let (mut by_query, mut by_next_key) = ([isa.zero(); PART_ROWS], [isa.zero(); PART_ROWS]);
    for index in 0..vectors {
        let (key, query, next_key) =
            (key.vector(isa, index), query.vector(isa, index), next_key.vector(isa, index));
        for row in 0..PART_ROWS {
            let at = (row * vectors + index) * I::LANES;
            // SAFETY: both slices were checked to hold every row, and each row this vector.
            let (old, new) =
                unsafe { (old.get_unchecked(at..at + I::LANES), new.get_unchecked(at..at + I::LANES)) };
            let decayed = isa.mul(isa.read(old), isa.splat_float(decay));
            let updated = isa.mul_add(key, isa.splat_float(corrections[row]), decayed);
            isa.write(new, updated);
            by_query[row] = isa.pinned_mul_add(updated, query, by_query[row]);
            by_next_key[row] = isa.pinned_mul_add(updated, next_key, by_next_key[row]);
        }
    }
    [isa.sum_each(by_query), isa.sum_each(by_next_key)]
}
