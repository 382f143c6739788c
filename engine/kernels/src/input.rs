//! The 8-bit form of a product's input, shared by every weight format.

use std::arch::x86_64::*;
use std::mem::transmute;

use crate::formats::Bytes;
use crate::isa::{Isa, Kernels, with_isa};

/// How many inputs share a scale.
pub const INPUT_BLOCK: usize = 32;

/// Only the kernels that quantized a block can read it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct InputBlock {
    /// Four values to a word, each in -127..=127.
    pub(crate) words: [i32; 8],
    pub(crate) scale: f32,
    /// The sum of the values times the scale, which a format's minimum multiplies.
    pub(crate) sum: f32,
    /// What an accumulator starts from to cancel the offset of unsigned weights: for each half of
    /// [`Bytes::Above32`], for [`Bytes::Above16`], and for [`Bytes::Signed`].
    pub(crate) starts: [i32; 4],
}

impl InputBlock {
    #[inline(always)]
    pub(crate) fn start(&self, bytes: Bytes, half: usize) -> i32 {
        match bytes {
            Bytes::Below16 => 0,
            Bytes::Above32 => self.starts[half],
            Bytes::Above16 => self.starts[2],
            Bytes::Signed => self.starts[3],
        }
    }
}

impl Kernels {
    /// Quantizes whole blocks of inputs.
    pub fn quantize(self, values: &[f32], blocks: &mut [InputBlock]) {
        with_isa!(self, isa => quantize(isa, values, blocks));
    }
}

pub(crate) fn quantize<I: Isa>(_: I, values: &[f32], blocks: &mut [InputBlock]) {
    // SAFETY: every instruction set's `detect` requires AVX2.
    unsafe { quantize_in_avx2::<I>(values, blocks) }
}

/// Below this, 127 divided by the largest value could overflow.
const SMALLEST_PEAK: f32 = 1e-30;

#[target_feature(enable = "avx2")]
fn quantize_in_avx2<I: Isa>(values: &[f32], blocks: &mut [InputBlock]) {
    assert_eq!(values.len(), blocks.len() * INPUT_BLOCK);
    for (values, block) in values.as_chunks::<INPUT_BLOCK>().0.iter().zip(blocks) {
        // SAFETY: both types are 32 floats, and any bits are valid in either.
        let [a, b, c, d] = unsafe { transmute::<[f32; 32], [__m256; 4]>(*values) };
        let magnitude = |vector| _mm256_andnot_ps(_mm256_set1_ps(-0.0), vector);
        let peak = largest(_mm256_max_ps(
            _mm256_max_ps(magnitude(a), magnitude(b)),
            _mm256_max_ps(magnitude(c), magnitude(d)),
        ));
        let inverse = _mm256_set1_ps(if peak > SMALLEST_PEAK { 127.0 / peak } else { 0.0 });
        let round = |vector| _mm256_cvtps_epi32(_mm256_mul_ps(vector, inverse));
        let shuffled = _mm256_packs_epi16(
            _mm256_packs_epi32(round(a), round(b)),
            _mm256_packs_epi32(round(c), round(d)),
        );
        let bytes = _mm256_permutevar8x32_epi32(shuffled, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));

        // For each half of the block: the sum of its words' first two bytes, and of their last two.
        let pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
        let pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32::<0b01_00_11_10>(pairs));
        let pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32::<0b10_11_00_01>(pairs));
        // SAFETY: all three types are 32 bytes of integers.
        let (words, pairs) =
            unsafe { (transmute::<__m256i, [i32; 8]>(bytes), transmute::<__m256i, [i16; 16]>(pairs)) };
        let sums = [[pairs[0], pairs[1]], [pairs[8], pairs[9]]];
        let scale = peak / 127.0;
        let sum = scale * f32::from(sums.as_flattened().iter().sum::<i16>());
        *block = InputBlock { words, scale, sum, starts: I::starts(sums) };
    }
}

#[target_feature(enable = "avx2")]
fn largest(vector: __m256) -> f32 {
    let four = _mm_max_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps::<1>(vector));
    let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
}
