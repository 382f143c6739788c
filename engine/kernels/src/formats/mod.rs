//! Each format as a few functions of a packed block.
//!
//! A weight's value is `factor * scale * byte - minimum_factor * minimum`. The factors are floats for the whole
//! block. The scales and minimums are integers for a group of 32 weights, or for each half of one.
//! It may use `isa`, `layout` and `input`.

mod grids;
mod large_blocks;
mod panels;
mod small_blocks;

pub use grids::set_grids;
pub(crate) use grids::{Grid, Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs, grid_of};
pub(crate) use large_blocks::{Iq4Xs, Q2K, Q3K, Q4K, Q5K, Q6K};
pub(crate) use panels::{Panel, SignsApart, Unpacked};
pub(crate) use small_blocks::{Iq4Nl, Mxfp4, Nvfp4, Q40, Q41, Q50, Q51, Q80};

use crate::input::INPUT_BLOCK;
use crate::isa::{Bytes, Isa};
use crate::layout::{Format, HALF, TILE_ROWS, WORD};

/// A vector's worth of rows in one packed block.
#[derive(Clone, Copy)]
pub(crate) struct Block<I> {
    isa: I,
    start: *const u8,
    first_row: usize,
    grid: &'static Grid,
}

impl<I: Isa> Block<I> {
    /// # Safety
    /// `start` must point at a whole packed block of the format that will read it, and the rows from
    /// `first_row` must lie within its tile.
    #[inline(always)]
    pub(crate) unsafe fn new(isa: I, start: *const u8, first_row: usize, grid: &'static Grid) -> Self {
        Self { isa, start, first_row, grid }
    }

    /// The word at `index`, after `short_bytes` of each row's short fields.
    #[inline(always)]
    fn word(self, short_bytes: usize, index: usize) -> I::Int {
        // SAFETY: `new` vouches for the block, and each format below indexes only its own fields.
        unsafe { self.isa.load(self.start.add(short_bytes * TILE_ROWS + index * WORD + 4 * self.first_row)) }
    }

    #[inline(always)]
    fn half(self, index: usize) -> I::Float {
        // SAFETY: as in `word`.
        unsafe { self.isa.load_f16(self.start.add(index * HALF + 2 * self.first_row)) }
    }

    /// The bits of the second 16-bit field.
    #[inline(always)]
    fn second_half_bits(self) -> I::Int {
        // SAFETY: as in `word`.
        unsafe { self.isa.load_u16(self.start.add(HALF + 2 * self.first_row)) }
    }

    /// The bits of an 8-bit field that begins the block, sign-extended.
    #[inline(always)]
    fn byte_bits(self) -> I::Int {
        // SAFETY: as in `word`.
        unsafe { self.isa.load_i8(self.start.add(self.first_row)) }
    }

    /// The nibbles of `step`, where a group's four words hold its first half low and its second half high.
    #[inline(always)]
    fn nibbles(self, short_bytes: usize, first_word: usize, step: usize) -> I::Int {
        self.bits(self.word(short_bytes, first_word + step % 4), 4 * (step / 4), 0, LOW_NIBBLES)
    }

    /// Moves bit `from` of every lane to bit `to`, and keeps the bits of `mask`.
    #[inline(always)]
    fn bits(self, word: I::Int, from: usize, to: usize, mask: i32) -> I::Int {
        let (isa, distance) = (self.isa, small(from) - small(to));
        let moved =
            if distance >= 0 { isa.shift_right(word, distance) } else { isa.shift_left(word, -distance) };
        isa.and(moved, isa.splat(mask))
    }
}

#[inline(always)]
fn small(bit: usize) -> i32 {
    i32::from(bit.to_le_bytes()[0])
}

const LOW_NIBBLES: i32 = 0x0f0f_0f0f;
const FIFTH_BITS: i32 = 0x1010_1010;

pub(crate) trait Weights {
    const BYTES: Bytes;
    const FORMAT: Format;
    /// Each half of a group has a scale of its own.
    const HALF_SCALES: bool = false;
    /// [`Self::scale`] gives the bits of a float.
    const FLOAT_SCALES: bool = false;
    /// How many words [`Self::minimums`] gives.
    const MINIMUM_WORDS: usize = 0;
    /// Its words come from a [`Grid`], which takes many instructions.
    const HAS_GRID: bool = false;
    /// The groups in a block.
    const GROUPS: usize = Self::FORMAT.block_weights() / INPUT_BLOCK;
    /// The size of a packed block.
    const BLOCK_BYTES: usize = Self::FORMAT.block_bytes() * TILE_ROWS;

    /// Four weights of each row: the word at `step`, of a group's eight. The steps are taken in turn, and each
    /// may leave something in `kept` for the next.
    fn word<I: Isa>(block: Block<I>, group: usize, step: usize, kept: &mut I::Int) -> I::Int;

    #[inline(always)]
    fn factor<I: Isa>(block: Block<I>) -> I::Float {
        block.half(0)
    }

    /// For [`Bytes::Magnitudes`]: ones in the bytes of the word at `step` whose weights are negative.
    fn signs<I: Isa>(_: Block<I>, _step: usize) -> I::Int {
        unreachable!("the weights have their signs")
    }

    /// For [`Bytes::Magnitudes`]: what each row's sum starts from.
    fn start<I: Isa>(_: Block<I>) -> I::Int {
        unreachable!("the inputs say what a sum starts from")
    }

    /// From [`Isa::scale_of_byte`]. `half` of the group matters only with [`Self::HALF_SCALES`].
    fn scale<I: Isa>(_: Block<I>, _group: usize, _half: usize) -> I::Int {
        unreachable!("a block of one group has no scales")
    }

    #[inline(always)]
    fn minimum_factor<I: Isa>(block: Block<I>) -> I::Float {
        block.half(1)
    }

    /// Two neighbouring minimums, in 16 bits each.
    fn minimums<I: Isa>(_: Block<I>, _pair: usize) -> I::Int {
        unreachable!("the format has no minimums")
    }
}

/// The weight that each nibble stands for in the IQ4 formats.
const NON_LINEAR: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

#[inline(always)]
fn non_linear<I: Isa>(isa: I, nibbles: I::Int) -> I::Int {
    const ABOVE_128: [i8; 16] = {
        let (mut table, mut nibble) = (NON_LINEAR, 0);
        while nibble < table.len() {
            table[nibble] ^= i8::MIN;
            nibble += 1;
        }
        table
    };
    isa.look_up(isa.table(ABOVE_128), nibbles)
}

/// For nibbles whose top bit is a sign and whose others choose a magnitude: their values, plus `above`.
const fn signed_table(above: u8, magnitudes: &[u8]) -> [i8; 16] {
    let (mut table, mut code) = ([0; 16], 0);
    while code < magnitudes.len() {
        table[code] = (above + magnitudes[code]).cast_signed();
        table[code + 8] = (above - magnitudes[code]).cast_signed();
        code += 1;
    }
    table
}
