//! AVX2. `vpmaddubsw` sums into 16 bits, so each range of weights has its own way to stay within them.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use crate::isa::{Bytes, Isa, Kernel, gather_by_loads, halves, register_operations};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2 {
    gathers_fast: bool,
}

impl Bytes {
    /// Whether a few of their products overflow 16 bits.
    #[inline(always)]
    fn are_wide(self) -> bool {
        matches!(self, Self::Above128 | Self::Signed | Self::Magnitudes)
    }
}

impl Isa for Avx2 {
    type Int = __m256i;
    type Float = __m256;
    const NAME: &'static str = "avx2";
    const LANES: usize = 8;
    const PANEL_INPUTS: usize = 4;
    const FLOAT_INPUTS: usize = 3;
    const PAIRS_SATURATE: bool = true;

    fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        // VAES came with Zen 3, and the Intel CPUs that have it and need these kernels are newer than Downfall.
        present.then_some(Self { gathers_fast: is_x86_feature_detected!("vaes") })
    }

    #[inline(always)]
    fn run(self, kernel: impl Kernel<Self>) {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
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

    #[inline(always)]
    unsafe fn load_u16(self, from: *const u8) -> __m256i {
        // SAFETY: `self` proves AVX2, and the caller vouches for 16 bytes.
        unsafe { _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const u8) -> __m256i {
        // SAFETY: `self` proves AVX2, and the caller vouches for 8 bytes.
        unsafe { _mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())) }
    }

    /// On Zen 3 the instruction makes a product a third faster than eight loads do.
    #[inline(always)]
    unsafe fn gather(self, table: &[u32], indices: __m256i) -> __m256i {
        // SAFETY: `self` proves AVX2, and the caller vouches for the indices.
        unsafe {
            if self.gathers_fast {
                _mm256_i32gather_epi32::<4>(table.as_ptr().cast(), indices)
            } else {
                gather_by_loads::<Self>(table, indices)
            }
        }
    }

    /// The sums wrap on the way, but four words of centred 6-bit weights, or eight of 5-bit ones, end within 16 bits.
    #[inline(always)]
    fn starts([first, second]: [[i16; 2]; 2]) -> [i32; 4] {
        let start = |offset: i16, [low, high]: [i16; 2]| halves([-offset * low, -offset * high]);
        let whole = [first[0] + second[0], first[1] + second[1]];
        [start(32, first), start(32, second), start(16, whole), -128 * i32::from(whole[0] + whole[1])]
    }

    #[inline(always)]
    fn dot_steps(bytes: Bytes) -> usize {
        if bytes == Bytes::Below32 { 4 } else { 8 }
    }

    #[inline(always)]
    fn block_sum_as_float(self, block_sum: __m256i) -> __m256 {
        self.to_float(block_sum)
    }

    /// The scale in both halves of the lane.
    #[inline(always)]
    fn scale_of_byte(self, word: __m256i, byte: usize, signed: bool) -> __m256i {
        if !signed {
            return self.pick_bytes(word, [Some(byte), None, Some(byte), None]);
        }
        // SAFETY: `self` proves AVX2, and no memory is touched.
        unsafe { _mm256_srai_epi16::<8>(self.pick_bytes(word, [None, Some(byte), None, Some(byte)])) }
    }

    #[inline(always)]
    fn add_scaled(self, bytes: Bytes, block_sum: __m256i, sum: __m256i, scale: __m256i) -> __m256i {
        if bytes.are_wide() {
            self.add_int(block_sum, self.mul_int(sum, self.shift_right_signed(scale, 16)))
        } else {
            self.add_pairs(block_sum, sum, scale)
        }
    }

    #[inline(always)]
    fn prepare_signed(self, weights: __m256i) -> __m256i {
        weights
    }

    register_operations! {
        fn table(bytes: [i8; 16]) -> __m256i { _mm256_broadcastsi128_si256(transmute::<[i8; 16], __m128i>(bytes)) }
        fn look_up(table: __m256i, nibbles: __m256i) -> __m256i { _mm256_shuffle_epi8(table, nibbles) }
        fn add_int(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn mul_int(a: __m256i, b: __m256i) -> __m256i { _mm256_mullo_epi32(a, b) }
        fn pin(vector: __m256i) -> __m256i { pinned(vector) }
        fn splat(value: i32) -> __m256i { _mm256_set1_epi32(value) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn shift_left(a: __m256i, bits: i32) -> __m256i { _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn shift_right(a: __m256i, bits: i32) -> __m256i { _mm256_srl_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn shift_right_signed(a: __m256i, bits: i32) -> __m256i { _mm256_sra_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn to_float(a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
        fn bits_as_float(a: __m256i) -> __m256 { _mm256_castsi256_ps(a) }
        fn float_bits(a: __m256) -> __m256i { _mm256_castps_si256(a) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn splat_float(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn neg_mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fnmadd_ps(a, b, c) }

        fn peak(values: &[[f32; 32]], of_pairs: Option<f32>) -> f32 {
            let (mut peaks, magnitudes) = (_mm256_setzero_ps(), _mm256_castsi256_ps(_mm256_set1_epi32(i32::MAX)));
            for values in values {
                let [a, b, c, d] = transmute::<[f32; 32], [__m256; 4]>(*values);
                let ab = _mm256_max_ps(_mm256_and_ps(a, magnitudes), _mm256_and_ps(b, magnitudes));
                let cd = _mm256_max_ps(_mm256_and_ps(c, magnitudes), _mm256_and_ps(d, magnitudes));
                peaks = _mm256_max_ps(peaks, _mm256_max_ps(ab, cd));
                if let Some(factor) = of_pairs {
                    let (ab, cd) = (_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
                    let pairs = _mm256_max_ps(_mm256_and_ps(ab, magnitudes), _mm256_and_ps(cd, magnitudes));
                    peaks = _mm256_max_ps(peaks, _mm256_mul_ps(pairs, _mm256_set1_ps(factor)));
                }
            }
            let four = _mm_max_ps(_mm256_castps256_ps128(peaks), _mm256_extractf128_ps::<1>(peaks));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }

        fn round(values: &[f32; 32], factor: f32) -> ([i32; 8], [[i16; 2]; 2]) {
            let ([a, b, c, d], factor) = (transmute::<[f32; 32], [__m256; 4]>(*values), _mm256_set1_ps(factor));
            let (a, b) = (_mm256_cvtps_epi32(_mm256_mul_ps(a, factor)), _mm256_cvtps_epi32(_mm256_mul_ps(b, factor)));
            let (c, d) = (_mm256_cvtps_epi32(_mm256_mul_ps(c, factor)), _mm256_cvtps_epi32(_mm256_mul_ps(d, factor)));
            let shuffled = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            let bytes = _mm256_permutevar8x32_epi32(shuffled, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            let pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
            let pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32::<0b01_00_11_10>(pairs));
            let pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32::<0b10_11_00_01>(pairs));
            let pairs = transmute::<__m256i, [i16; 16]>(pairs);
            (transmute::<__m256i, [i32; 8]>(bytes), [[pairs[0], pairs[1]], [pairs[8], pairs[9]]])
        }

        fn magnitudes_and_signs(bytes: __m256i) -> [__m256i; 2] {
            [_mm256_abs_epi8(bytes), _mm256_cmpgt_epi8(_mm256_setzero_si256(), bytes)]
        }

        fn where_greater(a: __m256, b: __m256, value: __m256) -> __m256 {
            _mm256_and_ps(_mm256_cmp_ps::<_CMP_GT_OQ>(a, b), value)
        }

        fn sum_each(vectors: [__m256; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let all = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
            transmute::<__m128, [f32; 4]>(_mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all)))
        }

        fn dot_step(bytes: Bytes, sum: __m256i, weights: __m256i, inputs: __m256i) -> __m256i {
            let pairs = if bytes == Bytes::Signed {
                // With the sign moved to the input, a pair is at most 2 * 128 * 127 and cannot saturate.
                _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights))
            } else {
                _mm256_maddubs_epi16(weights, inputs)
            };
            if bytes.are_wide() {
                _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
            } else {
                _mm256_add_epi16(sum, pairs)
            }
        }

        fn add_pairs(sum: __m256i, a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(sum, _mm256_madd_epi16(a, b)) }

        fn dot_finish(bytes: Bytes, sum: __m256i) -> __m256i {
            if bytes.are_wide() { sum } else { _mm256_madd_epi16(sum, _mm256_set1_epi16(1)) }
        }
    }
}

#[target_feature(enable = "avx2")]
#[inline]
fn pinned(mut vector: __m256i) -> __m256i {
    // SAFETY: the assembly is a comment.
    unsafe { asm!("/* {0} */", inout(ymm_reg) vector, options(nomem, nostack, preserves_flags)) };
    vector
}
