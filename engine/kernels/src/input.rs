//! The 8-bit form of a product's input. It has one scale for each block of the weights that it will meet.

use std::arch::x86_64::*;
use std::mem::transmute;

use crate::isa::{Bytes, Isa, Kernels, halves, with_isa};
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
    /// In 16 bits each, the sums of the previous block's values and of this one's: what minimums multiply.
    pub(crate) last_two_sums: i32,
    /// What an accumulator starts from to cancel the offset of unsigned weights: for each half of
    /// [`Bytes::Above32`], for [`Bytes::Above16`], and for wide bytes.
    pub(crate) starts: [i32; 4],
}

impl InputBlock {
    #[inline(always)]
    pub(crate) fn start<I: Isa>(&self, bytes: Bytes, half: usize) -> i32 {
        match bytes {
            Bytes::Below16 | Bytes::Below32 | Bytes::Magnitudes => 0,
            Bytes::Above32 => self.starts[half],
            Bytes::Above16 => self.starts[2],
            // Their signs move to the inputs, so they have no offset.
            Bytes::Signed if I::PAIRS_SATURATE => 0,
            Bytes::Above128 | Bytes::Signed => self.starts[3],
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
}

impl Rounding {
    fn of<I: Isa>(_: I, format: Format) -> Self {
        let by_pairs = I::PAIRS_SATURATE && matches!(format, Format::IQ4_NL | Format::IQ4_XS);
        Self { values: format.block_weights(), by_pairs }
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
    // SAFETY: every instruction set's `detect` requires AVX2.
    unsafe { quantize_in_avx2::<I>(values.as_chunks().0, blocks, Rounding::of(isa, format)) }
}

/// Below this, 127 divided by the largest value could overflow.
const SMALLEST_PEAK: f32 = 1e-30;

#[target_feature(enable = "avx2")]
fn quantize_in_avx2<I: Isa>(values: &[[f32; INPUT_BLOCK]], blocks: &mut [InputBlock], rounding: Rounding) {
    let blocks_per_scale = rounding.values / INPUT_BLOCK;
    // SAFETY: both types are 32 floats, and any bits are valid in either.
    let vectors = |values: &[f32; INPUT_BLOCK]| unsafe { transmute::<[f32; 32], [__m256; 4]>(*values) };
    for (values, blocks) in values.chunks(blocks_per_scale).zip(blocks.chunks_mut(blocks_per_scale)) {
        let mut peaks = _mm256_setzero_ps();
        for values in values {
            let [a, b, c, d] = vectors(values);
            let magnitude = |vector| _mm256_andnot_ps(_mm256_set1_ps(-0.0), vector);
            let (ab, cd) =
                (_mm256_max_ps(magnitude(a), magnitude(b)), _mm256_max_ps(magnitude(c), magnitude(d)));
            peaks = _mm256_max_ps(peaks, _mm256_max_ps(ab, cd));
            if rounding.by_pairs {
                let pairs = _mm256_max_ps(magnitude(_mm256_hadd_ps(a, b)), magnitude(_mm256_hadd_ps(c, d)));
                peaks = _mm256_max_ps(peaks, _mm256_mul_ps(pairs, _mm256_set1_ps(127.0 / LARGEST_PAIR)));
            }
        }
        let peak = largest(peaks);
        let (scale, inverse) =
            (peak / 127.0, _mm256_set1_ps(if peak > SMALLEST_PEAK { 127.0 / peak } else { 0.0 }));
        let mut last_sum = 0;
        for (values, block) in values.iter().zip(blocks) {
            let (words, sums) = round(vectors(values), inverse);
            let sum = sums.as_flattened().iter().sum();
            let last_two_sums = halves([std::mem::replace(&mut last_sum, sum), sum]);
            *block = InputBlock { words, scale, last_two_sums, starts: I::starts(sums) };
        }
    }
}

/// The values as bytes; and for each half of them, the sums of its words' first two bytes and of their last two.
#[target_feature(enable = "avx2")]
#[inline]
fn round([a, b, c, d]: [__m256; 4], inverse: __m256) -> ([i32; 8], [[i16; 2]; 2]) {
    let round = |vector| _mm256_cvtps_epi32(_mm256_mul_ps(vector, inverse));
    let shuffled =
        _mm256_packs_epi16(_mm256_packs_epi32(round(a), round(b)), _mm256_packs_epi32(round(c), round(d)));
    let bytes = _mm256_permutevar8x32_epi32(shuffled, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    let pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
    let pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32::<0b01_00_11_10>(pairs));
    let pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32::<0b10_11_00_01>(pairs));
    // SAFETY: all three types are 32 bytes of integers.
    let (words, pairs) =
        unsafe { (transmute::<__m256i, [i32; 8]>(bytes), transmute::<__m256i, [i16; 16]>(pairs)) };
    (words, [[pairs[0], pairs[1]], [pairs[8], pairs[9]]])
}

#[target_feature(enable = "avx2")]
fn largest(vector: __m256) -> f32 {
    let four = _mm_max_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps::<1>(vector));
    let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
}
