//! Products with float weights, which need no packing.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;

use crate::isa::{Isa, Kernel, Kernels, with_constant, with_isa};
use crate::routing::{Part, Route, Routing};
use crate::rows::{F32, Load, Rows, dots, with_element};

pub struct FloatProduct<'a> {
    /// The rows of every matrix, one matrix after another.
    pub weights: Rows<'a>,
    /// The rows in one matrix.
    pub rows: usize,
    /// In `f32`.
    pub inputs: Rows<'a>,
    pub routing: &'a Routing,
    pub outputs: &'a [Cell<f32>],
}

impl FloatProduct<'_> {
    /// The units of work: every four rows, for every group of inputs that share a matrix.
    pub fn tiles(&self) -> usize {
        self.routing.groups() * self.rows.div_ceil(4)
    }

    fn multiply<I: Isa, E: Load>(&self, isa: I, tiles: Range<usize>) {
        for Part { matrix, tiles, routes } in self.routing.parts(self.rows.div_ceil(4), tiles) {
            for routes in routes.chunks(I::FLOAT_INPUTS) {
                with_constant!(N = routes.len(), [1, 2, 3, 4] => {
                    let routes = routes.try_into().expect("there are that many");
                    isa.run(Batch::<E, N> { product: self, matrix, tiles: tiles.clone(), routes, element: PhantomData });
                });
            }
        }
    }
}

impl Kernels {
    /// Computes the outputs of some of a product's [tiles](FloatProduct::tiles).
    pub fn multiply_floats(self, product: &FloatProduct, tiles: Range<usize>) {
        with_isa!(self, isa => with_element!(product.weights.element, E => product.multiply::<_, E>(isa, tiles)));
    }
}

/// A few inputs, which stay in the first-level cache while a matrix's tiles pass by.
struct Batch<'a, E, const N: usize> {
    product: &'a FloatProduct<'a>,
    matrix: usize,
    tiles: Range<usize>,
    routes: [Route; N],
    element: PhantomData<E>,
}

impl<I: Isa, E: Load, const N: usize> Kernel<I> for Batch<'_, E, N> {
    #[inline(always)]
    fn run(self, isa: I) {
        let FloatProduct { weights, rows, inputs, outputs, .. } = *self.product;
        let inputs = self.routes.map(|route| inputs.row::<F32>(route.input));
        for first in self.tiles.map(|tile| 4 * tile) {
            // A ragged tile repeats the last row.
            let tile = [0, 1, 2, 3]
                .map(|place| weights.row::<E>(self.matrix * rows + (first + place).min(rows - 1)));
            for (route, sums) in self.routes.iter().zip(dots(isa, tile, inputs)) {
                let output = &outputs[route.output * rows..][..rows];
                output[first..].iter().zip(sums).for_each(|(cell, sum)| cell.set(sum));
            }
        }
    }
}
