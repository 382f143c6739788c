//! The formats whose blocks have 32 or 64 weights.

use super::{Block, FIFTH_BITS, LOW_NIBBLES, Weights, non_linear};
use crate::isa::{Bytes, Isa, halves};
use crate::layout::Format;

pub(crate) struct Q40;

impl Weights for Q40 {
    const BYTES: Bytes = Bytes::Above16;
    const FORMAT: Format = Format::Q4_0;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, _: usize, step: usize, _: &mut I::Int) -> I::Int {
        // A nibble stands 8 above its weight.
        block.isa.add_int(block.nibbles(2, 0, step), block.isa.splat(0x0808_0808))
    }
}

pub(crate) struct Q50;

impl Weights for Q50 {
    const BYTES: Bytes = Bytes::Above16;
    const FORMAT: Format = Format::Q5_0;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, _: usize, step: usize, _: &mut I::Int) -> I::Int {
        five_bits(block, 2, step)
    }
}

#[inline(always)]
fn five_bits<I: Isa>(block: Block<I>, short_bytes: usize, step: usize) -> I::Int {
    let isa = block.isa;
    // The multiplication copies four neighbouring bits to the fifth bit of each byte, among other places.
    let spread = isa.mul_int(block.bits(block.word(short_bytes, 0), 4 * step, 0, 15), isa.splat(0x0204_0810));
    isa.or(block.nibbles(short_bytes, 1, step), isa.and(spread, isa.splat(FIFTH_BITS)))
}

/// Q4_1, and Q5_1, which has a fifth bit for each weight. Both add their second float to every weight.
pub(crate) struct WithOffset<const FIVE_BITS: bool>;
pub(crate) type Q41 = WithOffset<false>;
pub(crate) type Q51 = WithOffset<true>;

impl<const FIVE_BITS: bool> Weights for WithOffset<FIVE_BITS> {
    const BYTES: Bytes = if FIVE_BITS { Bytes::Below32 } else { Bytes::Below16 };
    const FORMAT: Format = if FIVE_BITS { Format::Q5_1 } else { Format::Q4_1 };
    const MINIMUM_WORDS: usize = 1;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, _: usize, step: usize, _: &mut I::Int) -> I::Int {
        if FIVE_BITS { five_bits(block, 4, step) } else { block.nibbles(4, 0, step) }
    }

    #[inline(always)]
    fn minimums<I: Isa>(block: Block<I>, _: usize) -> I::Int {
        block.isa.splat(halves([0, -1]))
    }
}

pub(crate) struct Q80;

impl Weights for Q80 {
    const BYTES: Bytes = Bytes::Signed;
    const FORMAT: Format = Format::Q8_0;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, _: usize, step: usize, _: &mut I::Int) -> I::Int {
        block.isa.prepare_signed(block.word(2, step))
    }
}

pub(crate) struct Iq4Nl;

impl Weights for Iq4Nl {
    const BYTES: Bytes = Bytes::Above128;
    const FORMAT: Format = Format::IQ4_NL;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, _: usize, step: usize, _: &mut I::Int) -> I::Int {
        non_linear(block.isa, block.nibbles(2, 0, step))
    }
}

/// Twice each 4-bit float, plus `ABOVE`.
#[inline(always)]
fn doubled_floats<I: Isa, const ABOVE: u8>(isa: I, nibbles: I::Int) -> I::Int {
    isa.look_up(isa.table(const { super::signed_table(ABOVE, &[0, 1, 2, 3, 4, 6, 8, 12]) }), nibbles)
}

pub(crate) struct Mxfp4;

impl Weights for Mxfp4 {
    const BYTES: Bytes = Bytes::Above16;
    const FORMAT: Format = Format::MXFP4;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, _: usize, step: usize, _: &mut I::Int) -> I::Int {
        doubled_floats::<I, 16>(block.isa, block.nibbles(1, 0, step))
    }

    #[inline(always)]
    fn factor<I: Isa>(block: Block<I>) -> I::Float {
        // The byte is a float's exponent. Zero, which means 2^-127, is read as nothing.
        let isa = block.isa;
        isa.mul(isa.bits_as_float(block.bits(block.byte_bits(), 0, 23, 0x7f80_0000)), isa.splat_float(0.5))
    }
}

pub(crate) struct Nvfp4;

impl Weights for Nvfp4 {
    const BYTES: Bytes = Bytes::Above32;
    const FORMAT: Format = Format::NVFP4;
    const HALF_SCALES: bool = true;
    const FLOAT_SCALES: bool = true;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, group: usize, step: usize, _: &mut I::Int) -> I::Int {
        // A half has two words: its first eight weights low in them, and its last eight high.
        let word = block.word(0, 1 + 4 * group + 2 * (step / 4) + step % 2);
        doubled_floats::<I, 32>(block.isa, block.bits(word, 4 * (step / 2 % 2), 0, LOW_NIBBLES))
    }

    #[inline(always)]
    fn factor<I: Isa>(block: Block<I>) -> I::Float {
        block.isa.splat_float(0.5)
    }

    /// From a float with four bits of exponent, biased by 7, and three of mantissa.
    #[inline(always)]
    fn scale<I: Isa>(block: Block<I>, group: usize, half: usize) -> I::Int {
        let isa = block.isa;
        let bits = block.bits(block.word(0, 0), 16 * group + 8 * half, 20, 0x7f << 20);
        let normal = isa.bits_as_float(isa.add_int(bits, isa.splat((127 - 7) << 23)));
        // This is the smaller only where the exponent is zero, and there the leading one is absent.
        let subnormal = isa.sub(isa.add(normal, normal), isa.splat_float(1.0 / 64.0));
        // The one code above 448 is not a number, and counts as zero.
        isa.float_bits(isa.where_greater(isa.splat_float(449.0), normal, isa.min(normal, subnormal)))
    }
}
