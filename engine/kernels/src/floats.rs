//! Vectors of floats: moving them to and from slices, and the functions built on the exponential.

use std::cell::Cell;
use std::f32::consts::LOG2_E;

use crate::isa::Isa;

/// The length of a row of floats must be a multiple of this, which is whole vectors in every instruction set.
pub const FLOAT_GROUP: usize = 16;

/// A type that is laid out as an `f32`.
pub(crate) trait Stored {}
impl Stored for f32 {}
impl Stored for Cell<f32> {}

pub(crate) trait Floats: Isa {
    /// The first floats of `from`.
    #[inline(always)]
    fn read<T: Stored>(self, from: &[T]) -> Self::Float {
        assert!(from.len() >= Self::LANES);
        // SAFETY: the slice holds a vector's worth of floats.
        self.bits_as_float(unsafe { self.load(from.as_ptr().cast()) })
    }

    #[inline(always)]
    fn write(self, to: &[Cell<f32>], vector: Self::Float) {
        assert!(to.len() >= Self::LANES);
        // SAFETY: the slice holds a vector's worth of floats, and cells may be written through a shared borrow.
        unsafe { to.as_ptr().cast_mut().cast::<Self::Float>().write_unaligned(vector) }
    }

    /// [`Isa::mul_add`], kept in the order written: see [`Isa::pin`].
    #[inline(always)]
    fn pinned_mul_add(self, a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float {
        self.bits_as_float(self.pin(self.float_bits(self.mul_add(a, b, c))))
    }

    #[inline(always)]
    fn zero(self) -> Self::Float {
        self.splat_float(0.0)
    }

    #[inline(always)]
    fn sum(self, vector: Self::Float) -> f32 {
        self.sum_each([vector; 4])[0]
    }

    /// The lanes, repeated if there are fewer than a group.
    #[inline(always)]
    fn lanes(self, vector: Self::Float) -> [f32; FLOAT_GROUP] {
        let mut lanes = [0.0; FLOAT_GROUP];
        for cells in Cell::from_mut(lanes.as_mut_slice()).as_slice_of_cells().chunks_exact(Self::LANES) {
            self.write(cells, vector);
        }
        lanes
    }

    /// Two to a power of at most 100, within two parts in ten million. Zero for a power below -60, which keeps
    /// slow denormal numbers out of what follows.
    #[inline(always)]
    fn exp2(self, power: Self::Float) -> Self::Float {
        // Adding this leaves a small number's nearest integer in the low bits.
        let rounder = self.splat_float(12_582_912.0);
        let rounded = self.add(power, rounder);
        let fraction = self.sub(power, self.sub(rounded, rounder));
        // A least-squares fit on -0.5..0.5 that is exact at zero.
        let mut series = self.splat_float(0.001_321_867_5);
        for coefficient in [0.009_671_703, 0.055_508_93, 0.240_222_38, 0.693_146_9, 1.0] {
            series = self.mul_add(series, fraction, self.splat_float(coefficient));
        }
        let bits = self.add_int(self.float_bits(series), self.shift_left(self.float_bits(rounded), 23));
        self.where_greater(power, self.splat_float(-60.0), self.bits_as_float(bits))
    }

    /// `value` times the logistic function of `x`.
    #[inline(always)]
    fn times_sigmoid(self, value: Self::Float, x: Self::Float) -> Self::Float {
        let power = self.min(self.mul(x, self.splat_float(-LOG2_E)), self.splat_float(60.0));
        self.div(value, self.add(self.exp2(power), self.splat_float(1.0)))
    }
}

impl<I: Isa> Floats for I {}
