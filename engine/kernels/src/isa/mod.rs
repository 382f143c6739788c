//! The instruction sets, and the choice between them at run time.
//! It uses no other module.

#[cfg(target_arch = "aarch64")]
mod arm;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::mem::MaybeUninit;

#[cfg(target_arch = "aarch64")]
use arm as host;
pub(crate) use host::Amx;
pub use host::prefetch;
use host::{Baseline, Fastest};
#[cfg(target_arch = "x86_64")]
use x86 as host;

/// One set of kernels. Holding a value proves that this CPU can run it.
#[derive(Clone, Copy, Debug)]
pub struct Kernels {
    pub(crate) isa: Chosen,
    /// With a bit for each format whose large batches it takes.
    pub(crate) amx: Option<(Amx, u32)>,
}

/// How many inputs AMX takes at once.
pub(crate) const AMX_INPUTS: usize = 16;

/// By tile, input and row.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(crate) struct AmxDots(pub [[[i32; 16]; AMX_INPUTS]; 2]);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Chosen {
    Fastest(Fastest),
    Baseline(Baseline),
}

/// Evaluates `$body` with `$isa` bound to the chosen instruction set.
macro_rules! with_isa {
    ($kernels:expr, $isa:ident => $body:expr) => {
        match $kernels.isa {
            $crate::isa::Chosen::Fastest($isa) => $body,
            $crate::isa::Chosen::Baseline($isa) => $body,
        }
    };
}
pub(crate) use with_isa;

/// Evaluates `$call` with `$n` as a constant equal to `$count`.
macro_rules! with_constant {
    ($n:ident = $count:expr, [$($value:literal),*] => $call:expr) => {
        match $count {
            $($value => { const $n: usize = $value; $call })*
            _ => unreachable!("no kernel takes that many"),
        }
    };
}
pub(crate) use with_constant;

/// Repeats `$body` up to eight times. With `$name` a constant, every shift and offset is an immediate.
///
/// Code that is itself repeated should use this in place of a loop: the compiler's time grows with the square
/// of the loops in a function.
macro_rules! unrolled {
    ($name:ident in $count:expr => $body:block) => {
        unrolled!($name, $count, $body, 0 1 2 3 4 5 6 7)
    };
    ($name:ident, $count:expr, $body:block, $($index:literal)*) => {{
        $(if const { $index < $count } { let $name: usize = $index; $body })*
    }};
}
pub(crate) use unrolled;

impl Kernels {
    /// What this CPU can run without AMX, fastest first.
    pub fn available() -> Vec<Self> {
        let detected = [Fastest::detect().map(Chosen::Fastest), Baseline::detect().map(Chosen::Baseline)];
        detected.into_iter().flatten().map(|isa| Self { isa, amx: None }).collect()
    }

    pub fn name(self) -> &'static str {
        match self.isa {
            _ if self.amx.is_some() => "avx512-amx",
            Chosen::Fastest(_) => Fastest::NAME,
            Chosen::Baseline(_) => Baseline::NAME,
        }
    }
}

/// What a format's weight bytes hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Bytes {
    Below16,
    Below32,
    /// Five bits that stand 16 above the weight.
    Above16,
    /// Six bits that stand 32 above the weight. Only with a scale for each half of a group.
    Above32,
    /// A byte up to 241 that stands 128 above the weight. In AVX2 its inputs are [`crate::Rounding::by_pairs`].
    Above128,
    /// Any signed byte, after [`Isa::prepare_signed`].
    Signed,
    /// The magnitude of a signed byte, whose sign is in [`crate::formats::Weights::signs`].
    Magnitudes,
}

/// A word from its low and its high 16 bits.
#[inline(always)]
pub(crate) fn halves([low, high]: [i16; 2]) -> i32 {
    (i32::from(low) & 0xffff) | (i32::from(high) << 16)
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
    const NAME: &'static str;
    const LANES: usize;
    /// How many inputs fit in registers beside two vectors of rows.
    const PANEL_INPUTS: usize;
    /// How many float inputs fit in registers beside four rows.
    const FLOAT_INPUTS: usize;

    /// Whether the sum of two neighbouring products must fit in 16 bits.
    const PAIRS_SATURATE: bool;
    /// Whether its weights are signed bytes, where the others' are unsigned.
    const MULTIPLIES_SIGNED: bool = false;
    /// Whether it has [`Self::square_step`].
    const MULTIPLIES_SQUARES: bool = false;

    fn detect() -> Option<Self>;

    /// Runs `kernel` with this instruction set enabled.
    fn run(self, kernel: impl Kernel<Self>);

    /// # Safety
    /// `from` must be readable for `4 * LANES` bytes.
    unsafe fn load(self, from: *const u8) -> Self::Int;
    /// # Safety
    /// `from` must be readable for `2 * LANES` bytes.
    unsafe fn load_f16(self, from: *const u8) -> Self::Float;
    /// # Safety
    /// `from` must be readable for `2 * LANES` bytes.
    unsafe fn load_u16(self, from: *const u8) -> Self::Int;
    /// # Safety
    /// `from` must be readable for `LANES` bytes.
    unsafe fn load_i8(self, from: *const u8) -> Self::Int;

    /// The 16 bytes in every 128 bits, for [`Self::look_up`].
    fn table(self, bytes: [i8; 16]) -> Self::Int;
    fn look_up(self, table: Self::Int, nibbles: Self::Int) -> Self::Int;
    fn add_int(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn mul_int(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn splat(self, value: i32) -> Self::Int;
    fn and(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn or(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn xor(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn shift_left(self, a: Self::Int, bits: i32) -> Self::Int;
    fn shift_right(self, a: Self::Int, bits: i32) -> Self::Int;
    fn shift_right_signed(self, a: Self::Int, bits: i32) -> Self::Int;
    fn to_float(self, a: Self::Int) -> Self::Float;
    fn bits_as_float(self, a: Self::Int) -> Self::Float;
    fn float_bits(self, a: Self::Float) -> Self::Int;

    fn add(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn sub(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn div(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn min(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn max(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// `value` where `a > b`, and zero elsewhere.
    fn where_greater(self, a: Self::Float, b: Self::Float, value: Self::Float) -> Self::Float;
    /// The sum of each vector's lanes.
    fn sum_each(self, vectors: [Self::Float; 4]) -> [f32; 4];
    fn splat_float(self, value: f32) -> Self::Float;
    fn mul(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// `a * b + c`
    fn mul_add(self, a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float;
    /// `c - a * b`
    fn neg_mul_add(self, a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float;

    /// The largest magnitude among the values, and among the sums of each two neighbours times `of_pairs`.
    fn peak(self, values: &[[f32; 32]], of_pairs: Option<f32>) -> f32;
    /// The values times `factor`, as bytes; and for each half of them, the sums of its words' first two bytes and
    /// of their last two.
    fn round(self, values: &[f32; 32], factor: f32) -> ([i32; 8], [[i16; 2]; 2]);
    /// Turns a signed weight into what [`Self::dot_step`] takes for [`Bytes::Signed`].
    fn prepare_signed(self, weights: Self::Int) -> Self::Int;
    /// Of signed bytes: their magnitudes, and ones in those that are negative.
    fn magnitudes_and_signs(self, bytes: Self::Int) -> [Self::Int; 2];
    /// Adds each row's four weights times the same four inputs.
    fn dot_step(self, bytes: Bytes, sum: Self::Int, weights: Self::Int, inputs: Self::Int) -> Self::Int;
    /// Emits nothing, but keeps the operations that made `vector` before those pinned later. Left to itself
    /// the compiler finishes one sum at a time, and spills every weight to do so.
    fn pin(self, vector: Self::Int) -> Self::Int;
    /// One byte of each lane, in the form that [`Self::add_scaled`] takes.
    fn scale_of_byte(self, word: Self::Int, byte: usize, signed: bool) -> Self::Int;
    /// Adds an accumulator, times its scale, to a block's sum, which starts as zero bits.
    fn add_scaled(self, bytes: Bytes, block_sum: Self::Int, sum: Self::Int, scale: Self::Int) -> Self::Int;
    fn block_sum_as_float(self, block_sum: Self::Int) -> Self::Float;
    /// Adds to each lane both products of its 16-bit halves.
    fn add_pairs(self, sum: Self::Int, a: Self::Int, b: Self::Int) -> Self::Int;

    // The next three suit an instruction set that sums into 32 bits.

    /// An input block's `starts`, from each half's sums of the first and the last two bytes of its words.
    #[inline(always)]
    fn starts([[a, b], [c, d]]: [[i16; 2]; 2]) -> [i32; 4] {
        let (first, second) = (i32::from(a + b), i32::from(c + d));
        [-32 * first, -32 * second, -16 * (first + second), -128 * (first + second)]
    }

    /// How many words of such weights one accumulator takes: 8, or 4.
    #[inline(always)]
    fn dot_steps(_: Bytes) -> usize {
        8
    }

    /// The accumulator as one 32-bit sum for each row.
    #[inline(always)]
    fn dot_finish(self, _: Bytes, sum: Self::Int) -> Self::Int {
        sum
    }

    /// As [`Self::dot_step`], for two words of weights and of two inputs at once. The sums start as zeros.
    fn square_step(
        self,
        _: Bytes,
        _sums: [Self::Int; 2],
        _weights: [Self::Int; 2],
        _inputs: [[i32; 2]; 2],
    ) -> [Self::Int; 2] {
        unreachable!("the instruction set multiplies no squares")
    }

    /// Turns those sums into an accumulator for each of the two inputs.
    fn square_finish(self, _sums: [Self::Int; 2]) -> [Self::Int; 2] {
        unreachable!("the instruction set multiplies no squares")
    }

    /// Each lane's entry of `table`.
    ///
    /// # Safety
    /// Every index must lie within the table.
    #[inline(always)]
    unsafe fn gather(self, table: &[u32], indices: Self::Int) -> Self::Int {
        // SAFETY: the caller vouches for the indices.
        unsafe { gather_by_loads::<Self>(table, indices) }
    }

    /// One byte of each lane, widened to the lane.
    #[inline(always)]
    fn widen_byte(self, word: Self::Int, byte: usize, signed: bool) -> Self::Int {
        if signed {
            self.shift_right_signed(self.pick_bytes(word, [None, None, None, Some(byte)]), 24)
        } else {
            self.pick_bytes(word, [Some(byte), None, None, None])
        }
    }

    /// Fills each lane with the given bytes of its own, or with zeros.
    #[inline(always)]
    fn pick_bytes(self, word: Self::Int, [a, b, c, d]: [Option<usize>; 4]) -> Self::Int {
        // An index with its top bit set gives zero.
        let index = |byte: Option<usize>| byte.map_or(0x80, |byte| byte.to_le_bytes()[0]);
        let in_first_lane = i32::from_le_bytes([index(a), index(b), index(c), index(d)]);
        let lane_starts = self.table([0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12]);
        self.look_up(word, self.add_int(self.splat(in_first_lane), lane_starts))
    }
}

/// x86 has an instruction for this, but it is slow on Zen 1 and 2, and on the Xeons from Skylake to Ice Lake,
/// whose microcode guards against Downfall.
///
/// # Safety
/// Every index must lie within the table.
#[inline(always)]
unsafe fn gather_by_loads<I: Isa>(table: &[u32], indices: I::Int) -> I::Int {
    let (mut stored, mut entries) = ((&raw const indices).cast::<u32>(), MaybeUninit::<I::Int>::uninit());
    // SAFETY: both vectors are `LANES` words, each of which is written, and the caller vouches for the indices.
    unsafe {
        // A comment, which makes the compiler load the indices from memory, and not pick them out of a register.
        std::arch::asm!("/* {0} */", inout(reg) stored, options(readonly, nostack, preserves_flags));
        unrolled!(eight in I::LANES / 8 => {
            unrolled!(lane in 8 => {
                let entry = *table.get_unchecked(stored.add(8 * eight + lane).read() as usize);
                entries.as_mut_ptr().cast::<u32>().add(8 * eight + lane).write(entry);
            });
        });
        entries.assume_init()
    }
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
