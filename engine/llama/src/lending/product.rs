//! Both sides of a product that is lent. It is divided by output rows, so no sum crosses to another replica.

use std::cell::Cell;
use std::ops::Range;
use std::time::Instant;

use numaserve_kernels::{
    INPUT_BLOCK, Kernels, Part, Product, Route, Routing, Scratch, Shape, Streaming, TILE_ROWS,
};

use super::borrower::{Borrower, Lendable};
use super::contents::{Contents, INPUT_BLOCKS, MOST_PARTS, OUTPUT_FLOATS, ProductOrder, ProductPart};
use super::lenders::Lanes;
use super::shares::Shares;
use crate::graph::{Matrices, PackedWeights};

/// One thread's work on a product. Without a lender that is free, it computes all of it.
pub(crate) struct SharedProduct<'a>(Borrower<'a, Multiplying<'a>>);

struct Multiplying<'a> {
    kernels: Kernels,
    product: &'a Product<'a>,
    /// Their place among the model's packed weights.
    weights: usize,
}

impl<'a> SharedProduct<'a> {
    pub(crate) fn new(
        kernels: Kernels,
        (product, matrices): (&'a Product<'a>, &Matrices),
        lanes: Lanes<'a>,
        scratch: &'a mut Scratch,
    ) -> Self {
        let (weights, lanes) = lanes.for_weights(matrices).unwrap_or_default();
        Self(Borrower::new(Multiplying { kernels, product, weights }, lanes, scratch))
    }

    /// For a few tokens, where memory is the limit: each lender reads one long stretch of `tiles`.
    pub(crate) fn multiply_share(self, mut tiles: Range<usize>, shares: &mut Shares) {
        let Self(mut borrower) = self;
        let Multiplying { kernels, product, .. } = borrower.operator;
        if borrower.lanes.is_empty() || tiles.len() < 2 {
            return kernels.multiply(product, tiles, borrower.scratch);
        }
        let (started, all, bytes) = (Instant::now(), tiles.len(), tiles.len() * product.shape.tile_bytes());
        let record = shares.of_size(bytes);
        let is_lent = record.should_lend();
        let lanes = if is_lent { std::mem::take(&mut borrower.lanes) } else { Vec::new() };
        let whole = 1.0 + lanes.iter().map(|lane| record.weight(lane.lender)).sum::<f64>();
        let routes =
            product.routing.parts(product.shape.tiles(), tiles.clone()).map(|part| part.routes.len());
        let most_tiles = OUTPUT_FLOATS / TILE_ROWS / routes.max().unwrap_or(1);
        for lane in lanes {
            #[expect(
                clippy::cast_possible_truncation,
                clippy::cast_sign_loss,
                reason = "it is a part of `all`"
            )]
            let wanted = (all as f64 * record.weight(lane.lender) / whole).round() as usize;
            let offered = wanted.min(tiles.len() - 1).min(most_tiles);
            let parts = product.routing.parts(product.shape.tiles(), tiles.start..tiles.start + offered);
            let kept = borrower.post(lane, &lane.slots[0], parts.collect());
            tiles.start += offered - kept.iter().map(|part| part.tiles.len()).sum::<usize>();
        }
        kernels.multiply(product, tiles, borrower.scratch);
        for loan in borrower.loans.iter().filter(|loan| !loan.slot.is_posted()) {
            record.learn_order(loan.lender, loan.slot.is_free());
        }
        // A lender that was still waking up says nothing of what lending costs.
        if borrower.settle() {
            record.learn_cost(is_lent, started.elapsed(), bytes);
        }
    }

    /// For a batch. `deal` calls its argument with each run of tiles that falls to this thread.
    pub(crate) fn multiply_runs(self, deal: impl FnOnce(&mut dyn FnMut(Range<usize>))) {
        let Self(mut borrower) = self;
        let Multiplying { kernels, product, .. } = borrower.operator;
        if borrower.lanes.is_empty() {
            return deal(&mut |tiles| kernels.multiply(product, tiles, borrower.scratch));
        }
        let most_routes = (INPUT_BLOCKS / blocks_in_row(product.shape)).max(1);
        deal(&mut |tiles| {
            for part in product.routing.parts(product.shape.tiles(), tiles) {
                let pieces = part.routes.len().div_ceil(most_routes);
                for routes in part.routes.chunks(part.routes.len().div_ceil(pieces)) {
                    borrower.lend_or_compute(Part { routes, ..part.clone() });
                }
            }
        });
        borrower.settle();
    }
}

impl<'a> Lendable for Multiplying<'a> {
    type Part = Part<'a>;

    fn write_order(&self, contents: &mut Contents, parts: &[Part<'a>]) -> usize {
        let (order, per_row) = (contents.new_product(), blocks_in_row(self.product.shape));
        let rows = |part: &Part<'a>| part.routes.iter().map(|route| route.input);
        let (mut count, mut blocks, mut floats) = (0, 0..0, 0);
        for part in parts.iter().take(MOST_PARTS) {
            // One token's experts all read the same input.
            let is_repeat = count > 0 && rows(&parts[count - 1]).eq(rows(part));
            if !is_repeat {
                blocks = blocks.end..blocks.end + part.routes.len() * per_row;
            }
            floats += part.routes.len() * part.tiles.len() * TILE_ROWS;
            if blocks.end > INPUT_BLOCKS || floats > OUTPUT_FLOATS {
                break;
            } else if !is_repeat {
                for (target, row) in order.inputs[blocks.clone()].chunks_exact_mut(per_row).zip(rows(part)) {
                    target.copy_from_slice(&self.product.inputs[row * per_row..][..per_row]);
                }
            }
            order.parts[count] = ProductPart {
                matrix: part.matrix,
                first_tile: part.tiles.start,
                tiles: part.tiles.len(),
                first_block: blocks.start,
                inputs: part.routes.len(),
            };
            count += 1;
        }
        (order.weights, order.count) = (self.weights, count);
        count
    }

    fn take_outputs(&self, mut outputs: &[f32], parts: &[Part<'a>]) {
        let (product, rows) = (self.product, self.product.shape.rows());
        for Part { matrix, tiles, routes } in parts {
            let own = tiles.start * TILE_ROWS..rows.min(tiles.end * TILE_ROWS);
            let bias = product.bias.map(|bias| &bias[matrix * rows..][own.clone()]);
            for route in *routes {
                let sums =
                    outputs.split_off(..tiles.len() * TILE_ROWS).expect("they fitted when they were ordered");
                let cells = product.outputs[route.output * rows..][own.clone()].iter().zip(sums);
                match bias {
                    None => cells.for_each(|(cell, &sum)| cell.set(sum)),
                    Some(bias) => cells.zip(bias).for_each(|((cell, sum), bias)| cell.set(sum + bias)),
                }
            }
        }
    }

    fn compute(&self, part: Part, scratch: &mut Scratch) {
        self.kernels.multiply_part(self.product, part, scratch);
    }
}

/// The lender's side.
pub(super) fn fill(
    order: &ProductOrder,
    mut outputs: &[Cell<f32>],
    weights: &PackedWeights,
    (kernels, streaming): (Kernels, Streaming),
    scratch: &mut Scratch,
) {
    let (matrices, routing) = (weights.get(order.weights), &Routing::default());
    for part in &order.parts[..order.count] {
        let (whole, rows) = (matrices.shape, part.tiles * TILE_ROWS);
        // The tiles are taken as a matrix of their own, so that their outputs lie together.
        let shape = Shape::new(whole.format(), rows, whole.columns()).expect("a part has a tile");
        let first_byte = (part.matrix * whole.tiles() + part.first_tile) * whole.tile_bytes();
        let product = Product {
            shape,
            weights: &matrices.packed()[first_byte..][..shape.packed_bytes()],
            inputs: &order.inputs[part.first_block..][..part.inputs * blocks_in_row(shape)],
            routing,
            bias: None,
            streaming,
            outputs: outputs.split_off(..part.inputs * rows).expect("an order's outputs fit its slot"),
        };
        let routes = &Vec::from_iter((0..part.inputs).map(|index| Route { input: index, output: index }));
        kernels.multiply_part(&product, Part { matrix: 0, tiles: 0..part.tiles, routes }, scratch);
    }
}

fn blocks_in_row(shape: Shape) -> usize {
    shape.columns() / INPUT_BLOCK
}
