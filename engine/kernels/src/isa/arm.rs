//! NEON with its dot product, as Neoverse N1 has it, and with i8mm's products of small matrices too.
//!
//! A vector is two registers. The instructions that stable Rust has no names for are written in assembly.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::convert::Infallible;
use std::mem::transmute;

use super::{AmxDots, Bytes, Isa, Kernel, register_operations};

pub(crate) type Fastest = Neon<true>;
pub(crate) type Baseline = Neon<false>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon<const HAS_I8MM: bool>(());

/// No Arm CPU has it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Amx(Infallible);

impl Amx {
    pub(crate) fn request() -> Option<Self> {
        None
    }

    pub(crate) fn configure(self, _: usize) -> Self {
        match self.0 {}
    }

    pub(crate) unsafe fn multiply(self, _: *const i32, _: [*const u8; 2], _: &mut AmxDots) {
        match self.0 {}
    }
}

type Int = [int32x4_t; 2];
type Float = [float32x4_t; 2];

/// Asks for the cache line at any address.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, wherever it points.
    unsafe { asm!("prfm pldl1keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
}

/// Evaluates `$body` for each register of the named vectors.
macro_rules! each {
    ($($vector:ident),+ => $body:expr) => {
        [{ $(let $vector = $vector[0];)+ $body }, { $(let $vector = $vector[1];)+ $body }]
    };
}

impl<const HAS_I8MM: bool> Neon<HAS_I8MM> {
    /// The signed bytes that the instructions take.
    #[inline(always)]
    fn signed(self, bytes: Bytes, weights: Int) -> Int {
        if bytes == Bytes::Above128 { self.xor(weights, self.splat(!0x7f7f_7f7f)) } else { weights }
    }
}

impl<const HAS_I8MM: bool> Isa for Neon<HAS_I8MM> {
    type Int = Int;
    type Float = Float;
    const NAME: &'static str = if HAS_I8MM { "neon-i8mm" } else { "neon" };
    const LANES: usize = 8;
    const PANEL_INPUTS: usize = 4;
    const FLOAT_INPUTS: usize = 3;
    const PAIRS_SATURATE: bool = false;
    const MULTIPLIES_SIGNED: bool = true;
    const MULTIPLIES_SQUARES: bool = HAS_I8MM;

    fn detect() -> Option<Self> {
        let present =
            is_aarch64_feature_detected!("dotprod") && (!HAS_I8MM || is_aarch64_feature_detected!("i8mm"));
        present.then_some(Self(()))
    }

    #[inline(always)]
    fn run(self, kernel: impl Kernel<Self>) {
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn with_dot_product<I>(isa: I, kernel: impl Kernel<I>) {
            kernel.run(isa);
        }
        #[target_feature(enable = "dotprod,i8mm")]
        #[inline(never)]
        fn with_i8mm<I>(isa: I, kernel: impl Kernel<I>) {
            kernel.run(isa);
        }
        // SAFETY: `self` proves the features.
        unsafe { if const { HAS_I8MM } { with_i8mm(self, kernel) } else { with_dot_product(self, kernel) } }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const u8) -> Int {
        // SAFETY: the caller vouches for 32 bytes.
        unsafe { from.cast::<Int>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u8) -> Float {
        let (low, high);
        // SAFETY: the caller vouches for 16 bytes, and the assembly touches only its registers.
        unsafe {
            asm!(
                "fcvtl {low:v}.4s, {halves:v}.4h",
                "fcvtl2 {high:v}.4s, {halves:v}.8h",
                halves = in(vreg) vld1q_u8(from),
                low = out(vreg) low,
                high = lateout(vreg) high,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        [low, high]
    }

    #[inline(always)]
    unsafe fn load_u16(self, from: *const u8) -> Int {
        // SAFETY: the caller vouches for 16 bytes.
        unsafe {
            let shorts = vreinterpretq_u16_u8(vld1q_u8(from));
            [
                vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(shorts))),
                vreinterpretq_s32_u32(vmovl_high_u16(shorts)),
            ]
        }
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const u8) -> Int {
        // SAFETY: the caller vouches for 8 bytes.
        unsafe {
            let shorts = vmovl_s8(vld1_s8(from.cast()));
            [vmovl_s16(vget_low_s16(shorts)), vmovl_high_s16(shorts)]
        }
    }

    #[inline(always)]
    fn prepare_signed(self, weights: Int) -> Int {
        weights
    }

    #[inline(always)]
    fn block_sum_as_float(self, block_sum: Int) -> Float {
        self.to_float(block_sum)
    }

    #[inline(always)]
    fn scale_of_byte(self, word: Int, byte: usize, signed: bool) -> Int {
        self.widen_byte(word, byte, signed)
    }

    #[inline(always)]
    fn add_scaled(self, _: Bytes, block_sum: Int, sum: Int, scale: Int) -> Int {
        self.add_int(block_sum, self.mul_int(sum, scale))
    }

    #[inline(always)]
    fn dot_step(self, bytes: Bytes, sum: Int, weights: Int, inputs: Int) -> Int {
        let weights = self.signed(bytes, weights);
        // SAFETY: `self` proves the dot product.
        unsafe { each!(sum, weights, inputs => sdot(sum, weights, inputs)) }
    }

    /// Of a register's four rows, the first sums hold two, for one input and then the other. The second hold the rest.
    #[inline(always)]
    fn square_step(
        self,
        bytes: Bytes,
        [front, back]: [Int; 2],
        [first, second]: [Int; 2],
        inputs: [[i32; 2]; 2],
    ) -> [Int; 2] {
        assert!(HAS_I8MM);
        let (first, second) = (self.signed(bytes, first), self.signed(bytes, second));
        // SAFETY: `self` proves i8mm, and both types are 16 bytes of integers.
        unsafe {
            let inputs = transmute::<[[i32; 2]; 2], int32x4_t>(inputs);
            [
                each!(front, first, second => smmla(front, inputs, vzip1q_s32(first, second))),
                each!(back, first, second => smmla(back, inputs, vzip2q_s32(first, second))),
            ]
        }
    }

    register_operations! {
        fn table(bytes: [i8; 16]) -> Int { [transmute::<[i8; 16], int32x4_t>(bytes); 2] }
        fn add_int(a: Int, b: Int) -> Int { each!(a, b => vaddq_s32(a, b)) }
        fn mul_int(a: Int, b: Int) -> Int { each!(a, b => vmulq_s32(a, b)) }
        fn splat(value: i32) -> Int { [vdupq_n_s32(value); 2] }
        fn and(a: Int, b: Int) -> Int { each!(a, b => vandq_s32(a, b)) }
        fn or(a: Int, b: Int) -> Int { each!(a, b => vorrq_s32(a, b)) }
        fn xor(a: Int, b: Int) -> Int { each!(a, b => veorq_s32(a, b)) }
        fn shift_left(a: Int, bits: i32) -> Int { each!(a => vshlq_s32(a, vdupq_n_s32(bits))) }
        fn shift_right_signed(a: Int, bits: i32) -> Int { each!(a => vshlq_s32(a, vdupq_n_s32(-bits))) }
        fn to_float(a: Int) -> Float { each!(a => vcvtq_f32_s32(a)) }
        fn bits_as_float(a: Int) -> Float { each!(a => vreinterpretq_f32_s32(a)) }
        fn float_bits(a: Float) -> Int { each!(a => vreinterpretq_s32_f32(a)) }
        fn add(a: Float, b: Float) -> Float { each!(a, b => vaddq_f32(a, b)) }
        fn sub(a: Float, b: Float) -> Float { each!(a, b => vsubq_f32(a, b)) }
        fn div(a: Float, b: Float) -> Float { each!(a, b => vdivq_f32(a, b)) }
        fn min(a: Float, b: Float) -> Float { each!(a, b => vminnmq_f32(a, b)) }
        fn max(a: Float, b: Float) -> Float { each!(a, b => vmaxnmq_f32(a, b)) }
        fn splat_float(value: f32) -> Float { [vdupq_n_f32(value); 2] }
        fn mul(a: Float, b: Float) -> Float { each!(a, b => vmulq_f32(a, b)) }
        fn mul_add(a: Float, b: Float, c: Float) -> Float { each!(a, b, c => vfmaq_f32(c, a, b)) }
        fn neg_mul_add(a: Float, b: Float, c: Float) -> Float { each!(a, b, c => vfmsq_f32(c, a, b)) }

        fn pin(vector: Int) -> Int {
            let [mut low, mut high] = vector;
            asm!("/* {0:v} {1:v} */", inout(vreg) low, inout(vreg) high, options(nomem, nostack, preserves_flags));
            [low, high]
        }

        fn shift_right(a: Int, bits: i32) -> Int {
            each!(a => vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a), vdupq_n_s32(-bits))))
        }

        fn look_up(table: Int, nibbles: Int) -> Int {
            each!(table, nibbles => vreinterpretq_s32_u8(vqtbl1q_u8(vreinterpretq_u8_s32(table), vreinterpretq_u8_s32(nibbles))))
        }

        fn magnitudes_and_signs(bytes: Int) -> [Int; 2] {
            let bytes = each!(bytes => vreinterpretq_s8_s32(bytes));
            [each!(bytes => vreinterpretq_s32_s8(vabsq_s8(bytes))), each!(bytes => vreinterpretq_s32_u8(vcltzq_s8(bytes)))]
        }

        fn where_greater(a: Float, b: Float, value: Float) -> Float {
            each!(a, b, value => vreinterpretq_f32_u32(vandq_u32(vcgtq_f32(a, b), vreinterpretq_u32_f32(value))))
        }

        fn sum_each(vectors: [Float; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let ab = vpaddq_f32(vaddq_f32(a[0], a[1]), vaddq_f32(b[0], b[1]));
            let cd = vpaddq_f32(vaddq_f32(c[0], c[1]), vaddq_f32(d[0], d[1]));
            transmute::<float32x4_t, [f32; 4]>(vpaddq_f32(ab, cd))
        }

        fn add_pairs(sum: Int, a: Int, b: Int) -> Int {
            let (a, b) = (each!(a => vreinterpretq_s16_s32(a)), each!(b => vreinterpretq_s16_s32(b)));
            each!(sum, a, b => vaddq_s32(sum, vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b))))
        }

        fn square_finish(sums: [Int; 2]) -> [Int; 2] {
            let [front, back] = sums;
            [
                each!(front, back => vcombine_s32(vget_low_s32(front), vget_low_s32(back))),
                each!(front, back => vcombine_s32(vget_high_s32(front), vget_high_s32(back))),
            ]
        }

        fn peak(values: &[[f32; 32]], of_pairs: Option<f32>) -> f32 {
            let mut peaks = [vdupq_n_f32(0.0); 2];
            for eight in values.as_flattened().as_chunks().0 {
                let eight = transmute::<[f32; 8], Float>(*eight);
                peaks = each!(peaks, eight => vmaxnmq_f32(peaks, vabsq_f32(eight)));
                if let Some(factor) = of_pairs {
                    peaks[0] = vmaxnmq_f32(peaks[0], vmulq_n_f32(vabsq_f32(vpaddq_f32(eight[0], eight[1])), factor));
                }
            }
            vmaxnmvq_f32(vmaxnmq_f32(peaks[0], peaks[1]))
        }

        fn round(values: &[f32; 32], factor: f32) -> ([i32; 8], [[i16; 2]; 2]) {
            let halves = transmute::<[f32; 32], [[Float; 2]; 2]>(*values);
            let bytes = each!(halves => {
                let eights = halves;
                let shorts = each!(eights => {
                    let fours = eights;
                    let words = each!(fours => vcvtnq_s32_f32(vmulq_n_f32(fours, factor)));
                    vqmovn_high_s32(vqmovn_s32(words[0]), words[1])
                });
                vqmovn_high_s16(vqmovn_s16(shorts[0]), shorts[1])
            });
            let sums = each!(bytes => {
                let pairs = transmute::<int16x8_t, [[i16; 2]; 4]>(vpaddlq_s8(bytes));
                [0, 1].map(|side| pairs[0][side] + pairs[1][side] + pairs[2][side] + pairs[3][side])
            });
            (transmute::<[int8x16_t; 2], [i32; 8]>(bytes), sums)
        }
    }
}

/// Adds to each lane the products of its four bytes.
#[target_feature(enable = "dotprod")]
#[inline]
fn sdot(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the assembly touches only its registers.
    unsafe {
        asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

/// Adds the four products of a half of `a` with a half of `b`, those of `a`'s first half first.
#[target_feature(enable = "i8mm")]
#[inline]
fn smmla(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the assembly touches only its registers.
    unsafe {
        asm!("smmla {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack, preserves_flags));
    }
    sums
}
