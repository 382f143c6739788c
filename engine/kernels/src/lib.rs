//! A model's arithmetic in AVX-512 VNNI and AVX2, over plain slices.
//!
//! Each kernel is a method of [`Kernels`] that does any part of a job, so the caller decides how threads share
//! it. An output's bits never depend on how the job was divided. Outputs are cells, because threads write
//! different parts of one slice.

mod accumulate;
mod attention;
pub mod ceilings;
mod convolution;
mod delta_net;
mod float_product;
mod floats;
mod formats;
mod input;
mod isa;
mod layout;
mod product;
mod routing;
mod row_operators;
mod rows;
mod scratch;

use std::ops::Range;

pub use attention::{Attention, AttentionShape};
pub use convolution::Convolution;
pub use delta_net::DeltaNet;
pub use float_product::FloatProduct;
pub use floats::FLOAT_GROUP;
pub use input::{INPUT_BLOCK, InputBlock, Rounding};
pub use isa::Kernels;
pub use layout::{Format, Shape, TILE_ROWS};
pub use product::Product;
pub use routing::Routing;
pub use row_operators::{Gate, Norm};
pub use rows::{Element, Heads, Rows};
pub use scratch::Scratch;

/// Cuts `items`, counted through groups of `each`, into every group's index and its own items.
pub fn runs_within(items: Range<usize>, each: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    let groups = if items.is_empty() { 0..0 } else { items.start / each..items.end.div_ceil(each) };
    groups.map(move |group| {
        (group, items.start.saturating_sub(group * each)..each.min(items.end - group * each))
    })
}
