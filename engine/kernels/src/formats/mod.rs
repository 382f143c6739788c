//! Each format as three functions of a packed block: its weights as bytes, its scales, its minimums.
//!
//! A weight's value is `scale * byte - minimum`. A group is the 32 weights that meet one input block.

mod large_blocks;
mod small_blocks;

use std::marker::PhantomData;

pub(crate) use large_blocks::{Iq4Xs, Q4K, Q5K, Q6K};
pub(crate) use small_blocks::{Iq4Nl, Mxfp4, Q40, Q50, Q80};

use crate::input::INPUT_BLOCK;
use crate::isa::Isa;
use crate::layout::{Format, HALF, TILE_ROWS, WORD};

/// What a format's weight bytes hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Bytes {
    Below16,
    /// Five bits that stand 16 above the weight.
    Above16,
    /// Six bits that stand 32 above the weight, with a scale for each half of a group.
    Above32,
    /// Any signed byte, after [`Isa::prepare_signed`].
    Signed,
}

/// A vector's worth of rows in one packed block.
#[derive(Clone, Copy)]
pub(crate) struct Block<I> {
    isa: I,
    start: *const u8,
    first_row: usize,
}

impl<I: Isa> Block<I> {
    /// # Safety
    /// `start` must point at a whole packed block of the format that will read it, and the rows from
    /// `first_row` must lie within its tile.
    #[inline(always)]
    pub(crate) unsafe fn new(isa: I, start: *const u8, first_row: usize) -> Self {
        Self { isa, start, first_row }
    }

    /// The word at `index`, after `short_bytes` of each row's short fields.
    #[inline(always)]
    fn word(self, short_bytes: usize, index: usize) -> I::Int {
        // SAFETY: `new` vouches for the block, and each format below indexes only its own fields.
        unsafe { self.isa.load(self.start.add(short_bytes * TILE_ROWS + index * WORD + 4 * self.first_row)) }
    }

    #[inline(always)]
    fn half(self, index: usize) -> I::Float {
        // SAFETY: as in `word`.
        unsafe { self.isa.load_f16(self.start.add(index * HALF + 2 * self.first_row)) }
    }

    /// The bits of the second 16-bit field.
    #[inline(always)]
    fn second_half_bits(self) -> I::Int {
        // SAFETY: as in `word`.
        unsafe { self.isa.load_u16(self.start.add(HALF + 2 * self.first_row)) }
    }

    /// The bits of an 8-bit field that begins the block, sign-extended.
    #[inline(always)]
    fn byte_bits(self) -> I::Int {
        // SAFETY: as in `word`.
        unsafe { self.isa.load_i8(self.start.add(self.first_row)) }
    }

    /// The nibbles of `step`, where a group's four words hold its first half low and its second half high.
    #[inline(always)]
    fn nibbles(self, short_bytes: usize, first_word: usize, step: usize) -> I::Int {
        self.bits(self.word(short_bytes, first_word + step % 4), 4 * (step / 4), 0, LOW_NIBBLES)
    }

    /// Moves bit `from` of every lane to bit `to`, and keeps the bits of `mask`.
    #[inline(always)]
    fn bits(self, word: I::Int, from: usize, to: usize, mask: i32) -> I::Int {
        let (isa, distance) = (self.isa, small(from) - small(to));
        let moved =
            if distance >= 0 { isa.shift_right(word, distance) } else { isa.shift_left(word, -distance) };
        isa.and(moved, isa.splat(mask))
    }
}

#[inline(always)]
fn small(bit: usize) -> i32 {
    i32::from(bit.to_le_bytes()[0])
}

const LOW_NIBBLES: i32 = 0x0f0f_0f0f;
const FIFTH_BITS: i32 = 0x1010_1010;

pub(crate) trait Weights {
    const BYTES: Bytes;
    const FORMAT: Format;
    const HAS_MINIMUM: bool = false;
    /// The groups in a block.
    const GROUPS: usize = Self::FORMAT.block_weights() / INPUT_BLOCK;
    /// The size of a packed block.
    const BLOCK_BYTES: usize = Self::FORMAT.block_bytes() * TILE_ROWS;

    /// Four weights of each row: the word at `step`, of a group's eight.
    fn word<I: Isa>(block: Block<I>, group: usize, step: usize) -> I::Int;
    /// `half` of the group matters only for [`Bytes::Above32`].
    fn scale<I: Isa>(block: Block<I>, group: usize, half: usize) -> I::Float;
    #[inline(always)]
    fn minimum<I: Isa>(block: Block<I>, _group: usize) -> I::Float {
        block.isa.splat_float(0.0)
    }
}

/// The weight that each nibble stands for in the IQ4 formats.
const NON_LINEAR: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

#[inline(always)]
fn non_linear<I: Isa>(isa: I, nibbles: I::Int) -> I::Int {
    isa.look_up(isa.prepare_signed(isa.table(NON_LINEAR)), nibbles)
}

/// One group of `W` with its three functions already worked out, for reuse by many inputs: eight words,
/// the scale, and then the minimum or the second half's scale.
pub(crate) struct Unpacked<W>(PhantomData<W>);

pub(crate) const UNPACKED_WORDS: usize = 10;

impl<W: Weights> Unpacked<W> {
    /// Writes `group` of `block` to the same rows of the unpacked group at `target`.
    ///
    /// # Safety
    /// `target` must be writable for [`Self::BLOCK_BYTES`].
    #[inline(always)]
    pub(crate) unsafe fn write<I: Isa>(block: Block<I>, group: usize, target: *mut u8) {
        let last = if W::HAS_MINIMUM { W::minimum(block, group) } else { W::scale(block, group, 1) };
        // SAFETY: the ten words are the `BLOCK_BYTES` that the caller vouches for, and the rows are in the tile.
        unsafe {
            let target = target.add(4 * block.first_row);
            for step in 0..8 {
                target.add(step * WORD).cast::<I::Int>().write_unaligned(W::word(block, group, step));
            }
            target.add(8 * WORD).cast::<I::Float>().write_unaligned(W::scale(block, group, 0));
            target.add(9 * WORD).cast::<I::Float>().write_unaligned(last);
        }
    }
}

impl<W: Weights> Weights for Unpacked<W> {
    const BYTES: Bytes = W::BYTES;
    const FORMAT: Format = W::FORMAT;
    const HAS_MINIMUM: bool = W::HAS_MINIMUM;
    const GROUPS: usize = 1;
    const BLOCK_BYTES: usize = UNPACKED_WORDS * WORD;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, _: usize, step: usize) -> I::Int {
        block.word(0, step)
    }

    #[inline(always)]
    fn scale<I: Isa>(block: Block<I>, _: usize, half: usize) -> I::Float {
        block.isa.bits_as_float(block.word(0, if W::BYTES == Bytes::Above32 { 8 + half } else { 8 }))
    }

    #[inline(always)]
    fn minimum<I: Isa>(block: Block<I>, _: usize) -> I::Float {
        block.isa.bits_as_float(block.word(0, 9))
    }
}
