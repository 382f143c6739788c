//! Whether to use AMX. That is decided where it runs, format by format, by timing it against VNNI.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::input::{INPUT_BLOCK, InputBlock};
use crate::isa::{Amx, Kernels};
use crate::layout::{Format, Shape};
use crate::product::Product;
use crate::routing::Routing;
use crate::scratch::Scratch;

const ROWS: usize = 128;
const COLUMNS: usize = 1024;
/// About what an expert sees of a batch. They leave AMX's tiles a quarter empty.
const INPUTS: usize = 24;
const ROUNDS: usize = 5;
/// A smaller gain could be noise.
const LEAST_GAIN: f64 = 1.1;

/// AMX gave other bits than VNNI in this format.
#[derive(Debug)]
pub struct AmxDisagrees(pub Format);

impl Kernels {
    /// The fastest kernels, with AMX for every format. `None` if the CPU lacks it, or Linux refuses it.
    pub fn with_amx() -> Option<Self> {
        Some(Self { amx: Some((Amx::request()?, u32::MAX)), ..Self::available()[0] })
    }

    /// They give the same bits.
    pub fn without_amx(self) -> Self {
        Self { amx: None, ..self }
    }

    /// Keeps AMX for the formats that it multiplies faster, after checking that it gives the same bits.
    pub fn where_amx_wins(self) -> Result<Self, AmxDisagrees> {
        let Some((amx, _)) = self.amx else { return Ok(self) };
        let (without, mut formats) = (self.without_amx(), 0);
        for format in Format::ALL {
            let [(tested, with_amx), (wanted, with_vnni)] = race(format, [self, without]);
            if tested != wanted {
                return Err(AmxDisagrees(format));
            }
            formats |= if with_amx.mul_f64(LEAST_GAIN) < with_vnni { format.bit() } else { 0 };
        }
        Ok(Self { amx: (formats != 0).then_some((amx, formats)), ..self })
    }
}

/// Each one's outputs as bits, and its best time.
fn race(format: Format, rivals: [Kernels; 2]) -> [(Vec<u32>, Duration); 2] {
    let shape = Shape::new(format, ROWS, COLUMNS).expect("the rows are whole blocks");
    let noise = |index: usize| (index.wrapping_mul(0x9e37_79b9) >> 20).to_le_bytes()[0];
    // Bytes from 64 to 123 make every factor an ordinary number.
    let weights = &Vec::from_iter((0..shape.packed_bytes()).map(|index| 64 + noise(index) % 60));
    let values = Vec::from_iter((0..INPUTS * COLUMNS).map(|index| f32::from(noise(index).cast_signed())));
    let (mut inputs, mut routing) =
        (vec![InputBlock::default(); values.len() / INPUT_BLOCK], Routing::default());
    rivals[0].quantize(format, &values, &mut inputs);
    routing.set(1, (0..INPUTS).map(|input| (0, input)));

    let (mut results, scratch) =
        (rivals.map(|_| (vec![Cell::new(0.0); INPUTS * ROWS], Duration::MAX)), &mut Scratch::default());
    for _ in 0..ROUNDS {
        for (kernels, (outputs, best)) in rivals.iter().zip(&mut results) {
            let (held, streaming) = (0..shape.tiles(), Default::default());
            let product = Product {
                shape,
                held,
                weights,
                inputs: &inputs,
                routing: &routing,
                bias: None,
                streaming,
                outputs,
            };
            let started = Instant::now();
            kernels.multiply(&product, 0..product.tiles(), scratch);
            *best = started.elapsed().min(*best);
        }
    }
    results.map(|(outputs, best)| (outputs.iter().map(|output| output.get().to_bits()).collect(), best))
}
