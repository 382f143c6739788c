//! Blocks with their functions already worked out, for reuse by many inputs.

use std::marker::PhantomData;

use super::{Block, Q80, Weights};
use crate::isa::{Bytes, Isa, unrolled};
use crate::layout::{Format, WORD};

pub(crate) trait Panel: Weights {
    type Packed: Weights;
    /// Up to this many passes over the packed weights cost less than writing a panel.
    const MOST_PASSES: usize;

    /// Where a word of a block's first row is, if the group's words follow each other.
    fn address<I: Isa>(_: Block<I>, _group: usize, _step: usize) -> *const u8 {
        unreachable!("the panel has other words between its weights")
    }

    /// Writes `group` of `block` to the same rows of the panel's block at `target`, and with the first group
    /// what they all share.
    ///
    /// # Safety
    /// `target` must be writable for [`Weights::BLOCK_BYTES`].
    unsafe fn write<I: Isa>(block: Block<I>, group: usize, target: *mut u8);
}

/// Where the rows of `block` are in the word at `index` from `target`.
#[inline(always)]
fn place<I: Isa>(block: Block<I>, target: *mut u8, index: usize) -> *mut I::Int {
    target.wrapping_add(index * WORD + 4 * block.first_row).cast()
}

/// Each group's eight words and its scales; then the factor; then any minimums' factor and their pairs.
pub(crate) struct Unpacked<W>(PhantomData<W>);

impl<W: Weights> Unpacked<W> {
    const SCALES: usize = if W::HALF_SCALES {
        2
    } else if W::GROUPS > 1 {
        1
    } else {
        0
    };
    const GROUP_WORDS: usize = 8 + Self::SCALES;
    const FACTOR: usize = W::GROUPS * Self::GROUP_WORDS;
}

impl<W: Weights> Panel for Unpacked<W> {
    type Packed = W;
    const MOST_PASSES: usize = if W::HAS_GRID { 1 } else { 2 };

    #[inline(always)]
    fn address<I: Isa>(block: Block<I>, group: usize, step: usize) -> *const u8 {
        block.start.wrapping_add((group * Self::GROUP_WORDS + step) * WORD)
    }

    #[inline(always)]
    unsafe fn write<I: Isa>(block: Block<I>, group: usize, target: *mut u8) {
        let (word, kept) = (|index| place(block, target, index), &mut block.isa.splat(0));
        // SAFETY: each word is among those that `BLOCK_BYTES` counts, and the rows are within the tile.
        unsafe {
            unrolled!(step in 8 => {
                word(group * Self::GROUP_WORDS + step).write_unaligned(W::word(block, group, step, kept));
            });
            unrolled!(half in Self::SCALES => {
                word(group * Self::GROUP_WORDS + 8 + half).write_unaligned(W::scale(block, group, half));
            });
            if group == 0 {
                word(Self::FACTOR).write_unaligned(block.isa.float_bits(W::factor(block)));
            }
            if group == 0 && W::MINIMUM_WORDS > 0 {
                word(Self::FACTOR + 1).write_unaligned(block.isa.float_bits(W::minimum_factor(block)));
                unrolled!(pair in W::MINIMUM_WORDS => {
                    word(Self::FACTOR + 2 + pair).write_unaligned(W::minimums(block, pair));
                });
            }
        }
    }
}

impl<W: Weights> Weights for Unpacked<W> {
    const BYTES: Bytes = W::BYTES;
    const FORMAT: Format = W::FORMAT;
    const HALF_SCALES: bool = W::HALF_SCALES;
    const FLOAT_SCALES: bool = W::FLOAT_SCALES;
    const MINIMUM_WORDS: usize = W::MINIMUM_WORDS;
    const BLOCK_BYTES: usize =
        (Self::FACTOR + if W::MINIMUM_WORDS > 0 { 2 + W::MINIMUM_WORDS } else { 1 }) * WORD;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, group: usize, step: usize, _: &mut I::Int) -> I::Int {
        block.word(0, group * Self::GROUP_WORDS + step)
    }

    #[inline(always)]
    fn scale<I: Isa>(block: Block<I>, group: usize, half: usize) -> I::Int {
        block.word(0, group * Self::GROUP_WORDS + 8 + if Self::SCALES == 2 { half } else { 0 })
    }

    #[inline(always)]
    fn factor<I: Isa>(block: Block<I>) -> I::Float {
        block.isa.bits_as_float(block.word(0, Self::FACTOR))
    }

    #[inline(always)]
    fn minimum_factor<I: Isa>(block: Block<I>) -> I::Float {
        block.isa.bits_as_float(block.word(0, Self::FACTOR + 1))
    }

    #[inline(always)]
    fn minimums<I: Isa>(block: Block<I>, pair: usize) -> I::Int {
        block.word(0, Self::FACTOR + 2 + pair)
    }
}

/// Q8_0 where pairs saturate: each word's magnitudes and then its signs; then the start and the factor.
///
/// An input that meets a negative weight is complemented, which any of the vector units can do, and not
/// negated, which only those that multiply can. That leaves it one short, and the start makes up for it.
pub(crate) struct SignsApart;

impl SignsApart {
    const START: usize = 16;
    const FACTOR: usize = 17;
}

impl Panel for SignsApart {
    type Packed = Q80;
    const MOST_PASSES: usize = 4;

    #[inline(always)]
    unsafe fn write<I: Isa>(block: Block<I>, group: usize, target: *mut u8) {
        let (isa, word) = (block.isa, |index| place(block, target, index));
        let mut start = isa.splat(0);
        // SAFETY: each word is among those that `BLOCK_BYTES` counts, and the rows are within the tile.
        unsafe {
            unrolled!(step in 8 => {
                let [magnitudes, signs] = isa.magnitudes_and_signs(Q80::word(block, group, step, &mut isa.splat(0)));
                word(2 * step).write_unaligned(magnitudes);
                word(2 * step + 1).write_unaligned(signs);
                start = isa.dot_step(Bytes::Below16, start, magnitudes, signs);
            });
            word(Self::START).write_unaligned(isa.add_pairs(isa.splat(0), start, isa.splat(-1)));
            word(Self::FACTOR).write_unaligned(isa.float_bits(Q80::factor(block)));
        }
    }
}

impl Weights for SignsApart {
    const BYTES: Bytes = Bytes::Magnitudes;
    const FORMAT: Format = Format::Q8_0;
    const BLOCK_BYTES: usize = (Self::FACTOR + 1) * WORD;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, _: usize, step: usize, _: &mut I::Int) -> I::Int {
        block.word(0, 2 * step)
    }

    #[inline(always)]
    fn signs<I: Isa>(block: Block<I>, step: usize) -> I::Int {
        block.word(0, 2 * step + 1)
    }

    #[inline(always)]
    fn start<I: Isa>(block: Block<I>) -> I::Int {
        block.word(0, Self::START)
    }

    #[inline(always)]
    fn factor<I: Isa>(block: Block<I>) -> I::Float {
        block.isa.bits_as_float(block.word(0, Self::FACTOR))
    }
}
