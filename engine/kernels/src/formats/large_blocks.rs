//! The formats whose blocks have 256 weights, with integer scales under one factor.

use super::{Block, FIFTH_BITS, LOW_NIBBLES, Weights, non_linear};
use crate::isa::{Bytes, Isa};
use crate::layout::{Format, Order};

/// Four of the 6-bit scales (`which` = 0) or minimums (1) of Q4_K and Q5_K: those that include `group`'s.
#[inline(always)]
fn six_bit_bytes<I: Isa>(block: Block<I>, which: usize, group: usize) -> I::Int {
    let own = block.word(4, which);
    if group < 4 {
        block.bits(own, 0, 0, 0x3f3f_3f3f)
    } else {
        block
            .isa
            .or(block.bits(block.word(4, 2), 4 * which, 0, LOW_NIBBLES), block.bits(own, 6, 4, 0x3030_3030))
    }
}

/// The four weights at `step` of `group`. `high_bits` are those that they have above their nibbles.
#[inline(always)]
fn joined<I: Isa>(block: Block<I>, format: Format, [group, step]: [usize; 2], high_bits: i32) -> I::Int {
    let ([low, high], short_bytes) = (Order::Packed.weights(format, group, step), format.short_bytes());
    let nibbles = block.bits(block.word(short_bytes, low.word), low.shift, 0, LOW_NIBBLES);
    if high_bits == 0 {
        return nibbles;
    }
    block.isa.or(nibbles, block.bits(block.word(short_bytes, high.word), high.shift, 4, high_bits))
}

pub(crate) struct Q2K;

impl Q2K {
    /// The scales (`which` = 0) or minimums (1) of both halves of `group` and of its neighbour.
    #[inline(always)]
    fn four_bit_bytes<I: Isa>(block: Block<I>, which: usize, group: usize) -> I::Int {
        block.bits(block.word(4, Order::Packed.scales(Self::FORMAT, group / 2)), 4 * which, 0, LOW_NIBBLES)
    }
}

impl Weights for Q2K {
    const BYTES: Bytes = Bytes::Below16;
    const FORMAT: Format = Format::Q2_K;
    const HALF_SCALES: bool = true;
    const MINIMUM_WORDS: usize = 8;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, group: usize, step: usize, _: &mut I::Int) -> I::Int {
        let [place, _] = Order::Packed.weights(Self::FORMAT, group, step);
        block.bits(block.word(4, place.word), place.shift, 0, 0x0303_0303)
    }

    #[inline(always)]
    fn scale<I: Isa>(block: Block<I>, group: usize, half: usize) -> I::Int {
        block.isa.scale_of_byte(Self::four_bit_bytes(block, 0, group), 2 * (group % 2) + half, false)
    }

    #[inline(always)]
    fn minimums<I: Isa>(block: Block<I>, group: usize) -> I::Int {
        let first = 2 * (group % 2);
        block
            .isa
            .pick_bytes(Self::four_bit_bytes(block, 1, group), [Some(first), None, Some(first + 1), None])
    }
}

/// Its three bits stand 4 above the weight. Read as the top three of six, they stand 32 above eight times it.
pub(crate) struct Q3K;

impl Weights for Q3K {
    const BYTES: Bytes = Bytes::Above32;
    const FORMAT: Format = Format::Q3_K;
    const HALF_SCALES: bool = true;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, group: usize, step: usize, _: &mut I::Int) -> I::Int {
        let [low, high] = Order::Packed.weights(Self::FORMAT, group, step);
        if low.word == high.word {
            return block.bits(block.word(2, low.word), low.shift, 3, 0x3838_3838);
        }
        block.isa.or(
            block.bits(block.word(2, low.word), low.shift, 3, 0x1818_1818),
            block.bits(block.word(2, high.word), high.shift, 5, 0x2020_2020),
        )
    }

    #[inline(always)]
    fn factor<I: Isa>(block: Block<I>) -> I::Float {
        block.isa.mul(block.half(0), block.isa.splat_float(0.125))
    }

    #[inline(always)]
    fn scale<I: Isa>(block: Block<I>, group: usize, half: usize) -> I::Int {
        let (isa, four) = (block.isa, group / 2);
        let six_bits = isa.or(
            block.bits(block.word(2, four % 2), 4 * (four / 2), 0, LOW_NIBBLES),
            block.bits(block.word(2, 2), 2 * four, 4, 0x3030_3030),
        );
        // Takes 32 from each byte, and borrows from none.
        let signed = isa.xor(isa.add_int(six_bits, isa.splat(0x6060_6060)), isa.splat(!0x7f7f_7f7f));
        isa.scale_of_byte(signed, 2 * (group % 2) + half, true)
    }
}

/// Q4_K, and Q5_K, which has a fifth bit for each weight.
pub(crate) struct WithMinimums<const FIVE_BITS: bool>;
pub(crate) type Q4K = WithMinimums<false>;
pub(crate) type Q5K = WithMinimums<true>;

impl<const FIVE_BITS: bool> Weights for WithMinimums<FIVE_BITS> {
    const BYTES: Bytes = if FIVE_BITS { Bytes::Below32 } else { Bytes::Below16 };
    const FORMAT: Format = if FIVE_BITS { Format::Q5_K } else { Format::Q4_K };
    const MINIMUM_WORDS: usize = 4;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, group: usize, step: usize, _: &mut I::Int) -> I::Int {
        joined(block, Self::FORMAT, [group, step], if FIVE_BITS { FIFTH_BITS } else { 0 })
    }

    #[inline(always)]
    fn scale<I: Isa>(block: Block<I>, group: usize, _: usize) -> I::Int {
        block.isa.scale_of_byte(six_bit_bytes(block, 0, group), group % 4, false)
    }

    #[inline(always)]
    fn minimums<I: Isa>(block: Block<I>, pair: usize) -> I::Int {
        let first = 2 * pair % 4;
        block.isa.pick_bytes(six_bit_bytes(block, 1, 2 * pair), [Some(first), None, Some(first + 1), None])
    }
}

pub(crate) struct Q6K;

impl Weights for Q6K {
    const BYTES: Bytes = Bytes::Above32;
    const FORMAT: Format = Format::Q6_K;
    const HALF_SCALES: bool = true;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, group: usize, step: usize, _: &mut I::Int) -> I::Int {
        joined(block, Self::FORMAT, [group, step], 0x3030_3030)
    }

    #[inline(always)]
    fn scale<I: Isa>(block: Block<I>, group: usize, half: usize) -> I::Int {
        let index = 2 * group + half;
        block.isa.scale_of_byte(block.word(2, Order::Packed.scales(Self::FORMAT, index / 4)), index % 4, true)
    }
}

pub(crate) struct Iq4Xs;

impl Weights for Iq4Xs {
    const BYTES: Bytes = Bytes::Above128;
    const FORMAT: Format = Format::IQ4_XS;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, group: usize, step: usize, _: &mut I::Int) -> I::Int {
        non_linear(block.isa, block.nibbles(4, 1 + 4 * group, step))
    }

    #[inline(always)]
    fn scale<I: Isa>(block: Block<I>, group: usize, _: usize) -> I::Int {
        let isa = block.isa;
        let six_bits = isa.or(
            block.bits(block.word(4, 0), 4 * group, 0, 15),
            block.bits(block.second_half_bits(), 2 * group, 4, 48),
        );
        isa.scale_of_byte(isa.add_int(six_bits, isa.splat(-32)), 0, true)
    }
}
