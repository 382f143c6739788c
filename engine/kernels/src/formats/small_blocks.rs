//! The formats whose blocks have 32 weights.

use super::{Block, FIFTH_BITS, Weights, non_linear};
use crate::isa::{Bytes, Isa};
use crate::layout::Format;

pub(crate) struct Q40;

impl Weights for Q40 {
    const BYTES: Bytes = Bytes::Above16;
    const FORMAT: Format = Format::Q4_0;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, _: usize, step: usize) -> I::Int {
        // A nibble stands 8 above its weight.
        block.isa.add_int(block.nibbles(2, 0, step), block.isa.splat(0x0808_0808))
    }
}

pub(crate) struct Q50;

impl Weights for Q50 {
    const BYTES: Bytes = Bytes::Above16;
    const FORMAT: Format = Format::Q5_0;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, _: usize, step: usize) -> I::Int {
        let isa = block.isa;
        // The multiplication copies four neighbouring bits to the fifth bit of each byte, among other places.
        let spread = isa.mul_int(block.bits(block.word(2, 0), 4 * step, 0, 15), isa.splat(0x0204_0810));
        isa.or(block.nibbles(2, 1, step), isa.and(spread, isa.splat(FIFTH_BITS)))
    }
}

pub(crate) struct Q80;

impl Weights for Q80 {
    const BYTES: Bytes = Bytes::Signed;
    const FORMAT: Format = Format::Q8_0;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, _: usize, step: usize) -> I::Int {
        block.isa.prepare_signed(block.word(2, step))
    }
}

pub(crate) struct Iq4Nl;

impl Weights for Iq4Nl {
    const BYTES: Bytes = Bytes::Above128;
    const FORMAT: Format = Format::IQ4_NL;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, _: usize, step: usize) -> I::Int {
        non_linear(block.isa, block.nibbles(2, 0, step))
    }
}

pub(crate) struct Mxfp4;

impl Weights for Mxfp4 {
    const BYTES: Bytes = Bytes::Above16;
    const FORMAT: Format = Format::MXFP4;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, _: usize, step: usize) -> I::Int {
        /// Twice each 4-bit float, plus 16.
        const VALUES: [i8; 16] = [16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4];
        block.isa.look_up(block.isa.table(VALUES), block.nibbles(1, 0, step))
    }

    #[inline(always)]
    fn factor<I: Isa>(block: Block<I>) -> I::Float {
        // The byte is a float's exponent. Zero, which means 2^-127, is read as nothing.
        let isa = block.isa;
        isa.mul(isa.bits_as_float(block.bits(block.byte_bits(), 0, 23, 0x7f80_0000)), isa.splat_float(0.5))
    }
}
