//! The instruction sets, and the choice between them at run time.

mod avx2;
mod avx512;

use std::ops::Range;

use crate::formats::Bytes;
use crate::input::{self, InputBlock};
use crate::product::{Product, Scratch};
use avx2::Avx2;
use avx512::Avx512Vnni;

/// One set of kernels. Holding a value proves that this CPU can run it.
#[derive(Clone, Copy, Debug)]
pub struct Kernels(Chosen);

#[derive(Clone, Copy, Debug)]
enum Chosen {
    Avx512Vnni(Avx512Vnni),
    Avx2(Avx2),
}

/// Evaluates `$body` with `$isa` bound to the chosen instruction set.
macro_rules! with_isa {
    ($kernels:expr, $isa:ident => $body:expr) => {
        match $kernels.0 {
            Chosen::Avx512Vnni($isa) => $body,
            Chosen::Avx2($isa) => $body,
        }
    };
}

impl Kernels {
    /// What this CPU can run, fastest first.
    pub fn available() -> Vec<Self> {
        let detected = [Avx512Vnni::detect().map(Chosen::Avx512Vnni), Avx2::detect().map(Chosen::Avx2)];
        detected.into_iter().flatten().map(Self).collect()
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Chosen::Avx512Vnni(_) => "avx512-vnni",
            Chosen::Avx2(_) => "avx2",
        }
    }

    /// Quantizes whole blocks of inputs.
    pub fn quantize(self, values: &[f32], blocks: &mut [InputBlock]) {
        fn quantize<I: Isa>(_: I, values: &[f32], blocks: &mut [InputBlock]) {
            // SAFETY: every instruction set's `detect` requires AVX2.
            unsafe { input::quantize::<I>(values, blocks) }
        }
        with_isa!(self, isa => quantize(isa, values, blocks));
    }

    /// Computes the outputs of some of a product's [tiles](Product::tiles).
    pub fn multiply(self, product: &Product, tiles: Range<usize>, scratch: &mut Scratch) {
        with_isa!(self, isa => product.multiply(isa, tiles, scratch));
    }
}

/// A piece of work that is compiled once for each instruction set, by [`Isa::run`].
pub(crate) trait Kernel<I> {
    /// Must be `#[inline(always)]`, like all that it calls, or the intrinsics become calls.
    fn run(self, isa: I);
}

/// What the kernels ask of an instruction set. A lane is 32 bits, and stands for one row of weights.
pub(crate) trait Isa: Copy {
    type Int: Copy;
    type Float: Copy;
    const LANES: usize;
    /// How many inputs fit in registers beside two vectors of rows.
    const PANEL_INPUTS: usize;

    /// Runs `kernel` with this instruction set enabled.
    fn run(self, kernel: impl Kernel<Self>);

    /// # Safety
    /// `from` must be readable for `4 * LANES` bytes.
    unsafe fn load(self, from: *const u8) -> Self::Int;
    /// # Safety
    /// `from` must be readable for `2 * LANES` bytes.
    unsafe fn load_f16(self, from: *const u8) -> Self::Float;

    fn splat(self, value: i32) -> Self::Int;
    fn and(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn or(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn shift_left(self, a: Self::Int, bits: i32) -> Self::Int;
    fn shift_right(self, a: Self::Int, bits: i32) -> Self::Int;
    fn shift_right_signed(self, a: Self::Int, bits: i32) -> Self::Int;
    fn to_float(self, a: Self::Int) -> Self::Float;
    fn bits_as_float(self, a: Self::Int) -> Self::Float;

    fn splat_float(self, value: f32) -> Self::Float;
    fn mul(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// `a * b + c`
    fn mul_add(self, a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float;
    /// `c - a * b`
    fn neg_mul_add(self, a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float;

    /// An [`InputBlock`]'s `starts`, from each half's sums of the first and the last two bytes of its words.
    fn starts(sums: [[i16; 2]; 2]) -> [i32; 3];
    /// How many words of such weights one accumulator can take: 8, or 4.
    fn dot_steps(bytes: Bytes) -> usize;
    /// Turns a signed weight into what [`Self::dot_step`] takes for [`Bytes::Signed`].
    fn prepare_signed(self, weights: Self::Int) -> Self::Int;
    /// The accumulator before the first word of a run of [`Self::dot_steps`].
    fn dot_start(self, bytes: Bytes, input: &InputBlock, run: usize) -> Self::Int;
    /// Adds each row's four weights times the same four inputs.
    fn dot_step(self, bytes: Bytes, sum: Self::Int, weights: Self::Int, inputs: Self::Int) -> Self::Int;
    /// The accumulator as one 32-bit sum for each row.
    fn dot_finish(self, bytes: Bytes, sum: Self::Int) -> Self::Int;
}

/// Defines methods of an [`Isa`] that only compute on registers.
macro_rules! register_operations {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $kind),*) -> $result {
            // SAFETY: `self` proves the CPU features, and no memory is touched.
            unsafe { $body }
        }
    )*};
}
use register_operations;
