//! The inner loops: two vectors of rows against a few inputs, with the sums in registers.

mod amx;

use std::marker::PhantomData;

pub(crate) use amx::AccumulateInAmx;

use crate::floats::Floats;
use crate::formats::{Block, Grid, Panel, Weights, grid_of};
use crate::input::InputBlock;
use crate::isa::{Bytes, Isa, Kernel, prefetch, unrolled};
use crate::layout::TILE_ROWS;

/// The vectors of rows that a kernel usually works on at once: two tiles in AVX-512, the halves of one elsewhere.
pub(crate) const VECTORS: usize = 2;
/// The most tiles in a strip.
pub(crate) const TILES: usize = 2;
pub const CACHE_LINE: usize = 64;
/// From the end of the block in use: far enough to cover latency, and near enough to stay in the first-level cache.
const PREFETCH_DISTANCE: usize = 1024;

/// One input's sums, for each tile of a strip.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(crate) struct Sums(pub [[f32; TILE_ROWS]; TILES]);

/// A run of blocks in each of some tiles.
#[derive(Clone, Copy)]
pub(crate) struct Strip<'a, W> {
    tiles: [&'a [u8]; TILES],
    blocks: usize,
    /// How far past the block in use each tile is prefetched, if at all.
    ahead: Option<[usize; TILES]>,
    grid: &'static Grid,
    format: PhantomData<fn() -> W>,
}

impl<'a, W: Weights> Strip<'a, W> {
    pub(crate) fn new(tiles: [&'a [u8]; TILES]) -> Self {
        assert!(tiles[0].len() == tiles[1].len() && tiles[0].len().is_multiple_of(W::BLOCK_BYTES));
        let blocks = tiles[0].len() / W::BLOCK_BYTES;
        Self { tiles, blocks, ahead: None, grid: grid_of::<W>(), format: PhantomData }
    }

    pub(crate) fn prefetched_if(self, wanted: bool) -> Self {
        Self { ahead: wanted.then_some([PREFETCH_DISTANCE; TILES]), ..self }
    }

    /// A pass over it then fetches the next run of one tile alone.
    pub(crate) fn fetching_next_run_of(self, tile: usize) -> Self {
        let mut ahead = [0; TILES];
        ahead[tile] = self.tiles[tile].len();
        Self { ahead: Some(ahead), ..self }
    }

    /// The same strip, but the compiler cannot tell. It would else keep the words that several groups share,
    /// and spill them, when loading them again is free.
    #[inline(always)]
    fn afresh(&self) -> Self {
        let mut nothing = 0usize;
        // SAFETY: the assembly is a comment, so the offset stays zero and the slices stay as they are.
        let tiles = unsafe {
            std::arch::asm!("/* {0} */", inout(reg) nothing, options(nomem, nostack, preserves_flags));
            self.tiles.map(|tile| std::slice::from_raw_parts(tile.as_ptr().add(nothing), tile.len()))
        };
        Self { tiles, ..*self }
    }

    /// Each vector's rows in the block at `index`.
    #[inline(always)]
    fn blocks<I: Isa, const V: usize>(&self, isa: I, index: usize) -> [Block<I>; V] {
        assert!(index < self.blocks);
        std::array::from_fn(|vector| {
            let (tile, first_row) = (vector * I::LANES / TILE_ROWS, vector * I::LANES % TILE_ROWS);
            // SAFETY: `new` counted the whole blocks in every slice, and the lanes divide a tile's rows.
            unsafe {
                Block::new(isa, self.tiles[tile].as_ptr().add(index * W::BLOCK_BYTES), first_row, self.grid)
            }
        })
    }
}

/// How many tiles that many vectors fill.
#[inline(always)]
pub(crate) const fn tiles_of<I: Isa>(vectors: usize) -> usize {
    vectors * I::LANES / TILE_ROWS
}

/// Adds the products of a strip's `V` vectors with `N` inputs to their sums. `STREAMED` weights come from main memory.
pub(crate) struct Accumulate<'a, W, const V: usize, const N: usize, const STREAMED: bool> {
    pub strip: &'a Strip<'a, W>,
    pub inputs: [&'a [InputBlock]; N],
    pub sums: &'a mut [Sums; N],
}

impl<I: Isa, W: Weights, const V: usize, const N: usize, const STREAMED: bool> Kernel<I>
    for Accumulate<'_, W, V, N, STREAMED>
{
    #[inline(always)]
    fn run(self, isa: I) {
        let Self { strip, inputs, sums } = self;
        assert!(inputs.iter().all(|input| input.len() == strip.blocks * W::GROUPS));
        let mut totals = [[isa.splat_float(0.0); V]; N];
        for n in 0..N {
            for (total, stored) in totals[n].iter_mut().zip(sums[n].0.as_flattened().chunks_exact(I::LANES)) {
                // SAFETY: the chunk is a vector long.
                *total = unsafe { stored.as_ptr().cast::<I::Float>().read_unaligned() };
            }
        }
        for index in 0..strip.blocks {
            let mut met = [inputs[0]; N];
            for n in 0..N {
                // SAFETY: every input was checked to have a block for each group of the strip.
                met[n] = unsafe { inputs[n].get_unchecked(index * W::GROUPS..(index + 1) * W::GROUPS) };
            }
            let (blocks, mut block_sums) = (strip.blocks(isa, index), [[isa.splat(0); V]; N]);
            if const { STREAMED && !W::HAS_GRID } {
                unrolled!(group in W::GROUPS => {
                    prefetch_share::<I, W, V>(strip, index, group);
                    add_group::<I, W, V, N>(isa, blocks, strip.afresh().blocks(isa, index), group, met, &mut block_sums);
                });
            } else {
                // A loop, so that the code stays within the CPU's cache of decoded instructions.
                for group in 0..W::GROUPS {
                    if STREAMED {
                        prefetch_share::<I, W, V>(strip, index, group);
                    }
                    add_group::<I, W, V, N>(isa, blocks, blocks, group, met, &mut block_sums);
                }
            }
            add_block::<I, W, V, N>(isa, blocks, met, block_sums, &mut totals);
        }
        for n in 0..N {
            for (total, stored) in
                totals[n].iter().zip(sums[n].0.as_flattened_mut().chunks_exact_mut(I::LANES))
            {
                // SAFETY: the chunk is a vector long.
                unsafe { stored.as_mut_ptr().cast::<I::Float>().write_unaligned(*total) };
            }
        }
    }
}

/// Asks for one group's share of the lines of a block further on, so that the requests are evenly spread.
#[inline(always)]
fn prefetch_share<I: Isa, W: Weights, const V: usize>(strip: &Strip<W>, block: usize, group: usize) {
    let Some(ahead) = strip.ahead else { return };
    let lines = W::BLOCK_BYTES.div_ceil(CACHE_LINE);
    for (tile, ahead) in strip.tiles[..tiles_of::<I>(V)].iter().zip(ahead) {
        for line in lines * group / W::GROUPS..lines * (group + 1) / W::GROUPS {
            prefetch(tile.as_ptr().wrapping_add((block + 1) * W::BLOCK_BYTES + ahead + line * CACHE_LINE));
        }
    }
}

/// Adds a group's integer products to its block's sums. The weights are read through `for_words`.
#[inline(always)]
fn add_group<I: Isa, W: Weights, const V: usize, const N: usize>(
    isa: I,
    blocks: [Block<I>; V],
    for_words: [Block<I>; V],
    group: usize,
    inputs: [&[InputBlock]; N],
    block_sums: &mut [[I::Int; V]; N],
) {
    if const { I::MULTIPLIES_SQUARES && N > 1 } {
        return add_group_by_squares::<I, W, V, N>(isa, for_words, group, inputs, block_sums);
    }
    let steps = dot_steps::<I, W>();
    let (mut dots, mut kept) = ([[isa.splat(0); V]; N], [isa.splat(0); V]);
    unrolled!(step in 8 => {
        let (mut weights, mut signs) = ([isa.splat(0); V], [isa.splat(0); V]);
        unrolled!(v in V => {
            weights[v] = W::word(for_words[v], group, step, &mut kept[v]);
            if const { matches!(W::BYTES, Bytes::Magnitudes) } {
                signs[v] = W::signs(for_words[v], step);
            }
        });
        unrolled!(n in N => {
            add_step::<I, W, V>(isa, blocks, [weights, signs], &inputs[n][group], step, &mut dots[n]);
        });
        if (step + 1).is_multiple_of(steps) {
            unrolled!(v in V => { add_dots::<I, W, V, N>(isa, blocks[v], [group, step / steps, v], &dots, block_sums) });
        }
    });
}

/// The same sums, for two steps of two inputs at a time. An odd input out is paired with itself.
#[inline(always)]
fn add_group_by_squares<I: Isa, W: Weights, const V: usize, const N: usize>(
    isa: I,
    blocks: [Block<I>; V],
    group: usize,
    inputs: [&[InputBlock]; N],
    block_sums: &mut [[I::Int; V]; N],
) {
    let (steps, zero) = (dot_steps::<I, W>(), isa.splat(0));
    let (mut squares, mut dots, mut kept) = ([[[zero; 2]; V]; N], [[zero; V]; N], [zero; V]);
    unrolled!(pair in 4 => {
        let step = 2 * pair;
        unrolled!(v in V => {
            let weights = [W::word(blocks[v], group, step, &mut kept[v]), W::word(blocks[v], group, step + 1, &mut kept[v])];
            unrolled!(two in N.div_ceil(2) => {
                let words = |n: usize| inputs[n.min(N - 1)][group].words.as_chunks().0[pair];
                let so_far = if step.is_multiple_of(steps) { [zero; 2] } else { squares[two][v] };
                squares[two][v] = isa.square_step(W::BYTES, so_far, weights, [words(2 * two), words(2 * two + 1)]);
            });
            if (step + 2).is_multiple_of(steps) {
                unrolled!(n in N => {
                    let start = isa.splat(inputs[n][group].start::<I>(W::BYTES, W::HALF_SCALES, step / steps));
                    dots[n][v] = isa.add_int(start, isa.square_finish(squares[n / 2][v])[n % 2]);
                });
                add_dots::<I, W, V, N>(isa, blocks[v], [group, step / steps, v], &dots, block_sums);
            }
        });
    });
}

/// How many words one accumulator takes before it is scaled.
#[inline(always)]
fn dot_steps<I: Isa, W: Weights>() -> usize {
    if W::HALF_SCALES { 4 } else { I::dot_steps(W::BYTES) }
}

/// Adds the products of one word of each vector with one input.
#[inline(always)]
fn add_step<I: Isa, W: Weights, const V: usize>(
    isa: I,
    blocks: [Block<I>; V],
    [weights, signs]: [[I::Int; V]; 2],
    input: &InputBlock,
    step: usize,
    dots: &mut [I::Int; V],
) {
    let (steps, word) = (dot_steps::<I, W>(), isa.splat(input.words[step]));
    if const { matches!(W::BYTES, Bytes::Magnitudes) } {
        return unrolled!(v in V => {
            let so_far = if step == 0 { W::start(blocks[v]) } else { dots[v] };
            dots[v] = isa.pin(isa.dot_step(W::BYTES, so_far, weights[v], isa.xor(word, signs[v])));
        });
    }
    if step.is_multiple_of(steps) {
        *dots = [isa.splat(input.start::<I>(W::BYTES, W::HALF_SCALES, step / steps)); V];
    }
    unrolled!(v in V => { dots[v] = isa.pin(isa.dot_step(W::BYTES, dots[v], weights[v], word)) });
}

/// Adds the full accumulators of vector `v`, for one half of a group, to its block's sums.
#[inline(always)]
fn add_dots<I: Isa, W: Weights, const V: usize, const N: usize>(
    isa: I,
    block: Block<I>,
    [group, half, v]: [usize; 3],
    dots: &[[I::Int; V]; N],
    block_sums: &mut [[I::Int; V]; N],
) {
    unrolled!(n in N => {
        block_sums[n][v] = if W::GROUPS == 1 {
            isa.add_int(block_sums[n][v], isa.dot_finish(W::BYTES, dots[n][v]))
        } else if W::FLOAT_SCALES {
            let (sum, scale) = (isa.to_float(isa.dot_finish(W::BYTES, dots[n][v])), W::scale(block, group, half));
            isa.float_bits(isa.pinned_mul_add(sum, isa.bits_as_float(scale), isa.bits_as_float(block_sums[n][v])))
        } else {
            isa.pin(isa.add_scaled(W::BYTES, block_sums[n][v], dots[n][v], W::scale(block, group, half)))
        };
    });
}

/// Adds a block's sums, times its factors and the inputs' scales, to the totals.
#[inline(always)]
fn add_block<I: Isa, W: Weights, const V: usize, const N: usize>(
    isa: I,
    blocks: [Block<I>; V],
    inputs: [&[InputBlock]; N],
    block_sums: [[I::Int; V]; N],
    totals: &mut [[I::Float; V]; N],
) {
    for v in 0..V {
        for n in 0..N {
            let sum = if W::GROUPS == 1 {
                isa.to_float(block_sums[n][v])
            } else if W::FLOAT_SCALES {
                isa.bits_as_float(block_sums[n][v])
            } else {
                isa.block_sum_as_float(block_sums[n][v])
            };
            let mut value = isa.mul(sum, W::factor(blocks[v]));
            if const { W::MINIMUM_WORDS > 0 } {
                let mut minimums = isa.splat(0);
                unrolled!(pair in W::MINIMUM_WORDS => {
                    let sums = inputs[n][(pair + 1) * W::GROUPS / W::MINIMUM_WORDS - 1].last_two_sums;
                    minimums = isa.add_pairs(minimums, W::minimums(blocks[v], pair), isa.splat(sums));
                });
                value = isa.neg_mul_add(isa.to_float(minimums), W::minimum_factor(blocks[v]), value);
            }
            totals[n][v] = isa.pinned_mul_add(value, isa.splat_float(inputs[n][0].scale), totals[n][v]);
        }
    }
}

/// Unpacks a strip into a panel: for each of its tiles in turn, its blocks as `P`.
pub(crate) struct Unpack<'a, P: Panel> {
    pub strip: &'a Strip<'a, P::Packed>,
    pub panel: &'a mut [u8],
}

impl<I: Isa, P: Panel> Kernel<I> for Unpack<'_, P> {
    #[inline(always)]
    fn run(self, isa: I) {
        let Self { strip, panel } = self;
        assert_eq!(panel.len(), tiles_of::<I>(VECTORS) * strip.blocks * P::BLOCK_BYTES);
        for index in 0..strip.blocks {
            if const { P::Packed::HAS_GRID } {
                for group in 0..P::GROUPS {
                    unpack_group::<I, P>(isa, strip, [index, group], panel);
                }
            } else {
                unrolled!(group in P::GROUPS => { unpack_group::<I, P>(isa, &strip.afresh(), [index, group], panel) });
            }
        }
    }
}

#[inline(always)]
fn unpack_group<I: Isa, P: Panel>(
    isa: I,
    strip: &Strip<P::Packed>,
    [index, group]: [usize; 2],
    panel: &mut [u8],
) {
    for (vector, block) in strip.blocks::<I, VECTORS>(isa, index).into_iter().enumerate() {
        let offset = (tiles_of::<I>(vector) * strip.blocks + index) * P::BLOCK_BYTES;
        // SAFETY: the one caller checked that the panel holds every block of every tile.
        unsafe { P::write(block, group, panel.as_mut_ptr().add(offset)) };
    }
}
