//! Every product kernel against a scalar loop.

use crate::support::formats::{dequantize, factor_offsets};
use crate::support::{bits, cells, kernels_under_test, random, rounded_to_eight_bits, shares};
use fastrand::Rng;
use half::f16;
use numaserve_kernels::{
    Format, INPUT_BLOCK, InputBlock, Kernels, Product, Rounding, Routing, Scratch, Shape, Streaming,
};

/// As a share of the terms that make an output.
const TOLERANCE: f64 = 2e-6;

struct Case {
    format: Format,
    shape: Shape,
    weights: Vec<u8>,
    inputs: Vec<f32>,
    /// For each output: its matrix and its input.
    routes: Vec<(usize, usize)>,
    bias: Option<Vec<f32>>,
    streaming: Streaming,
}

impl Case {
    fn random(
        rng: &mut Rng,
        format: Format,
        rows: usize,
        blocks: usize,
        matrices: usize,
        inputs: usize,
    ) -> Self {
        let shape = Shape::new(format, rows, blocks * format.block_weights()).unwrap();
        let mut weights = vec![0; matrices * rows * shape.row_bytes()];
        rng.fill(&mut weights);
        let routes = (0..inputs).map(|input| (0, input)).collect();
        let inputs = (0..inputs * shape.columns()).map(|_| (rng.f32() - 0.5) * 8.0).collect();
        let mut case =
            Self { format, shape, weights, inputs, routes, bias: None, streaming: Streaming::default() };
        case.set_factors(|| (rng.f32() - 0.5) * 0.02);
        case
    }

    fn set_factors(&mut self, mut next: impl FnMut() -> f32) {
        for block in self.weights.chunks_mut(self.format.block_bytes()) {
            if self.format == Format::MXFP4 {
                block[0] = (next().abs().max(1e-8).to_bits() >> 23).to_le_bytes()[0];
            }
            for &at in factor_offsets(self.format) {
                block[at..at + 2].copy_from_slice(&f16::from_f32(next()).to_le_bytes());
            }
        }
    }

    fn packed(&self) -> Vec<u8> {
        let pack = |rows| {
            let mut packed = vec![0xa5; self.shape.packed_bytes()];
            self.shape.pack(rows, &mut packed);
            packed
        };
        self.weights.chunks(self.shape.rows() * self.shape.row_bytes()).flat_map(pack).collect()
    }

    /// Runs the product in `parts`, one after another.
    fn run(&self, kernels: Kernels, parts: usize) -> Vec<f32> {
        let weights = &self.packed();
        let mut inputs = vec![InputBlock::default(); self.inputs.len() / INPUT_BLOCK];
        kernels.quantize(self.format, &self.inputs, &mut inputs);
        let mut routing = Routing::default();
        let matrices = weights.len() / self.shape.packed_bytes();
        routing.set(matrices, self.routes.iter().copied());
        let mut result = vec![f32::NAN; self.routes.len() * self.shape.rows()];
        let outputs = cells(&mut result);
        let (bias, streaming) = (self.bias.as_deref(), self.streaming);
        let product = Product {
            shape: self.shape,
            held: 0..self.shape.tiles(),
            weights,
            inputs: &inputs,
            routing: &routing,
            bias,
            streaming,
            outputs,
        };
        let mut scratch = Scratch::default();
        shares(product.tiles(), parts).for_each(|tiles| kernels.multiply(&product, tiles, &mut scratch));
        result
    }

    /// Each output, with the size of the terms that made it, which is what rounding scales with.
    fn reference(&self, Rounding { values, by_pairs, .. }: Rounding) -> Vec<(f64, f64)> {
        let (rows, columns) = (self.shape.rows(), self.shape.columns());
        let weights = dequantize(self.format, &self.weights);
        let inputs: Vec<f64> =
            self.inputs.chunks(values).flat_map(|block| rounded_to_eight_bits(block, by_pairs)).collect();
        let dot = |row: &[(f64, f64)], input: &[f64]| {
            row.iter().zip(input).fold((0.0, 0.0), |(sum, size), ((value, minimum), x)| {
                (sum + (value - minimum) * x, size + (value.abs() + minimum.abs()) * x.abs())
            })
        };
        let outputs_of = |&(matrix, input): &(usize, usize)| {
            let input = &inputs[input * columns..][..columns];
            weights.chunks(columns).skip(matrix * rows).take(rows).map(move |row| dot(row, input))
        };
        self.routes.iter().flat_map(outputs_of).collect()
    }

    fn assert_matches_reference(&self, all: &[Kernels]) {
        for &kernels in all {
            let reference = self.reference(kernels.rounding(self.format));
            for (index, (got, (wanted, size))) in self.run(kernels, 1).iter().zip(&reference).enumerate() {
                assert!(
                    (f64::from(*got) - wanted).abs() <= TOLERANCE * size,
                    "{} {:?} with {} routes: output {index} is {got}, not {wanted}",
                    kernels.name(),
                    self.shape,
                    self.routes.len(),
                );
            }
        }
    }
}

#[test]
fn dense_products_match_below_at_and_above_every_tile_edge() {
    let (all, rng) = (kernels_under_test(), &mut Rng::with_seed(1));
    for format in Format::ALL {
        for (rows, inputs) in
            [1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 49].into_iter().flat_map(|r| [(r, 1), (r, 7)])
        {
            Case::random(rng, format, rows, 1, 1, inputs).assert_matches_reference(&all);
        }
        for inputs in 1..=17 {
            Case::random(rng, format, 19, 2, 1, inputs).assert_matches_reference(&all);
        }
    }
}

#[test]
fn rows_longer_than_a_panel_and_batches_larger_than_the_cache_match() {
    let (all, rng) = (kernels_under_test(), &mut Rng::with_seed(2));
    for format in Format::ALL {
        let blocks = 2304 / format.block_weights();
        Case::random(rng, format, 18, blocks, 1, 5).assert_matches_reference(&all);
        Case::random(rng, format, 18, blocks + 1, 1, 2).assert_matches_reference(&all);
        Case::random(rng, format, 2, blocks, 1, 19).assert_matches_reference(&all);
    }
    Case::random(rng, Format::Q4_K, 2, 9, 1, 97).assert_matches_reference(&all);
    Case::random(rng, Format::Q8_0, 2, 35, 1, 9).assert_matches_reference(&all);
    // More inputs than one group of routes holds.
    Case::random(rng, Format::Q8_0, 17, 1, 1, 515).assert_matches_reference(&all);
}

#[test]
fn the_extremes_of_each_format_do_not_saturate() {
    let (all, rng) = (kernels_under_test(), &mut Rng::with_seed(3));
    // Between them, these bytes give the largest and the smallest weight and scale of every format.
    for (format, byte) in
        Format::ALL.into_iter().flat_map(|f| [0x00, 0x77, 0x7f, 0x80, 0xff].map(|byte| (f, byte)))
    {
        for (inputs, factor) in [(4, 1.0), (6, -65504.0), (1, 6e-8), (9, 1.0), (17, 1.0)] {
            let mut case = Case::random(rng, format, 2, 1, 1, inputs);
            case.weights.fill(byte);
            if format == Format::Q6_K && byte == 0 {
                case.weights.chunks_mut(210).for_each(|block| block[192..208].fill(0x80));
            }
            if format == Format::NVFP4 && byte >= 0x7f {
                case.weights
                    .chunks_mut(36)
                    .for_each(|block| block[..4].copy_from_slice(&[0x7e, 0x01, 0x7f, 0x08]));
            }
            case.set_factors(|| factor);
            let patterns =
                [[3.0, 3.0], [-66.5, -67.5], [1e20, -1e20], [0.0, 0.0], [1e-38, 1e-40], [1e-12, 0.0]];
            for (input, pattern) in case.inputs.chunks_mut(case.shape.columns()).zip(patterns) {
                input.chunks_mut(2).for_each(|pair| pair.copy_from_slice(&pattern));
            }
            case.assert_matches_reference(&all);
        }
    }
}

fn experts(rng: &mut Rng, format: Format) -> Case {
    let mut case = Case::random(rng, format, 37, 1, 6, 9);
    // Expert 4 gets nothing, and the others from one route to more than two register tiles of them.
    let chosen = [0; 19].into_iter().chain([1; 5]).chain([2; 3]).chain([3, 5, 5]);
    case.routes = chosen.map(|expert| (expert, rng.usize(..9))).collect();
    rng.shuffle(&mut case.routes);
    case
}

#[test]
fn expert_products_match_with_crowded_lone_and_unused_experts() {
    let (all, rng) = (kernels_under_test(), &mut Rng::with_seed(4));
    Format::ALL.into_iter().for_each(|format| experts(rng, format).assert_matches_reference(&all));
}

#[test]
fn the_bits_do_not_depend_on_the_split_or_the_batch() {
    let rng = &mut Rng::with_seed(5);
    for (kernels, format) in kernels_under_test().into_iter().flat_map(|k| Format::ALL.map(|f| (k, f))) {
        let mut case = experts(rng, format);
        let whole = bits(&case.run(kernels, 1));
        for parts in [2, 7, 20] {
            assert_eq!(bits(&case.run(kernels, parts)), whole, "{} {format:?} in {parts}", kernels.name());
        }
        for streaming in Streaming::ALL {
            case.streaming = streaming;
            assert_eq!(bits(&case.run(kernels, 1)), whole, "{} {format:?}, {streaming:?}", kernels.name());
        }
        let crowded = case.routes.iter().position(|route| route.0 == 0).unwrap();
        case.routes = vec![case.routes[crowded]];
        assert_eq!(bits(&case.run(kernels, 1)), whole[crowded * 37..][..37], "{} {format:?}", kernels.name());
    }
}

#[test]
fn each_expert_adds_its_own_bias() {
    let rng = &mut Rng::with_seed(7);
    for kernels in kernels_under_test() {
        let (mut case, bias) = (experts(rng, Format::MXFP4), random(rng, 6 * 37, 1.0));
        let added = case.routes.iter().flat_map(|(expert, _)| &bias[expert * 37..][..37]);
        let wanted: Vec<_> = case.run(kernels, 1).iter().zip(added).map(|(sum, bias)| sum + bias).collect();
        case.bias = Some(bias);
        assert_eq!(bits(&case.run(kernels, 7)), bits(&wanted), "{}", kernels.name());
    }
}

#[test]
fn a_packed_row_comes_back_as_it_was() {
    let rng = &mut Rng::with_seed(6);
    for format in Format::ALL {
        let case = Case::random(rng, format, 35, 3, 1, 0);
        let packed = case.packed();
        for (index, original) in case.weights.chunks(case.shape.row_bytes()).enumerate() {
            let mut row = vec![0; original.len()];
            case.shape.unpack_row(&packed, index, &mut row);
            assert_eq!(row, original, "{format:?} row {index}");
        }
    }
}

#[test]
fn a_trial_of_amx_finds_the_bits_of_vnni_and_leaves_other_kernels_alone() {
    for kernels in kernels_under_test() {
        let kept = kernels.where_amx_wins().unwrap().name();
        assert!(kept == kernels.name() || (kernels.name(), kept) == ("avx512-amx", "avx512-vnni"));
    }
}

/// The control: the kernels get other weights than the scalar loop, as they would with a wrong mask.
#[test]
fn two_wrong_bits_are_noticed_in_every_format() {
    let rng = &mut Rng::with_seed(9);
    for (kernels, format) in kernels_under_test().into_iter().flat_map(|k| Format::ALL.map(|f| (k, f))) {
        let mut case = Case::random(rng, format, 3, 1, 1, 17);
        let reference = case.reference(kernels.rounding(format));
        case.weights.chunks_mut(format.block_bytes()).for_each(|block| block[16] ^= 0x11);
        let is_wrong =
            |(&got, &(wanted, size)): (&f32, &(f64, f64))| (f64::from(got) - wanted).abs() > TOLERANCE * size;
        assert!(case.run(kernels, 1).iter().zip(&reference).any(is_wrong), "{} {format:?}", kernels.name());
    }
}
