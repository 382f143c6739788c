//! AVX2. `vpmaddubsw` sums into 16 bits, so each range of weights has its own way to stay within them.

use std::arch::x86_64::*;

use super::{Isa, Kernel, register_operations};
use crate::formats::Bytes;
use crate::input::InputBlock;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

impl Isa for Avx2 {
    type Int = __m256i;
    type Float = __m256;
    const LANES: usize = 8;
    const PANEL_INPUTS: usize = 4;

    #[inline(always)]
    fn run(self, kernel: impl Kernel<Self>) {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled(isa: Avx2, kernel: impl Kernel<Avx2>) {
            kernel.run(isa);
        }
        // SAFETY: `self` proves the three features.
        unsafe { enabled(self, kernel) }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const u8) -> __m256i {
        // SAFETY: `self` proves AVX2, and the caller vouches for 32 bytes.
        unsafe { _mm256_loadu_si256(from.cast()) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u8) -> __m256 {
        // SAFETY: `self` proves F16C, and the caller vouches for 16 bytes.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
    }

    /// Centred 6-bit weights wrap on the way, but four words of them end within 16 bits.
    fn starts(sums: [[i16; 2]; 2]) -> [i32; 3] {
        let start = |[low, high]: [i16; 2]| (i32::from(-32 * low) & 0xffff) | (i32::from(-32 * high) << 16);
        [start(sums[0]), start(sums[1]), 0]
    }

    #[inline(always)]
    fn dot_steps(bytes: Bytes) -> usize {
        match bytes {
            Bytes::Below16 | Bytes::Signed => 8,
            Bytes::Below32 | Bytes::Above32 => 4,
        }
    }

    #[inline(always)]
    fn prepare_signed(self, weights: __m256i) -> __m256i {
        weights
    }

    #[inline(always)]
    fn dot_start(self, bytes: Bytes, input: &InputBlock, run: usize) -> __m256i {
        self.splat(if bytes == Bytes::Above32 { input.starts[run] } else { 0 })
    }

    register_operations! {
        fn splat(value: i32) -> __m256i { _mm256_set1_epi32(value) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn shift_left(a: __m256i, bits: i32) -> __m256i { _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn shift_right(a: __m256i, bits: i32) -> __m256i { _mm256_srl_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn shift_right_signed(a: __m256i, bits: i32) -> __m256i { _mm256_sra_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn to_float(a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
        fn bits_as_float(a: __m256i) -> __m256 { _mm256_castsi256_ps(a) }
        fn splat_float(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn neg_mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fnmadd_ps(a, b, c) }

        fn dot_step(bytes: Bytes, sum: __m256i, weights: __m256i, inputs: __m256i) -> __m256i {
            if bytes == Bytes::Signed {
                // With the sign moved to the input, a pair is at most 2 * 128 * 127 and cannot saturate.
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights));
                _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
            } else {
                _mm256_add_epi16(sum, _mm256_maddubs_epi16(weights, inputs))
            }
        }

        fn dot_finish(bytes: Bytes, sum: __m256i) -> __m256i {
            if bytes == Bytes::Signed { sum } else { _mm256_madd_epi16(sum, _mm256_set1_epi16(1)) }
        }
    }
}
