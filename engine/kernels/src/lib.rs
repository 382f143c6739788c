//! A model's arithmetic in AMX, AVX-512 VNNI, AVX2 and NEON, over plain slices.
//!
//! Each kernel is a method of [`Kernels`] that does any part of a job, so the caller decides how threads share
//! it. An output's bits never depend on how the job was divided. Outputs are cells, because threads write
//! different parts of one slice.

mod accumulate;
mod amx_trial;
mod attention;
pub mod ceilings;
mod convolution;
mod deferred;
mod delta_net;
mod float_product;
mod floats;
mod formats;
mod input;
mod isa;
mod layout;
mod product;
mod rotation;
mod routing;
mod row_operators;
mod rows;
mod scratch;
mod streaming;
mod top_k;

use std::ops::Range;

pub use accumulate::CACHE_LINE;
pub use amx_trial::AmxDisagrees;
pub use attention::{Attention, AttentionShape, Chunking};
pub use convolution::Convolution;
pub use deferred::Deferred;
pub use delta_net::DeltaNet;
pub use float_product::FloatProduct;
pub use floats::FLOAT_GROUP;
pub use formats::set_grids;
pub use input::{INPUT_BLOCK, InputBlock, Rounding};
pub use isa::{Kernels, prefetch};
pub use layout::{Format, Shape, TILE_ROWS};
pub use product::Product;
pub use rotation::{Pairing, Rotation};
pub use routing::{Part, Route, Routing};
pub use row_operators::{Gate, Norm, Operand};
pub use rows::{Element, Heads, Rows};
pub use scratch::Scratch;
pub use streaming::Streaming;
pub use top_k::{MOST_CHOSEN, top_k};

/// In a batch of up to this many tokens, each gets the bits that it would get alone.
pub const MOST_EXACT_TOKENS: usize = 16;

/// Cuts `items`, counted through groups of `each`, into every group's index and its own items.
pub fn runs_within(items: Range<usize>, each: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    let groups = if items.is_empty() { 0..0 } else { items.start / each..items.end.div_ceil(each) };
    groups.map(move |group| {
        (group, items.start.saturating_sub(group * each)..each.min(items.end - group * each))
    })
}
