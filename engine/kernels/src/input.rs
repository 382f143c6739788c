//! The 8-bit form of a product's input. It has one scale for each block of the weights that it will meet.

use crate::isa::{Bytes, Isa, Kernel, Kernels, halves, with_isa};
use crate::layout::Format;

/// The inputs in an [`InputBlock`].
pub const INPUT_BLOCK: usize = 32;

/// Only the kernels that quantized a block can read it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct InputBlock {
    /// Four values to a word, each in -127..=127.
    pub(crate) words: [i32; 8],
    pub(crate) scale: f32,
    /// What minimums multiply, in 16 bits each: the sums of the previous block's values and of this one's, or
    /// [by halves](Rounding::by_halves) those of its own.
    pub(crate) last_two_sums: i32,
    /// What an accumulator starts from to cancel the offset of unsigned weights: for each half, for
    /// [`Bytes::Above16`], and for wide bytes.
    pub(crate) starts: [i32; 4],
}

impl InputBlock {
    #[inline(always)]
    pub(crate) fn start<I: Isa>(&self, bytes: Bytes, has_half_scales: bool, half: usize) -> i32 {
        match bytes {
            Bytes::Below16 | Bytes::Below32 | Bytes::Magnitudes => 0,
            Bytes::Above128 | Bytes::Signed if I::MULTIPLIES_SIGNED => 0,
            // Their signs move to the inputs, so they have no offset.
            Bytes::Signed if I::PAIRS_SATURATE => 0,
            _ if has_half_scales => self.starts[half],
            Bytes::Above16 => self.starts[2],
            _ => self.starts[3],
        }
    }
}

/// How inputs are rounded for a format. Formats with equal ones can share their inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rounding {
    /// How many values share a scale.
    pub values: usize,
    /// The scale also keeps the sum of each two neighbours within 135, which saves an instruction in
    /// four. It is about 1.3 times as coarse: nothing beside 4-bit weights, but too much beside Q8_0's.
    pub by_pairs: bool,
    /// A block's sums are of each half, and its halves' starts are for [`Bytes::Above128`] and not [`Bytes::Above32`].
    pub by_halves: bool,
}

impl Rounding {
    fn of<I: Isa>(_: I, format: Format) -> Self {
        use Format::{IQ2_S, IQ2_XS, IQ2_XXS, IQ3_XXS, IQ4_NL, IQ4_XS, Q2_K};
        Self {
            values: format.block_weights(),
            by_pairs: I::PAIRS_SATURATE
                && matches!(format, IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ4_NL | IQ4_XS),
            by_halves: matches!(format, Q2_K | IQ2_XS | IQ2_S),
        }
    }
}

/// Rounding can add one, and 135 times the largest of [`Bytes::Above128`] fits in 16 bits.
const LARGEST_PAIR: f32 = 134.0;

impl Kernels {
    pub fn rounding(self, format: Format) -> Rounding {
        with_isa!(self, isa => Rounding::of(isa, format))
    }

    /// Quantizes inputs for weights in `format`, in whole blocks of it.
    pub fn quantize(self, format: Format, values: &[f32], blocks: &mut [InputBlock]) {
        with_isa!(self, isa => quantize(isa, format, values, blocks));
    }
}

pub(crate) fn quantize<I: Isa>(isa: I, format: Format, values: &[f32], blocks: &mut [InputBlock]) {
    assert!(
        values.len() == blocks.len() * INPUT_BLOCK && values.len().is_multiple_of(format.block_weights())
    );
    isa.run(Quantize { values: values.as_chunks().0, blocks, rounding: Rounding::of(isa, format) });
}

/// Below this, 127 divided by the largest value could overflow.
const SMALLEST_PEAK: f32 = 1e-30;

struct Quantize<'a> {
    values: &'a [[f32; INPUT_BLOCK]],
    blocks: &'a mut [InputBlock],
    rounding: Rounding,
}

impl<I: Isa> Kernel<I> for Quantize<'_> {
    #[inline(always)]
    fn run(self, isa: I) {
        let Self { values, blocks, rounding } = self;
        let blocks_per_scale = rounding.values / INPUT_BLOCK;
        for (values, blocks) in values.chunks(blocks_per_scale).zip(blocks.chunks_mut(blocks_per_scale)) {
            let peak = isa.peak(values, rounding.by_pairs.then_some(127.0 / LARGEST_PAIR));
            let (scale, inverse) = (peak / 127.0, if peak > SMALLEST_PEAK { 127.0 / peak } else { 0.0 });
            let mut last_sum = 0;
            for (values, block) in values.iter().zip(blocks) {
                let (words, sums) = isa.round(values, inverse);
                let [first, second] = [sums[0][0] + sums[0][1], sums[1][0] + sums[1][1]];
                let (last_two_sums, starts) = if rounding.by_halves {
                    ([first, second], [-128 * i32::from(first), -128 * i32::from(second), 0, 0])
                } else {
                    ([std::mem::replace(&mut last_sum, first + second), first + second], I::starts(sums))
                };
                *block = InputBlock { words, scale, last_two_sums: halves(last_two_sums), starts };
            }
        }
    }
}
