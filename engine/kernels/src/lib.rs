//! Matrix products for quantized weights, in AVX-512 VNNI and AVX2.
//!
//! Weights are repacked into tiles of 16 rows ([`Shape::pack`]), inputs are quantized to 8 bits
//! ([`Kernels::quantize`]), and [`Kernels::multiply`] does any part of a [`Product`]. An output's bits do not
//! depend on the batch it is in or on how the product is divided.

mod accumulate;
pub mod ceilings;
mod formats;
mod input;
mod isa;
mod layout;
mod product;
mod routing;

pub use input::{INPUT_BLOCK, InputBlock};
pub use isa::Kernels;
pub use layout::{Format, Shape, TILE_ROWS};
pub use product::{Product, Scratch};
pub use routing::Routing;
