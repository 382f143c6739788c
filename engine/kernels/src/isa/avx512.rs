//! AVX-512 with VNNI, as Cascade Lake has it: no VBMI and no BF16.

use std::arch::x86_64::*;

use super::avx2::Avx2;
use super::{Isa, Kernel, register_operations};
use crate::formats::Bytes;
use crate::input::InputBlock;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512Vnni(());

impl Avx512Vnni {
    pub(super) fn detect() -> Option<Self> {
        let present = Avx2::detect().is_some()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

impl Isa for Avx512Vnni {
    type Int = __m512i;
    type Float = __m512;
    const LANES: usize = 16;
    const PANEL_INPUTS: usize = 6;

    #[inline(always)]
    fn run(self, kernel: impl Kernel<Self>) {
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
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

    fn starts(sums: [[i16; 2]; 2]) -> [i32; 3] {
        let [first, second] = sums.map(|[low, high]| i32::from(low + high));
        [-32 * first, -32 * second, -128 * (first + second)]
    }

    #[inline(always)]
    fn dot_steps(bytes: Bytes) -> usize {
        if bytes == Bytes::Above32 { 4 } else { 8 }
    }

    #[inline(always)]
    fn dot_start(self, bytes: Bytes, input: &InputBlock, run: usize) -> __m512i {
        self.splat(match bytes {
            Bytes::Below16 | Bytes::Below32 => 0,
            Bytes::Above32 => input.starts[run],
            Bytes::Signed => input.starts[2],
        })
    }

    #[inline(always)]
    fn dot_finish(self, _: Bytes, sum: __m512i) -> __m512i {
        sum
    }

    register_operations! {
        fn splat(value: i32) -> __m512i { _mm512_set1_epi32(value) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn shift_left(a: __m512i, bits: i32) -> __m512i { _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn shift_right(a: __m512i, bits: i32) -> __m512i { _mm512_srl_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn shift_right_signed(a: __m512i, bits: i32) -> __m512i { _mm512_sra_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn to_float(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn bits_as_float(a: __m512i) -> __m512 { _mm512_castsi512_ps(a) }
        fn splat_float(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn neg_mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fnmadd_ps(a, b, c) }
        fn prepare_signed(weights: __m512i) -> __m512i { _mm512_xor_si512(weights, _mm512_set1_epi8(i8::MIN)) }

        fn dot_step(_bytes: Bytes, sum: __m512i, weights: __m512i, inputs: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(sum, weights, inputs)
        }
    }
}
