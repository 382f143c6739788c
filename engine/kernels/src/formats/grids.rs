//! The IQ2 and IQ3 formats, which keep for each few weights their signs, and an index into a grid of magnitudes.

use std::sync::OnceLock;

use super::{Block, LOW_NIBBLES, Weights, signed_table};
use crate::isa::{Bytes, Isa};
use crate::layout::{Format, GridWords, sign_bit};

/// An entry has a nibble for each weight, which says which of the format's magnitudes it has. The first four
/// weights are in the low nibbles.
pub(crate) type Grid = [u32; 1024];

const FORMATS: [Format; 5] = [Format::IQ2_XXS, Format::IQ2_XS, Format::IQ2_S, Format::IQ3_XXS, Format::IQ3_S];
static GRIDS: OnceLock<[Grid; FORMATS.len()]> = OnceLock::new();

const fn magnitudes(format: Format) -> &'static [u8] {
    match format {
        Format::IQ3_XXS => &[4, 12, 20, 28, 36, 44, 52, 62],
        Format::IQ3_S => &[1, 3, 5, 7, 9, 11, 13, 15],
        _ => &[8, 25, 43],
    }
}

/// Must come before a product in IQ2 or IQ3. `grid_for` gives a format's grid as ggml has it, with a byte for
/// each magnitude. Only the first call counts.
pub fn set_grids<'a>(grid_for: impl Fn(Format) -> &'a [u8]) {
    let in_nibbles = |format| {
        let code = |magnitude| {
            (0..)
                .zip(magnitudes(format))
                .find(|&(_, &known)| known == magnitude)
                .expect("a grid has only its format's magnitudes")
                .0
        };
        let (mut grid, entries): (Grid, _) =
            ([0; _], grid_for(format).chunks(8 / GridWords::of(format).indices_per_group));
        for (entry, weights) in grid.iter_mut().zip(entries) {
            *entry = weights
                .iter()
                .enumerate()
                .map(|(at, &weight)| -> u32 { code(weight) << (8 * (at % 4) + 4 * (at / 4)) })
                .sum();
        }
        grid
    };
    GRIDS.get_or_init(|| FORMATS.map(in_nibbles));
}

#[inline(always)]
pub(crate) fn grid_of<W: Weights>() -> &'static Grid {
    if !W::HAS_GRID {
        return &[0; _];
    }
    let place = FORMATS.iter().position(|&format| format == W::FORMAT).expect("the format is listed");
    &GRIDS.get().expect("the grids were set")[place]
}

/// The format at `PLACE` in [`FORMATS`].
pub(crate) struct FromGrid<const PLACE: usize>;
pub(crate) type Iq2Xxs = FromGrid<0>;
pub(crate) type Iq2Xs = FromGrid<1>;
pub(crate) type Iq2S = FromGrid<2>;
pub(crate) type Iq3Xxs = FromGrid<3>;
pub(crate) type Iq3S = FromGrid<4>;

impl<const PLACE: usize> FromGrid<PLACE> {
    const WORDS: GridWords = GridWords::of(Self::FORMAT);
    const VALUES: [i8; 16] =
        signed_table(if matches!(Self::BYTES, Bytes::Above16) { 16 } else { 128 }, magnitudes(Self::FORMAT));

    #[inline(always)]
    fn signs_of<I: Isa>(block: Block<I>, group: usize) -> I::Int {
        let (isa, stored) = (block.isa, block.word(2, Self::WORDS.signs(group)));
        if matches!(Self::FORMAT, Format::IQ2_S | Format::IQ3_S) {
            return stored;
        }
        // Each run of eight has an even number of negative weights, which gives its last sign.
        let seven = isa.and(stored, isa.splat(0x0fff_ffff));
        let folded = isa.xor(seven, isa.shift_left(seven, 16));
        let folded = isa.xor(folded, isa.shift_left(folded, 8));
        let folded = isa.xor(folded, isa.shift_left(folded, 4));
        isa.or(seven, isa.and(folded, isa.splat(!0x0fff_ffff)))
    }

    /// The grid's entry for the `nth` index of a group.
    #[inline(always)]
    fn entry<I: Isa>(block: Block<I>, group: usize, nth: usize) -> I::Int {
        let low = block.bits(block.word(2, Self::WORDS.indices(group) + nth / 4), 8 * (nth % 4), 0, 0xff);
        let high = match Self::FORMAT {
            Format::IQ2_XS => block.bits(block.word(2, Self::WORDS.signs(group)), 28 + nth, 8, 0x100),
            Format::IQ2_S => block.bits(Self::shared_byte(block, 0, group), 2 * nth, 8, 0x300),
            Format::IQ3_S => block.bits(Self::shared_byte(block, 0, group), nth, 8, 0x100),
            _ => block.isa.splat(0),
        };
        // SAFETY: the masks keep each index below 1,024.
        unsafe { block.isa.gather(block.grid, block.isa.or(low, high)) }
    }

    /// In its low byte, `group`'s byte of the two shared words from `first`.
    #[inline(always)]
    fn shared_byte<I: Isa>(block: Block<I>, first: usize, group: usize) -> I::Int {
        block.bits(block.word(2, first + group / 4), 8 * (group % 4), 0, -1)
    }
}

impl<const PLACE: usize> Weights for FromGrid<PLACE> {
    const BYTES: Bytes = if matches!(Self::FORMAT, Format::IQ3_S) { Bytes::Above16 } else { Bytes::Above128 };
    const FORMAT: Format = FORMATS[PLACE];
    const HALF_SCALES: bool = matches!(Self::FORMAT, Format::IQ2_XS | Format::IQ2_S);
    const HAS_GRID: bool = true;

    #[inline(always)]
    fn word<I: Isa>(block: Block<I>, group: usize, step: usize, kept: &mut I::Int) -> I::Int {
        let isa = block.isa;
        let nibbles = if Self::WORDS.indices_per_group == 2 {
            if step == 0 {
                *kept = Self::signs_of(block, group);
            }
            isa.or(Self::entry(block, group, step), block.bits(*kept, sign_bit(step), 3, 0x0808_0808))
        } else {
            if step.is_multiple_of(2) {
                let signs = block.bits(Self::signs_of(block, group), sign_bit(step), 3, !0x7777_7777);
                *kept = isa.or(Self::entry(block, group, step / 2), signs);
            }
            block.bits(*kept, 4 * (step % 2), 0, LOW_NIBBLES)
        };
        isa.look_up(isa.table(Self::VALUES), nibbles)
    }

    #[inline(always)]
    fn factor<I: Isa>(block: Block<I>) -> I::Float {
        let unit = match Self::FORMAT {
            Format::IQ3_S => 1.0,
            Format::IQ3_XXS => 0.25,
            _ => 0.125,
        };
        block.isa.mul(block.half(0), block.isa.splat_float(unit))
    }

    /// Four bits choose an odd number.
    #[inline(always)]
    fn scale<I: Isa>(block: Block<I>, group: usize, half: usize) -> I::Int {
        let (word, shift) = match Self::FORMAT {
            Format::IQ2_XS | Format::IQ2_S => {
                (Self::shared_byte(block, Self::WORDS.shared - 2, group), 4 * half)
            }
            Format::IQ3_S => (block.word(2, 2), 4 * group),
            _ => (block.word(2, Self::WORDS.signs(group)), 28),
        };
        block.isa.scale_of_byte(block.isa.or(block.bits(word, shift, 1, 30), block.isa.splat(1)), 0, false)
    }
}
