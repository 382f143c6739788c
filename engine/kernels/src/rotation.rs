//! Rotary position embedding, with angles that were worked out once for all heads and layers.

use std::cell::Cell;

use crate::floats::{FLOAT_GROUP, Floats};
use crate::isa::{Isa, Kernel, Kernels, with_isa};

/// Which two values turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    Neighbours,
    /// One from each half of the values that turn.
    Halves,
}

/// One token's rotation, as what it makes of two rows: one whose pairs are all (1, 0), and one of (0, 1).
#[derive(Clone, Copy)]
pub struct Rotation<'a> {
    pub pairing: Pairing,
    /// As long as the values that turn: a multiple of twice [`FLOAT_GROUP`].
    pub of_firsts: &'a [f32],
    pub of_seconds: &'a [f32],
}

impl Kernels {
    /// Turns the first values of a row, and copies the rest. `output` may be `input` itself.
    pub fn rotate(self, rotation: Rotation, input: &[Cell<f32>], output: &[Cell<f32>]) {
        assert!(rotation.of_firsts.len().is_multiple_of(2 * FLOAT_GROUP));
        assert!(input.len().is_multiple_of(FLOAT_GROUP) && output.len() == input.len());
        with_isa!(self, isa => isa.run(Rotate { rotation, input, output }));
    }
}

struct Rotate<'a> {
    rotation: Rotation<'a>,
    input: &'a [Cell<f32>],
    output: &'a [Cell<f32>],
}

impl<I: Isa> Kernel<I> for Rotate<'_> {
    #[inline(always)]
    fn run(self, isa: I) {
        let turned = self.rotation.of_firsts.len();
        match self.rotation.pairing {
            Pairing::Neighbours => {
                let evens = isa.table([0, 1, 2, 3, 0, 1, 2, 3, 8, 9, 10, 11, 8, 9, 10, 11]);
                let odds = isa.add_int(evens, isa.splat(0x0404_0404));
                for at in (0..turned).step_by(I::LANES) {
                    let pairs = isa.float_bits(isa.read(&self.input[at..]));
                    let (firsts, seconds) = (isa.look_up(pairs, evens), isa.look_up(pairs, odds));
                    self.turn(isa, at, isa.bits_as_float(firsts), isa.bits_as_float(seconds));
                }
            }
            Pairing::Halves => {
                for at in (0..turned / 2).step_by(I::LANES) {
                    let (firsts, seconds) =
                        (isa.read(&self.input[at..]), isa.read(&self.input[turned / 2 + at..]));
                    self.turn(isa, at, firsts, seconds);
                    self.turn(isa, turned / 2 + at, firsts, seconds);
                }
            }
        }
        for at in (turned..self.input.len()).step_by(I::LANES) {
            isa.write(&self.output[at..], isa.read(&self.input[at..]));
        }
    }
}

impl Rotate<'_> {
    /// Writes the vector at `at`, given the pair that each of its lanes belongs to.
    #[inline(always)]
    fn turn<I: Isa>(&self, isa: I, at: usize, firsts: I::Float, seconds: I::Float) {
        let of_seconds = isa.mul(seconds, isa.read(&self.rotation.of_seconds[at..]));
        isa.write(
            &self.output[at..],
            isa.mul_add(firsts, isa.read(&self.rotation.of_firsts[at..]), of_seconds),
        );
    }
}
