//! Each format as three functions of a packed block: its weights as bytes, its scales, its minimums.
//!
//! A weight's value is `scale * byte - minimum`. A group is the 32 weights that meet one input block.

use std::marker::PhantomData;

use crate::input::INPUT_BLOCK;
use crate::isa::Isa;
use crate::layout::{Format, HALF, TILE_ROWS, WORD};

/// What a format's weight bytes hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Bytes {
    Below16,
    Below32,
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

    /// The word at `index`, in a block that begins with `halves` f16 values.
    #[inline(always)]
    fn word(self, halves: usize, index: usize) -> I::Int {
        // SAFETY: `new` vouches for the block, and each format below indexes only its own fields.
        unsafe { self.isa.load(self.start.add(halves * HALF + index * WORD + 4 * self.first_row)) }
    }

    #[inline(always)]
    fn half(self, index: usize) -> I::Float {
        // SAFETY: as in `word`.
        unsafe { self.isa.load_f16(self.start.add(index * HALF + 2 * self.first_row)) }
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

pub(crate) trait Weights {
    const BYTES: Bytes;
    const HAS_MINIMUM: bool;
    /// The groups in a block.
    const GROUPS: usize;
    /// The size of a packed block.
    const BLOCK_BYTES: usize;

    /// Four weights of each row: the word at `step`, of a group's eight.
    fn word<I: Isa>(block: Block<I>, group: usize, step: usize) -> I::Int;
    /// `half` of the group matters only for [`Bytes::Above32`].
    fn scale<I: Isa>(block: Block<I>, group: usize, half: usize) -> I::Float;
    #[inline(always)]
    fn minimum<I: Isa>(block: Block<I>, _group: usize) -> I::Float {
        block.isa.splat_float(0.0)
    }
}

const fn groups(format: Format) -> usize {
    format.block_weights() / INPUT_BLOCK
}

const fn packed_bytes(format: Format) -> usize {
    format.block_bytes() * TILE_ROWS
}

/// A 6-bit scale (`which` = 0) or minimum (1) of Q4_K and Q5_K, times the block's factor for it.
#[inline(always)]
fn six_bit_factor<I: Isa>(block: Block<I>, which: usize, group: usize) -> I::Float {
    let (isa, byte) = (block.isa, 8 * (group % 4));
    let own = block.word(2, which);
    let value = if group < 4 {
        block.bits(own, byte, 0, 63)
    } else {
        isa.or(block.bits(block.word(2, 2), byte + 4 * which, 0, 15), block.bits(own, byte + 6, 4, 48))
    };
    isa.mul(isa.to_float(value), block.half(which))
}

pub(crate) struct Q4K;

impl Weights for Q4K {
    const BYTES: Bytes = Bytes::Below16;
    const HAS_MINIMUM: bool = true;
    const GROUPS: usize = groups(Format::Q4_K);
    const BLOCK_BYTES: usize = packed_bytes(Format::Q4_K);

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, group: usize, step: usize) -> I::Int {
        block.bits(block.word(2, 3 + 8 * (group / 2) + step), 4 * (group % 2), 0, LOW_NIBBLES)
    }

    #[inline(always)]
    fn scale<I: Isa>(block: Block<I>, group: usize, _: usize) -> I::Float {
        six_bit_factor(block, 0, group)
    }

    #[inline(always)]
    fn minimum<I: Isa>(block: Block<I>, group: usize) -> I::Float {
        six_bit_factor(block, 1, group)
    }
}

pub(crate) struct Q5K;

impl Weights for Q5K {
    const BYTES: Bytes = Bytes::Below32;
    const HAS_MINIMUM: bool = true;
    const GROUPS: usize = groups(Format::Q5_K);
    const BLOCK_BYTES: usize = packed_bytes(Format::Q5_K);

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, group: usize, step: usize) -> I::Int {
        let low = block.bits(block.word(2, 11 + 8 * (group / 2) + step), 4 * (group % 2), 0, LOW_NIBBLES);
        block.isa.or(low, block.bits(block.word(2, 3 + step), group, 4, 0x1010_1010))
    }

    #[inline(always)]
    fn scale<I: Isa>(block: Block<I>, group: usize, _: usize) -> I::Float {
        six_bit_factor(block, 0, group)
    }

    #[inline(always)]
    fn minimum<I: Isa>(block: Block<I>, group: usize) -> I::Float {
        six_bit_factor(block, 1, group)
    }
}

pub(crate) struct Q6K;

impl Weights for Q6K {
    const BYTES: Bytes = Bytes::Above32;
    const HAS_MINIMUM: bool = false;
    const GROUPS: usize = groups(Format::Q6_K);
    const BLOCK_BYTES: usize = packed_bytes(Format::Q6_K);

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, group: usize, step: usize) -> I::Int {
        let (side, quarter) = (group / 4, group % 4);
        let low = block.word(1, 16 * side + 8 * (quarter % 2) + step);
        let high = block.word(1, 32 + 8 * side + step);
        block.isa.or(
            block.bits(low, 4 * (quarter / 2), 0, LOW_NIBBLES),
            block.bits(high, 2 * quarter, 4, 0x3030_3030),
        )
    }

    #[inline(always)]
    fn scale<I: Isa>(block: Block<I>, group: usize, half: usize) -> I::Float {
        let (isa, index) = (block.isa, 2 * group + half);
        let on_top = isa.shift_left(block.word(1, 48 + index / 4), small(24 - 8 * (index % 4)));
        isa.mul(isa.to_float(isa.shift_right_signed(on_top, 24)), block.half(0))
    }
}

pub(crate) struct Q80;

impl Weights for Q80 {
    const BYTES: Bytes = Bytes::Signed;
    const HAS_MINIMUM: bool = false;
    const GROUPS: usize = groups(Format::Q8_0);
    const BLOCK_BYTES: usize = packed_bytes(Format::Q8_0);

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, _: usize, step: usize) -> I::Int {
        block.isa.prepare_signed(block.word(1, step))
    }

    #[inline(always)]
    fn scale<I: Isa>(block: Block<I>, _: usize, _: usize) -> I::Float {
        block.half(0)
    }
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
