//! The inner loops: two vectors of rows against a few inputs, with the sums in registers.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::marker::PhantomData;

use crate::floats::Floats;
use crate::formats::{Block, Bytes, Unpacked, Weights};
use crate::input::InputBlock;
use crate::isa::{Isa, Kernel};
use crate::layout::TILE_ROWS;

/// The vectors of rows that a kernel works on at once: two tiles in AVX-512, the halves of one in AVX2.
pub(crate) const VECTORS: usize = 2;
pub(crate) const CACHE_LINE: usize = 64;
/// Far enough to cover memory's latency, and near enough to stay in the first-level cache.
const PREFETCH_DISTANCE: usize = 2048;

/// One input's sums, with room for the widest vectors.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(crate) struct Sums(pub [[f32; TILE_ROWS]; VECTORS]);

/// A run of blocks in the tile of each vector.
#[derive(Clone, Copy)]
pub(crate) struct Strip<'a, W> {
    tiles: [&'a [u8]; VECTORS],
    blocks: usize,
    format: PhantomData<fn() -> W>,
}

impl<'a, W: Weights> Strip<'a, W> {
    pub(crate) fn new(tiles: [&'a [u8]; VECTORS]) -> Self {
        assert!(tiles[0].len() == tiles[1].len() && tiles[0].len().is_multiple_of(W::BLOCK_BYTES));
        Self { tiles, blocks: tiles[0].len() / W::BLOCK_BYTES, format: PhantomData }
    }

    /// Each vector's rows in the block at `index`.
    #[inline(always)]
    fn blocks<I: Isa>(&self, isa: I, index: usize) -> [Block<I>; VECTORS] {
        assert!(index < self.blocks);
        let first = opaque(self.tiles[0].as_ptr().wrapping_add(index * W::BLOCK_BYTES));
        // In AVX2 both vectors are in one tile, and one pointer saves a register.
        let second = if strip_tiles::<I>() == 1 {
            first
        } else {
            opaque(self.tiles[1].as_ptr().wrapping_add(index * W::BLOCK_BYTES))
        };
        // SAFETY: `new` counted the whole blocks in both slices, and the lanes divide a tile's rows.
        unsafe { [Block::new(isa, first, 0), Block::new(isa, second, first_row::<I>(1))] }
    }
}

/// The same pointer, but the compiler cannot tell. It would else keep the words that several groups share,
/// and spill them, when loading them again is free.
#[inline(always)]
fn opaque(pointer: *const u8) -> *const u8 {
    let mut address = pointer.addr();
    // SAFETY: the assembly is a comment.
    unsafe { std::arch::asm!("/* {0} */", inout(reg) address, options(nomem, nostack, preserves_flags)) };
    pointer.with_addr(address)
}

/// Where a vector's rows begin in its tile.
#[inline(always)]
pub(crate) const fn first_row<I: Isa>(vector: usize) -> usize {
    vector * I::LANES % TILE_ROWS
}

/// How many tiles the vectors of a strip are in.
#[inline(always)]
pub(crate) const fn strip_tiles<I: Isa>() -> usize {
    VECTORS * I::LANES / TILE_ROWS
}

#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, wherever it points.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

/// Repeats `$body` up to eight times. With `$group` a constant, every shift and offset is an immediate.
macro_rules! unrolled {
    ($group:ident in $count:expr => $body:block) => {
        unrolled!($group, $count, $body, 0 1 2 3 4 5 6 7)
    };
    ($group:ident, $count:expr, $body:block, $($index:literal)*) => {{
        $(if const { $index < $count } { let $group: usize = $index; $body })*
    }};
}

/// Adds a strip's products with `N` inputs to their sums. `STREAMED` weights come from main memory.
pub(crate) struct Accumulate<'a, W, const N: usize, const STREAMED: bool> {
    pub strip: &'a Strip<'a, W>,
    pub inputs: [&'a [InputBlock]; N],
    pub sums: &'a mut [Sums; N],
}

impl<I: Isa, W: Weights, const N: usize, const STREAMED: bool> Kernel<I> for Accumulate<'_, W, N, STREAMED> {
    #[inline(always)]
    fn run(self, isa: I) {
        let Self { strip, inputs, sums } = self;
        assert!(inputs.iter().all(|input| input.len() == strip.blocks * W::GROUPS));
        let mut totals = [[isa.splat_float(0.0); VECTORS]; N];
        for n in 0..N {
            for (total, stored) in totals[n].iter_mut().zip(&sums[n].0) {
                // SAFETY: a vector is no larger than the array.
                *total = unsafe { stored.as_ptr().cast::<I::Float>().read_unaligned() };
            }
        }
        for index in 0..strip.blocks {
            unrolled!(group in W::GROUPS => {
                if STREAMED {
                    prefetch_share::<I, W>(strip, index, group);
                }
                let mut met = [&inputs[0][0]; N];
                for n in 0..N {
                    // SAFETY: every input was checked to have a block for each group of the strip.
                    met[n] = unsafe { inputs[n].get_unchecked(index * W::GROUPS + group) };
                }
                add_group::<I, W, N>(isa, strip.blocks(isa, index), group, met, &mut totals);
            });
        }
        for n in 0..N {
            for (total, stored) in totals[n].iter().zip(&mut sums[n].0) {
                // SAFETY: a vector is no larger than the array.
                unsafe { stored.as_mut_ptr().cast::<I::Float>().write_unaligned(*total) };
            }
        }
    }
}

/// Asks for one group's share of the lines of a block further on, so that the requests are evenly spread.
#[inline(always)]
fn prefetch_share<I: Isa, W: Weights>(strip: &Strip<W>, block: usize, group: usize) {
    let lines = W::BLOCK_BYTES.div_ceil(CACHE_LINE);
    for tile in &strip.tiles[..strip_tiles::<I>()] {
        for line in lines * group / W::GROUPS..lines * (group + 1) / W::GROUPS {
            prefetch(
                tile.as_ptr().wrapping_add(block * W::BLOCK_BYTES + PREFETCH_DISTANCE + line * CACHE_LINE),
            );
        }
    }
}

#[inline(always)]
fn add_group<I: Isa, W: Weights, const N: usize>(
    isa: I,
    blocks: [Block<I>; VECTORS],
    group: usize,
    inputs: [&InputBlock; N],
    totals: &mut [[I::Float; VECTORS]; N],
) {
    add_run::<I, W, N>(isa, blocks, group, 0, inputs, totals);
    if W::BYTES == Bytes::Above32 {
        add_run::<I, W, N>(isa, blocks, group, 1, inputs, totals);
    }
}

/// The integer products that share a scale, and then its scaling into `totals`.
#[inline(always)]
fn add_run<I: Isa, W: Weights, const N: usize>(
    isa: I,
    blocks: [Block<I>; VECTORS],
    group: usize,
    run: usize,
    inputs: [&InputBlock; N],
    totals: &mut [[I::Float; VECTORS]; N],
) {
    let steps = if W::BYTES == Bytes::Above32 { 4 } else { 8 };
    let mut dots = [[isa.splat(0); VECTORS]; N];
    for n in 0..N {
        dots[n] = [isa.splat(inputs[n].start(W::BYTES, run)); VECTORS];
    }
    unrolled!(offset in 8 => {
        if offset < steps {
            let step = run * steps + offset;
            let weights = [W::word(blocks[0], group, step), W::word(blocks[1], group, step)];
            for n in 0..N {
                let word = isa.splat(inputs[n].words[step]);
                for v in 0..VECTORS {
                    dots[n][v] = isa.pin(isa.dot_step(W::BYTES, dots[n][v], weights[v], word));
                }
            }
        }
    });
    for v in 0..VECTORS {
        let scale = W::scale(blocks[v], group, run);
        for n in 0..N {
            // Little of this waits for the dot product, so the next group can start early.
            let mut total = totals[n][v];
            if W::HAS_MINIMUM {
                total = isa.neg_mul_add(W::minimum(blocks[v], group), isa.splat_float(inputs[n].sum), total);
            }
            let scale = isa.mul(scale, isa.splat_float(inputs[n].scale));
            totals[n][v] =
                isa.pinned_mul_add(isa.to_float(isa.dot_finish(W::BYTES, dots[n][v])), scale, total);
        }
    }
}

/// Unpacks a strip into a panel: for each of its tiles in turn, one [`Unpacked`] block for each group.
pub(crate) struct Unpack<'a, W> {
    pub strip: &'a Strip<'a, W>,
    pub panel: &'a mut [u8],
}

impl<I: Isa, W: Weights> Kernel<I> for Unpack<'_, W> {
    #[inline(always)]
    fn run(self, isa: I) {
        let Self { strip, panel } = self;
        let tile_bytes = strip.blocks * W::GROUPS * Unpacked::<W>::BLOCK_BYTES;
        assert_eq!(panel.len(), strip_tiles::<I>() * tile_bytes);
        for index in 0..strip.blocks {
            unrolled!(group in W::GROUPS => {
                for (vector, block) in strip.blocks(isa, index).into_iter().enumerate() {
                    let tile = vector * I::LANES / TILE_ROWS * tile_bytes;
                    let offset = tile + (index * W::GROUPS + group) * Unpacked::<W>::BLOCK_BYTES;
                    // SAFETY: the panel was checked to hold every group of every tile.
                    unsafe { Unpacked::<W>::write(block, group, panel.as_mut_ptr().add(offset)) };
                }
            });
        }
    }
}
