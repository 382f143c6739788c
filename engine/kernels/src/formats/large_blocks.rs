//! The formats whose blocks have 256 weights.

use super::{Block, Bytes, FIFTH_BITS, LOW_NIBBLES, Weights, non_linear, small};
use crate::isa::Isa;
use crate::layout::Format;

/// A 6-bit scale (`which` = 0) or minimum (1) of Q4_K and Q5_K, times the block's factor for it.
#[inline(always)]
fn six_bit_factor<I: Isa>(block: Block<I>, which: usize, group: usize) -> I::Float {
    let (isa, byte) = (block.isa, 8 * (group % 4));
    let own = block.word(4, which);
    let value = if group < 4 {
        block.bits(own, byte, 0, 63)
    } else {
        isa.or(block.bits(block.word(4, 2), byte + 4 * which, 0, 15), block.bits(own, byte + 6, 4, 48))
    };
    isa.mul(isa.to_float(value), block.half(which))
}

pub(crate) struct Q4K;

impl Weights for Q4K {
    const BYTES: Bytes = Bytes::Below16;
    const HAS_MINIMUM: bool = true;
    const FORMAT: Format = Format::Q4_K;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, group: usize, step: usize) -> I::Int {
        block.bits(block.word(4, 3 + 8 * (group / 2) + step), 4 * (group % 2), 0, LOW_NIBBLES)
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
    const BYTES: Bytes = Bytes::Above16;
    const HAS_MINIMUM: bool = true;
    const FORMAT: Format = Format::Q5_K;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, group: usize, step: usize) -> I::Int {
        let low = block.bits(block.word(4, 11 + 8 * (group / 2) + step), 4 * (group % 2), 0, LOW_NIBBLES);
        block.isa.or(low, block.bits(block.word(4, 3 + step), group, 4, FIFTH_BITS))
    }

    #[inline(always)]
    fn scale<I: Isa>(block: Block<I>, group: usize, _: usize) -> I::Float {
        six_bit_factor(block, 0, group)
    }

    /// The format's bytes have no offset, so the one that we take off them goes back here.
    #[inline(always)]
    fn minimum<I: Isa>(block: Block<I>, group: usize) -> I::Float {
        let isa = block.isa;
        isa.neg_mul_add(Self::scale(block, group, 0), isa.splat_float(16.0), six_bit_factor(block, 1, group))
    }
}

pub(crate) struct Q6K;

impl Weights for Q6K {
    const BYTES: Bytes = Bytes::Above32;
    const FORMAT: Format = Format::Q6_K;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, group: usize, step: usize) -> I::Int {
        let (side, quarter) = (group / 4, group % 4);
        let low = block.word(2, 16 * side + 8 * (quarter % 2) + step);
        let high = block.word(2, 32 + 8 * side + step);
        block.isa.or(
            block.bits(low, 4 * (quarter / 2), 0, LOW_NIBBLES),
            block.bits(high, 2 * quarter, 4, 0x3030_3030),
        )
    }

    #[inline(always)]
    fn scale<I: Isa>(block: Block<I>, group: usize, half: usize) -> I::Float {
        let (isa, index) = (block.isa, 2 * group + half);
        let on_top = isa.shift_left(block.word(2, 48 + index / 4), small(24 - 8 * (index % 4)));
        isa.mul(isa.to_float(isa.shift_right_signed(on_top, 24)), block.half(0))
    }
}

pub(crate) struct Iq4Xs;

impl Weights for Iq4Xs {
    const BYTES: Bytes = Bytes::Signed;
    const FORMAT: Format = Format::IQ4_XS;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, group: usize, step: usize) -> I::Int {
        non_linear(block.isa, block.nibbles(4, 1 + 4 * group, step))
    }

    #[inline(always)]
    fn scale<I: Isa>(block: Block<I>, group: usize, _: usize) -> I::Float {
        let isa = block.isa;
        let six_bits = isa.or(
            block.bits(block.word(4, 0), 4 * group, 0, 15),
            block.bits(block.second_half_bits(), 2 * group, 4, 48),
        );
        isa.mul(isa.to_float(isa.add_int(six_bits, isa.splat(-32))), block.half(0))
    }
}
