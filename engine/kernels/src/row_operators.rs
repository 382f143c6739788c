//! The small operators, a row at a time. Lengths are multiples of [`FLOAT_GROUP`].

use std::cell::Cell;

use crate::floats::{FLOAT_GROUP, Floats};
use crate::input::{INPUT_BLOCK, InputBlock, quantize};
use crate::isa::{Isa, Kernel, Kernels, with_isa};
use crate::layout::Format;

#[derive(Clone, Copy, Debug)]
pub enum Norm {
    /// Divides by the root of the mean square plus `epsilon`.
    Rms { epsilon: f32 },
    /// Divides by the row's length as a vector, or by `epsilon` if that is larger.
    L2 { epsilon: f32 },
}

/// How a gate weighs the values that it stands beside.
#[derive(Clone, Copy, Debug)]
pub enum Gate {
    Sigmoid,
    Silu,
    /// By the usual approximation with tanh.
    Gelu,
    /// gpt-oss's: both halves are limited, the sigmoid is steeper, and the other half gains one.
    ClampedSilu {
        steepness: f32,
        limit: f32,
    },
}

/// What is done to each value of a row.
#[derive(Clone, Copy)]
pub enum Operand<'a> {
    Add(&'a [Cell<f32>]),
    Multiply(&'a [Cell<f32>]),
    Scale(f32),
}

impl Kernels {
    /// `output` may be `input` or the operand.
    pub fn combine(self, input: &[Cell<f32>], operand: Operand, output: &[Cell<f32>]) {
        assert!(input.len().is_multiple_of(FLOAT_GROUP) && output.len() == input.len());
        with_isa!(self, isa => isa.run(Combine { input, operand, output }));
    }

    /// Normalizes `input`, and multiplies it by `factor` and any `weights`. `output` may be `input` itself.
    pub fn normalize(
        self,
        norm: Norm,
        input: &[Cell<f32>],
        factor: f32,
        weights: Option<&[f32]>,
        output: &[Cell<f32>],
    ) {
        assert!(input.len().is_multiple_of(FLOAT_GROUP) && output.len() == input.len());
        assert!(weights.is_none_or(|weights| weights.len() == input.len()));
        with_isa!(self, isa => isa.run(Normalize { norm, input, factor, weights, output }));
    }

    /// `output` may be either of the others.
    pub fn gate(self, kind: Gate, gates: &[Cell<f32>], values: &[Cell<f32>], output: &[Cell<f32>]) {
        assert!(output.len().is_multiple_of(FLOAT_GROUP) && [gates.len(), values.len()] == [output.len(); 2]);
        with_isa!(self, isa => isa.run(Gated { kind, gates, values, output }));
    }

    /// Quantizes the gated values without storing them as floats.
    pub fn quantize_gated(
        self,
        format: Format,
        kind: Gate,
        gates: &[f32],
        values: &[f32],
        blocks: &mut [InputBlock],
    ) {
        assert!(gates.len() == values.len() && gates.len() == blocks.len() * INPUT_BLOCK);
        with_isa!(self, isa => isa.run(QuantizeGated { format, kind, gates, values, blocks }));
    }

    /// The sum of `exp((logit - top) / temperature)` over the logits above `floor`. Any length will do.
    pub fn total_odds(self, logits: &[f32], floor: f32, top: f32, temperature: f32) -> f32 {
        let mut total = 0.0;
        with_isa!(self, isa => isa.run(TotalOdds { logits, floor, top, temperature, total: &mut total }));
        total
    }

    /// Adds up rows that begin `stride` floats apart, each times its weight.
    pub fn weighted_sum(self, rows: &[f32], stride: usize, weights: &[f32], output: &[Cell<f32>]) {
        assert!(output.len().is_multiple_of(FLOAT_GROUP));
        with_isa!(self, isa => isa.run(WeightedSum { rows, stride, weights, output }));
    }
}

struct Combine<'a> {
    input: &'a [Cell<f32>],
    operand: Operand<'a>,
    output: &'a [Cell<f32>],
}

impl<I: Isa> Kernel<I> for Combine<'_> {
    #[inline(always)]
    fn run(self, isa: I) {
        let pairs = self.input.chunks_exact(I::LANES).zip(self.output.chunks_exact(I::LANES));
        for (index, (values, output)) in pairs.enumerate() {
            let values = isa.read(values);
            let combined = match self.operand {
                Operand::Add(terms) => isa.add(values, isa.read(&terms[index * I::LANES..])),
                Operand::Multiply(factors) => isa.mul(values, isa.read(&factors[index * I::LANES..])),
                Operand::Scale(factor) => isa.mul(values, isa.splat_float(factor)),
            };
            isa.write(output, combined);
        }
    }
}

struct Normalize<'a> {
    norm: Norm,
    input: &'a [Cell<f32>],
    factor: f32,
    weights: Option<&'a [f32]>,
    output: &'a [Cell<f32>],
}

impl<I: Isa> Kernel<I> for Normalize<'_> {
    #[inline(always)]
    fn run(self, isa: I) {
        let Self { norm, input, factor, weights, output } = self;
        // Two sums take turns, so that each addition need not wait for the last.
        let (mut squares, mut other) = (isa.zero(), isa.zero());
        for values in input.chunks_exact(I::LANES) {
            let values = isa.read(values);
            (squares, other) = (other, isa.mul_add(values, values, squares));
        }
        let squares = isa.sum(isa.add(squares, other));
        let scale = isa.splat_float(match norm {
            Norm::Rms { epsilon } => factor / (squares / input.len() as f32 + epsilon).sqrt(),
            Norm::L2 { epsilon } => factor / squares.sqrt().max(epsilon),
        });
        let pairs = input.chunks_exact(I::LANES).zip(output.chunks_exact(I::LANES));
        if let Some(weights) = weights {
            for ((values, output), weights) in pairs.zip(weights.chunks_exact(I::LANES)) {
                isa.write(output, isa.mul(isa.mul(isa.read(values), scale), isa.read(weights)));
            }
        } else {
            for (values, output) in pairs {
                isa.write(output, isa.mul(isa.read(values), scale));
            }
        }
    }
}

struct Gated<'a> {
    kind: Gate,
    gates: &'a [Cell<f32>],
    values: &'a [Cell<f32>],
    output: &'a [Cell<f32>],
}

impl<I: Isa> Kernel<I> for Gated<'_> {
    #[inline(always)]
    fn run(self, isa: I) {
        let inputs = self.gates.chunks_exact(I::LANES).zip(self.values.chunks_exact(I::LANES));
        for ((gates, values), output) in inputs.zip(self.output.chunks_exact(I::LANES)) {
            isa.write(output, gate(isa, self.kind, isa.read(gates), isa.read(values)));
        }
    }
}

struct QuantizeGated<'a> {
    format: Format,
    kind: Gate,
    gates: &'a [f32],
    values: &'a [f32],
    blocks: &'a mut [InputBlock],
}

impl<I: Isa> Kernel<I> for QuantizeGated<'_> {
    #[inline(always)]
    fn run(self, isa: I) {
        /// Whole blocks of every format.
        const STRETCH: usize = 8 * INPUT_BLOCK;
        let mut gated = [0.0; STRETCH];
        let stretches = self.gates.chunks(STRETCH).zip(self.values.chunks(STRETCH));
        for ((gates, values), blocks) in stretches.zip(self.blocks.chunks_mut(STRETCH / INPUT_BLOCK)) {
            let cells = Cell::from_mut(gated.as_mut_slice()).as_slice_of_cells().chunks_exact(I::LANES);
            for ((gates, values), cells) in
                gates.chunks_exact(I::LANES).zip(values.chunks_exact(I::LANES)).zip(cells)
            {
                isa.write(cells, gate(isa, self.kind, isa.read(gates), isa.read(values)));
            }
            quantize(isa, self.format, &gated[..gates.len()], blocks);
        }
    }
}

#[inline(always)]
fn gate<I: Isa>(isa: I, kind: Gate, gate: I::Float, value: I::Float) -> I::Float {
    match kind {
        Gate::Sigmoid => isa.times_sigmoid(value, gate),
        Gate::Silu => isa.times_sigmoid(isa.mul(gate, value), gate),
        Gate::Gelu => {
            // (1 + tanh(x)) / 2 is the sigmoid of 2x.
            const SLOPE: f32 = 1.595_769_2;
            let slope =
                isa.mul_add(isa.mul(gate, gate), isa.splat_float(SLOPE * 0.044_715), isa.splat_float(SLOPE));
            isa.times_sigmoid(isa.mul(gate, value), isa.mul(gate, slope))
        }
        Gate::ClampedSilu { steepness, limit } => {
            let gate = isa.min(gate, isa.splat_float(limit));
            let value = isa.max(isa.min(value, isa.splat_float(limit)), isa.splat_float(-limit));
            isa.times_sigmoid(isa.mul_add(gate, value, gate), isa.mul(gate, isa.splat_float(steepness)))
        }
    }
}

struct WeightedSum<'a> {
    rows: &'a [f32],
    stride: usize,
    weights: &'a [f32],
    output: &'a [Cell<f32>],
}

impl<I: Isa> Kernel<I> for WeightedSum<'_> {
    #[inline(always)]
    fn run(self, isa: I) {
        // Row by row, since one stream at a time is what memory reads fastest.
        for (index, &weight) in self.weights.iter().enumerate() {
            let row = &self.rows[index * self.stride..][..self.output.len()];
            for (values, output) in row.chunks_exact(I::LANES).zip(self.output.chunks_exact(I::LANES)) {
                let so_far = if index == 0 { isa.zero() } else { isa.read(output) };
                isa.write(output, isa.mul_add(isa.read(values), isa.splat_float(weight), so_far));
            }
        }
    }
}

struct TotalOdds<'a> {
    logits: &'a [f32],
    floor: f32,
    top: f32,
    temperature: f32,
    total: &'a mut f32,
}

impl<I: Isa> Kernel<I> for TotalOdds<'_> {
    #[inline(always)]
    fn run(self, isa: I) {
        let (floor, top) = (isa.splat_float(self.floor), isa.splat_float(self.top));
        let scale = isa.splat_float(std::f32::consts::LOG2_E / self.temperature);
        let (whole, mut last, mut total) =
            (self.logits.chunks_exact(I::LANES), [f32::NEG_INFINITY; FLOAT_GROUP], isa.zero());
        last[..whole.remainder().len()].copy_from_slice(whole.remainder());
        for logits in whole.chain([last.as_slice()]) {
            let logits = isa.read(logits);
            total = isa
                .add(total, isa.where_greater(logits, floor, isa.exp2(isa.mul(isa.sub(logits, top), scale))));
        }
        *self.total = isa.sum(total);
    }
}
