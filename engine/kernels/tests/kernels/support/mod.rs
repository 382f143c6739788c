//! What the kernel tests share.

pub mod formats;

use std::cell::Cell;
use std::io::Write;
use std::ops::Range;

use fastrand::Rng;
use half::{bf16, f16};
use numaserve_kernels::{Element, Format, Heads, Kernels, Rows};

/// The kernels to test: all that the CPU has, or just the one that `NUMASERVE_TEST_ISA` demands.
pub fn kernels_under_test() -> Vec<Kernels> {
    numaserve_kernels::set_grids(formats::grid);
    let demanded = std::env::var("NUMASERVE_TEST_ISA").ok();
    let mut kernels = Kernels::available();
    kernels.extend(Kernels::with_amx());
    kernels.retain(|kernels| demanded.as_deref().is_none_or(|name| name == kernels.name()));
    assert!(
        !kernels.is_empty(),
        "this CPU cannot run {}",
        demanded.as_deref().unwrap_or("any of the kernels")
    );
    // Straight to the terminal, so that a run which passes still says what it covered.
    static SAID: std::sync::Once = std::sync::Once::new();
    let names: Vec<_> = kernels.iter().map(|kernels| kernels.name()).collect();
    SAID.call_once(|| {
        std::io::stderr()
            .write_all(format!("[kernels under test: {}]\n", names.join(", ")).as_bytes())
            .unwrap()
    });
    kernels
}

pub fn cells(values: &mut [f32]) -> &[Cell<f32>] {
    Cell::from_mut(values).as_slice_of_cells()
}

pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

pub fn random(rng: &mut Rng, count: usize, reach: f32) -> Vec<f32> {
    (0..count).map(|_| (2.0 * rng.f32() - 1.0) * reach).collect()
}

/// What each of `parts` threads would take. They are run in turn, the last first.
pub fn shares(total: usize, parts: usize) -> impl Iterator<Item = Range<usize>> {
    (0..parts).rev().map(move |part| total * part / parts..total * (part + 1) / parts)
}

pub fn rounded_to_eight_bits(block: &[f32], by_pairs: bool) -> impl Iterator<Item = f64> {
    let pairs = block.chunks(2).filter(|_| by_pairs).map(|pair| (pair[0] + pair[1]) * (127.0 / 134.0));
    let peak = block.iter().copied().chain(pairs).fold(0.0f32, |peak, value| peak.max(value.abs()));
    let inverse = if peak > 1e-30 { 127.0 / peak } else { 0.0 };
    block.iter().map(move |value| f64::from((value * inverse).round_ties_even()) * f64::from(peak / 127.0))
}

/// Checks each set of kernels against `wanted`, and that 2, 7 and 20 parts give the bits of one.
pub fn assert_close_however_split(
    what: &str,
    wanted: &[f64],
    tolerance: f64,
    run: impl Fn(Kernels, usize) -> Vec<f32>,
) {
    for kernels in kernels_under_test() {
        let whole = run(kernels, 1);
        assert_eq!(whole.len(), wanted.len());
        for (index, (got, wanted)) in whole.iter().zip(wanted).enumerate() {
            let is_close = (f64::from(*got) - wanted).abs() <= tolerance * wanted.abs().max(1.0);
            assert!(is_close, "{} {what}: output {index} is {got}, not {wanted}", kernels.name());
        }
        for parts in [2, 7, 20] {
            assert!(bits(&run(kernels, parts)) == bits(&whole), "{} {what} in {parts} parts", kernels.name());
        }
    }
}

/// Random rows in some element type, by token and then by head.
pub struct Stored {
    bytes: Vec<Cell<u8>>,
    values: Vec<f64>,
    element: Element,
    heads: usize,
    length: usize,
}

impl Stored {
    pub fn random(rng: &mut Rng, element: Element, [tokens, heads, length]: [usize; 3], reach: f32) -> Self {
        let floats = random(rng, tokens * heads * length, reach);
        let (bytes, values): (Vec<u8>, _) = match element {
            Element::F32 => (
                floats.iter().flat_map(|x| x.to_le_bytes()).collect(),
                floats.iter().map(|&x| x.into()).collect(),
            ),
            Element::F16 => {
                let halves = floats.iter().map(|&x| f16::from_f32_const(x));
                (halves.clone().flat_map(f16::to_le_bytes).collect(), halves.map(f16::to_f64_const).collect())
            }
            Element::BF16 => {
                let halves = floats.iter().map(|&x| bf16::from_f32(x));
                (halves.clone().flat_map(bf16::to_le_bytes).collect(), halves.map(bf16::to_f64).collect())
            }
            Element::Q8_0 | Element::Q4_0 => {
                let (format, range) =
                    if element == Element::Q8_0 { (Format::Q8_0, 64.0) } else { (Format::Q4_0, 4.0) };
                let mut bytes = vec![0; element.row_bytes(floats.len())];
                rng.fill(&mut bytes);
                for (block, scale) in bytes.chunks_mut(element.row_bytes(32)).zip(&floats) {
                    block[..2].copy_from_slice(&f16::from_f32_const(scale / range).to_le_bytes());
                }
                let values =
                    formats::dequantize(format, &bytes).into_iter().map(|(value, _)| value).collect();
                (bytes, values)
            }
        };
        Self { bytes: bytes.into_iter().map(Cell::new).collect(), values, element, heads, length }
    }

    pub fn heads(&self) -> Heads<'_> {
        let stride = self.element.row_bytes(self.length);
        let first = Rows {
            bytes: &self.bytes,
            element: self.element,
            length: self.length,
            stride: stride * self.heads,
        };
        Heads { first, count: self.heads, stride }
    }

    pub fn row(&self, token: usize, head: usize) -> &[f64] {
        &self.values[(token * self.heads + head) * self.length..][..self.length]
    }
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
