//! AVX-512 with VNNI, as Cascade Lake has it: no VBMI and no BF16.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::avx2::Avx2;
use crate::isa::{Bytes, Isa, Kernel, register_operations};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512Vnni(Avx2);

impl Isa for Avx512Vnni {
    type Int = __m512i;
    type Float = __m512;
    const NAME: &'static str = "avx512-vnni";
    const LANES: usize = 16;
    const PANEL_INPUTS: usize = 6;
    const FLOAT_INPUTS: usize = 4;
    const PAIRS_SATURATE: bool = false;

    fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().filter(|_| present).map(Self)
    }

    #[inline(always)]
    fn run(self, kernel: impl Kernel<Self>) {
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
        #[inline(never)]
        fn enabled(isa: Avx512Vnni, kernel: impl Kernel<Avx512Vnni>) {
            kernel.run(isa);
        }
        // SAFETY: `self` proves the three features.
        unsafe { enabled(self, kernel) }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const u8) -> __m512i {
        // SAFETY: `self` proves AVX-512, and the caller vouches for 64 bytes.
        unsafe { _mm512_loadu_si512(from.cast()) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u8) -> __m512 {
        // SAFETY: `self` proves AVX-512, and the caller vouches for 32 bytes.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_u16(self, from: *const u8) -> __m512i {
        // SAFETY: `self` proves AVX-512, and the caller vouches for 32 bytes.
        unsafe { _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const u8) -> __m512i {
        // SAFETY: `self` proves AVX-512, and the caller vouches for 16 bytes.
        unsafe { _mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    fn peak(self, values: &[[f32; 32]], of_pairs: Option<f32>) -> f32 {
        self.0.peak(values, of_pairs)
    }

    #[inline(always)]
    fn round(self, values: &[f32; 32], factor: f32) -> ([i32; 8], [[i16; 2]; 2]) {
        self.0.round(values, factor)
    }

    /// Scales and block sums are floats here: a conversion and a multiply-add cost less than `vpmulld` and an add.
    #[inline(always)]
    fn scale_of_byte(self, word: __m512i, byte: usize, signed: bool) -> __m512i {
        self.float_bits(self.to_float(self.widen_byte(word, byte, signed)))
    }

    #[inline(always)]
    fn add_scaled(self, _: Bytes, block_sum: __m512i, sum: __m512i, scale: __m512i) -> __m512i {
        self.float_bits(self.mul_add(
            self.to_float(sum),
            self.bits_as_float(scale),
            self.bits_as_float(block_sum),
        ))
    }

    #[inline(always)]
    fn block_sum_as_float(self, block_sum: __m512i) -> __m512 {
        self.bits_as_float(block_sum)
    }

    register_operations! {
        fn table(bytes: [i8; 16]) -> __m512i { _mm512_broadcast_i32x4(transmute::<[i8; 16], __m128i>(bytes)) }
        fn look_up(table: __m512i, nibbles: __m512i) -> __m512i { _mm512_shuffle_epi8(table, nibbles) }
        fn add_int(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn mul_int(a: __m512i, b: __m512i) -> __m512i { _mm512_mullo_epi32(a, b) }
        fn pin(vector: __m512i) -> __m512i { pinned(vector) }
        fn splat(value: i32) -> __m512i { _mm512_set1_epi32(value) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_left(a: __m512i, bits: i32) -> __m512i { _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn shift_right(a: __m512i, bits: i32) -> __m512i { _mm512_srl_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn shift_right_signed(a: __m512i, bits: i32) -> __m512i { _mm512_sra_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn to_float(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn bits_as_float(a: __m512i) -> __m512 { _mm512_castsi512_ps(a) }
        fn float_bits(a: __m512) -> __m512i { _mm512_castps_si512(a) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn splat_float(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn neg_mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fnmadd_ps(a, b, c) }
        fn prepare_signed(weights: __m512i) -> __m512i { _mm512_xor_si512(weights, _mm512_set1_epi8(i8::MIN)) }

        fn magnitudes_and_signs(bytes: __m512i) -> [__m512i; 2] {
            [_mm512_abs_epi8(bytes), _mm512_movm_epi8(_mm512_movepi8_mask(bytes))]
        }

        fn where_greater(a: __m512, b: __m512, value: __m512) -> __m512 {
            _mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(a, b), value)
        }

        fn sum_each(vectors: [__m512; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            let all = _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let [low, high] = transmute::<__m512, [__m256; 2]>(all);
            let [low, high] = transmute::<__m256, [__m128; 2]>(_mm256_add_ps(low, high));
            transmute::<__m128, [f32; 4]>(_mm_add_ps(low, high))
        }

        fn add_pairs(sum: __m512i, a: __m512i, b: __m512i) -> __m512i { _mm512_dpwssd_epi32(sum, a, b) }

        fn dot_step(_bytes: Bytes, sum: __m512i, weights: __m512i, inputs: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(sum, weights, inputs)
        }
    }
}

#[target_feature(enable = "avx512f")]
#[inline]
fn pinned(mut vector: __m512i) -> __m512i {
    // SAFETY: the assembly is a comment.
    unsafe { asm!("/* {0} */", inout(zmm_reg) vector, options(nomem, nostack, preserves_flags)) };
    vector
}
