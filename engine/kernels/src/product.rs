//! A whole matrix product, dense or by experts, cut into the strips that the inner loops take.

use std::cell::Cell;
use std::ops::Range;

use crate::MOST_EXACT_TOKENS;
use crate::accumulate::{
    Accumulate, AccumulateInAmx, CACHE_LINE, Strip, Sums, TILES, Unpack, VECTORS, tiles_of,
};
use crate::formats::{self, Panel, SignsApart, Unpacked, Weights};
use crate::input::{INPUT_BLOCK, InputBlock};
use crate::isa::{AMX_INPUTS, Amx, Isa, Kernels, prefetch, with_constant, with_isa};
use crate::layout::{Format, Shape, TILE_ROWS};
use crate::routing::{Part, Route, Routing};
use crate::scratch::{PANEL_BYTES, Scratch};
use crate::streaming::Streaming;

/// Up to this many inputs, unpacking in registers costs less than writing a panel.
const MOST_DIRECT_INPUTS: usize = 4;
/// The groups in a run of [`Product::in_passes`], which later passes find in the first-level cache.
const RUN_GROUPS: usize = 8;
/// The inputs that meet one panel after another should stay in the second-level cache.
const INPUT_CACHE_BYTES: usize = 320 << 10;

pub struct Product<'a> {
    pub shape: Shape,
    /// The tiles of each matrix that it computes. Its other outputs are left alone.
    pub held: Range<usize>,
    /// Those tiles, packed, one matrix after another.
    pub weights: &'a [u8],
    /// Rows of `shape.columns()` values, quantized for the shape's format.
    pub inputs: &'a [InputBlock],
    pub routing: &'a Routing,
    /// Added to the outputs: a value for each row of each matrix.
    pub bias: Option<&'a [f32]>,
    pub streaming: Streaming,
    /// Rows of `shape.rows()` values. Cells, because threads write different parts of each row.
    pub outputs: &'a [Cell<f32>],
}

impl Kernels {
    /// Computes the outputs of some of a product's [tiles](Product::tiles).
    pub fn multiply(self, product: &Product, tiles: Range<usize>, scratch: &mut Scratch) {
        for part in product.parts(tiles) {
            self.multiply_part(product, part, scratch);
        }
    }

    /// An output's bits do not depend on which other tiles and routes its part has.
    pub fn multiply_part(self, product: &Product, part: Part, scratch: &mut Scratch) {
        let is_wanted = |&(_, formats): &(_, u32)| {
            formats & product.shape.format.bit() != 0 && part.routes.len() >= AMX_INPUTS
        };
        let amx = self.amx.filter(is_wanted).map(|(amx, _)| amx);
        with_isa!(self, isa => product.multiply(isa, amx, part, scratch));
    }

    /// How many tiles a product of many inputs takes in one pass. Fewer take as long.
    pub fn tiles_at_once(self) -> usize {
        fn of<I: Isa>(_: I) -> usize {
            tiles_of::<I>(VECTORS)
        }
        with_isa!(self, isa => of(isa))
    }
}

impl<'a> Product<'a> {
    /// The units of work: every held tile, for every group of inputs that share a matrix. No two write the same output.
    pub fn tiles(&self) -> usize {
        self.routing.groups() * self.held.len()
    }

    /// Cuts a run of those into a part for each group. A part counts its tiles from the top of its matrix.
    pub fn parts(&self, tiles: Range<usize>) -> impl Iterator<Item = Part<'a>> + use<'a> {
        let first = self.held.start;
        let parts = self.routing.parts(self.held.len(), tiles);
        parts.map(move |part| Part { tiles: first + part.tiles.start..first + part.tiles.end, ..part })
    }

    fn multiply<I: Isa>(&self, isa: I, amx: Option<Amx>, part: Part, scratch: &mut Scratch) {
        match self.shape.format {
            Format::Q4_0 => self.multiply_as::<I, Unpacked<formats::Q40>>(isa, amx, part, scratch),
            Format::Q5_0 => self.multiply_as::<I, Unpacked<formats::Q50>>(isa, amx, part, scratch),
            Format::IQ4_NL => self.multiply_as::<I, Unpacked<formats::Iq4Nl>>(isa, amx, part, scratch),
            Format::IQ4_XS => self.multiply_as::<I, Unpacked<formats::Iq4Xs>>(isa, amx, part, scratch),
            Format::MXFP4 => self.multiply_as::<I, Unpacked<formats::Mxfp4>>(isa, amx, part, scratch),
            Format::Q4_K => self.multiply_as::<I, Unpacked<formats::Q4K>>(isa, amx, part, scratch),
            Format::Q5_K => self.multiply_as::<I, Unpacked<formats::Q5K>>(isa, amx, part, scratch),
            Format::Q6_K => self.multiply_as::<I, Unpacked<formats::Q6K>>(isa, amx, part, scratch),
            Format::Q4_1 => self.multiply_as::<I, Unpacked<formats::Q41>>(isa, amx, part, scratch),
            Format::Q5_1 => self.multiply_as::<I, Unpacked<formats::Q51>>(isa, amx, part, scratch),
            Format::Q2_K => self.multiply_as::<I, Unpacked<formats::Q2K>>(isa, amx, part, scratch),
            Format::Q3_K => self.multiply_as::<I, Unpacked<formats::Q3K>>(isa, amx, part, scratch),
            Format::IQ2_XXS => self.multiply_as::<I, Unpacked<formats::Iq2Xxs>>(isa, amx, part, scratch),
            Format::IQ2_XS => self.multiply_as::<I, Unpacked<formats::Iq2Xs>>(isa, amx, part, scratch),
            Format::IQ2_S => self.multiply_as::<I, Unpacked<formats::Iq2S>>(isa, amx, part, scratch),
            Format::IQ3_XXS => self.multiply_as::<I, Unpacked<formats::Iq3Xxs>>(isa, amx, part, scratch),
            Format::IQ3_S => self.multiply_as::<I, Unpacked<formats::Iq3S>>(isa, amx, part, scratch),
            Format::NVFP4 => self.multiply_as::<I, Unpacked<formats::Nvfp4>>(isa, amx, part, scratch),
            Format::Q8_0 => {
                if const { I::PAIRS_SATURATE } {
                    self.multiply_as::<I, SignsApart>(isa, amx, part, scratch);
                } else {
                    self.multiply_as::<I, Unpacked<formats::Q80>>(isa, amx, part, scratch);
                }
            }
        }
    }

    fn multiply_as<I: Isa, P: Panel>(&self, isa: I, amx: Option<Amx>, part: Part, scratch: &mut Scratch) {
        let Part { matrix, tiles: own, routes } = part;
        let has_other_streams = self.streaming.has_two_streams != (tiles_of::<I>(VECTORS) == TILES);
        // With a grid, arithmetic is the limit however the weights are read.
        if const { !P::Packed::HAS_GRID } && routes.len() == 1 && has_other_streams {
            // The usual vectors make two streams in AVX-512 and one elsewhere. These make the other number.
            if const { I::LANES == TILE_ROWS } {
                self.direct::<I, P::Packed, 1, 1>(isa, matrix, own, routes);
            } else {
                self.direct::<I, P::Packed, { 2 * VECTORS }, 1>(isa, matrix, own, routes);
            }
        } else if const { I::LANES < TILE_ROWS && P::GROUPS == 1 } && routes.len() == 2 && has_other_streams {
            // Large blocks would spill their sums.
            self.direct::<I, P::Packed, { 2 * VECTORS }, 2>(isa, matrix, own, routes);
        } else if routes.len() <= MOST_DIRECT_INPUTS {
            with_constant!(N = routes.len(), [1, 2, 3, 4] => self.direct::<I, P::Packed, VECTORS, N>(isa, matrix, own, routes));
        } else if routes.len() <= P::MOST_PASSES * MOST_DIRECT_INPUTS {
            self.in_passes::<I, P::Packed>(isa, matrix, own, routes);
        } else {
            let input_bytes = self.shape.columns / INPUT_BLOCK * size_of::<InputBlock>();
            let passes = (routes.len() * input_bytes).div_ceil(INPUT_CACHE_BYTES);
            for routes in
                routes.chunks(routes.len().div_ceil(passes).next_multiple_of(inputs_at_once::<I>(amx)))
            {
                for pair in strips(own.clone(), tiles_of::<I>(VECTORS)) {
                    self.through_panels::<I, P>(isa, amx, matrix, pair, routes, scratch);
                }
            }
        }
    }

    /// Reads each weight once, straight from memory.
    fn direct<I: Isa, W: Weights, const V: usize, const N: usize>(
        &self,
        isa: I,
        matrix: usize,
        tiles: Range<usize>,
        routes: &[Route],
    ) {
        let inputs = self.inputs_within(routes, 0..self.shape.columns / INPUT_BLOCK);
        // The choice was timed for one token. With more, the CPU's own prefetcher falls behind on a single stream.
        let prefetches = self.streaming.prefetches || N > 1 && tiles_of::<I>(V) == 1;
        for pair in strips(tiles, tiles_of::<I>(V)) {
            let strip = &Strip::<W>::new(pair.map(|tile| self.tile(matrix, tile))).prefetched_if(prefetches);
            let mut sums = [Sums::default(); N];
            isa.run(Accumulate::<W, V, N, true> { strip, inputs, sums: &mut sums });
            self.store(matrix, &pair[..tiles_of::<I>(V)], routes, &sums);
        }
    }

    /// For the few tokens of a draft, which are still bound by memory: each few of the inputs take a short run
    /// of weights in turn, and fetch a share of the next.
    fn in_passes<I: Isa, W: Weights>(&self, isa: I, matrix: usize, tiles: Range<usize>, routes: &[Route]) {
        let all_groups = self.shape.columns / INPUT_BLOCK;
        let each = routes.len().div_ceil(routes.len().div_ceil(MOST_DIRECT_INPUTS));
        for pair in strips(tiles, tiles_of::<I>(VECTORS)) {
            let mut sums = [Sums::default(); MOST_EXACT_TOKENS];
            let sums = &mut sums[..routes.len()];
            for first in (0..all_groups).step_by(RUN_GROUPS) {
                let groups = first..all_groups.min(first + RUN_GROUPS);
                let bytes =
                    groups.start / W::GROUPS * W::BLOCK_BYTES..groups.end / W::GROUPS * W::BLOCK_BYTES;
                let run = pair.map(|tile| &self.tile(matrix, tile)[bytes.clone()]);
                for (pass, (routes, sums)) in routes.chunks(each).zip(sums.chunks_mut(each)).enumerate() {
                    let strip = &Strip::<W>::new(run).fetching_next_run_of(pass % tiles_of::<I>(VECTORS));
                    with_constant!(N = routes.len(), [1, 2, 3, 4] => {
                        let inputs = self.inputs_within(routes, groups.clone());
                        let sums = sums.try_into().expect("there is a sum for each route");
                        isa.run(Accumulate::<W, VECTORS, N, true> { strip, inputs, sums });
                    });
                }
            }
            self.store(matrix, &pair[..tiles_of::<I>(VECTORS)], routes, sums);
        }
    }

    /// Unpacks a strip a panel at a time, and runs every input over each panel.
    fn through_panels<I: Isa, P: Panel>(
        &self,
        isa: I,
        amx: Option<Amx>,
        matrix: usize,
        pair: [usize; TILES],
        routes: &[Route],
        Scratch { panel, sums, .. }: &mut Scratch,
    ) {
        sums.clear();
        sums.resize(routes.len(), Sums::default());
        // Nine inputs go faster as three threes than with one left over.
        let batch_count = routes.len().div_ceil(inputs_at_once::<I>(amx));
        let each = routes.len().div_ceil(batch_count);
        let all_groups = self.shape.columns / INPUT_BLOCK;
        let panel_groups = P::GROUPS << (PANEL_BYTES / tiles_of::<I>(VECTORS) / P::BLOCK_BYTES).ilog2();
        for first in (0..all_groups).step_by(panel_groups) {
            let groups = first..all_groups.min(first + panel_groups);
            let (is_last, tiles) = (groups.end == all_groups, &pair[..tiles_of::<I>(VECTORS)]);
            let [start, end] =
                [groups.start, groups.end].map(|group| group / P::GROUPS * P::Packed::BLOCK_BYTES);
            let packed = pair.map(|tile| &self.tile(matrix, tile)[start..end]);
            let tile_bytes = groups.len() / P::GROUPS * P::BLOCK_BYTES;
            let panel = &mut panel.0[..tiles_of::<I>(VECTORS) * tile_bytes];
            isa.run(Unpack::<P> { strip: &Strip::new(packed), panel });
            let strip = &Strip::<P>::new([&panel[..tile_bytes], &panel[panel.len() - tile_bytes..]]);

            // The next panel's weights follow these in memory: fetch a share of them before each batch.
            let share = (end - start).div_ceil(CACHE_LINE).div_ceil(batch_count);
            let batches = routes.chunks(each).zip(sums.chunks_mut(each));
            for (batch, (routes, sums)) in batches.enumerate() {
                for tile in &packed[..tiles_of::<I>(VECTORS)] {
                    let next = tile.as_ptr_range().end.wrapping_add(batch * share * CACHE_LINE);
                    (0..share).for_each(|line| prefetch(next.wrapping_add(line * CACHE_LINE)));
                }
                // Each output is on a line of its own, which is fetched while its sum is finished.
                for route in routes.iter().filter(|_| is_last) {
                    for tile in tiles {
                        let first = self
                            .outputs
                            .as_ptr()
                            .wrapping_add(route.output * self.shape.rows + tile * TILE_ROWS);
                        prefetch(first.wrapping_add(TILE_ROWS - 1).cast());
                    }
                }
                if const { I::LANES == TILE_ROWS }
                    && let Some(amx) = amx
                {
                    let inputs = &self.inputs_within::<AMX_INPUTS>(routes, groups.clone())[..routes.len()];
                    isa.run(AccumulateInAmx { amx, strip, inputs, sums });
                } else {
                    with_constant!(N = routes.len(), [1, 2, 3, 4, 5, 6] => if const { N <= I::PANEL_INPUTS } {
                        let inputs = self.inputs_within(routes, groups.clone());
                        let sums = sums.try_into().expect("there is a sum for each route");
                        isa.run(Accumulate::<_, VECTORS, N, false> { strip, inputs, sums });
                    });
                }
                if is_last {
                    self.store(matrix, tiles, routes, sums);
                }
            }
        }
    }

    #[inline(always)]
    fn tile(&self, matrix: usize, index: usize) -> &[u8] {
        let bytes = self.shape.tile_bytes();
        &self.weights[(matrix * self.held.len() + index - self.held.start) * bytes..][..bytes]
    }

    #[inline(always)]
    fn inputs_within<const N: usize>(&self, routes: &[Route], groups: Range<usize>) -> [&[InputBlock]; N] {
        let mut inputs = [&self.inputs[..0]; N];
        for (input, route) in inputs.iter_mut().zip(routes) {
            *input = &self.inputs[route.input * (self.shape.columns / INPUT_BLOCK) + groups.start..]
                [..groups.len()];
        }
        inputs
    }

    #[inline(always)]
    fn store(&self, matrix: usize, tiles: &[usize], routes: &[Route], sums: &[Sums]) {
        let rows = self.shape.rows;
        for (route, sums) in routes.iter().zip(sums) {
            let output = &self.outputs[route.output * rows..][..rows];
            for (tile, sums) in tiles.iter().zip(&sums.0) {
                let rest = &output[tile * TILE_ROWS..];
                match (self.bias, rest.first_chunk::<TILE_ROWS>()) {
                    // A whole tile has a constant length, which lets the copy be done in vectors.
                    (None, Some(whole)) => whole.iter().zip(*sums).for_each(|(cell, sum)| cell.set(sum)),
                    (None, None) => rest.iter().zip(sums).for_each(|(cell, &sum)| cell.set(sum)),
                    (Some(bias), _) => {
                        let (mut sums, bias) = (*sums, &bias[matrix * rows + tile * TILE_ROWS..]);
                        sums.iter_mut().zip(bias).for_each(|(sum, bias)| *sum += bias);
                        rest.iter().zip(sums).for_each(|(cell, sum)| cell.set(sum));
                    }
                }
            }
        }
    }
}

fn inputs_at_once<I: Isa>(amx: Option<Amx>) -> usize {
    if amx.is_some() { AMX_INPUTS } else { I::PANEL_INPUTS }
}

/// The tiles of each strip. Two tiles are taken far apart, which reads memory faster than
/// neighbours do; an odd one out is paired with itself.
fn strips(tiles: Range<usize>, each: usize) -> impl Iterator<Item = [usize; TILES]> {
    let count = tiles.len().div_ceil(each);
    (tiles.start..tiles.start + count)
        .map(move |tile| [tile, if tile + count < tiles.end { tile + count } else { tile }])
}
