//! The block formats read the plain way, one weight at a time, from a file's layout.

use std::sync::LazyLock;

use fastrand::Rng;
use half::f16;
use numaserve_kernels::Format;

/// Where a block's f16 factors are.
pub fn factor_offsets(format: Format) -> &'static [usize] {
    match format {
        Format::Q4_1 | Format::Q5_1 | Format::Q4_K | Format::Q5_K => &[0, 2],
        Format::Q2_K => &[80, 82],
        Format::Q3_K => &[108],
        Format::Q6_K => &[208],
        Format::MXFP4 | Format::NVFP4 => &[],
        _ => &[0],
    }
}

/// In place of ggml's, which the tests of whole models cover. It is random, but the entries that blocks of one
/// repeated byte choose have only the largest magnitude.
pub fn grid(format: Format) -> &'static [u8] {
    static GRIDS: LazyLock<[Vec<u8>; 3]> = LazyLock::new(|| {
        let kinds: [(usize, &[u8]); 3] =
            [(8, &[8, 25, 43]), (4, &[4, 12, 20, 28, 36, 44, 52, 62]), (4, &[1, 3, 5, 7, 9, 11, 13, 15])];
        kinds.map(|(length, magnitudes)| {
            let mut rng = Rng::with_seed(8);
            let any = |at: usize| {
                if [0, 255].contains(&(at / length % 256)) {
                    magnitudes.len() - 1
                } else {
                    rng.usize(..magnitudes.len())
                }
            };
            (0..1024 * length).map(any).map(|code| magnitudes[code]).collect()
        })
    });
    match format {
        Format::IQ2_XXS => &GRIDS[0][..256 * 8],
        Format::IQ2_XS => &GRIDS[0][512 * 8..],
        Format::IQ2_S => &GRIDS[0],
        Format::IQ3_XXS => &GRIDS[1][..256 * 4],
        _ => &GRIDS[2][..512 * 4],
    }
}

/// Each weight as a scaled value and a minimum to subtract from it.
pub fn dequantize(format: Format, bytes: &[u8]) -> Vec<(f64, f64)> {
    let weights_of = |block| (0..format.block_weights()).map(move |index| weight(format, block, index));
    bytes.chunks(format.block_bytes()).flat_map(weights_of).collect()
}

fn weight(format: Format, block: &[u8], index: usize) -> (f64, f64) {
    let factor = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f64_const();
    let (group, place) = (index / 32, index % 32);
    let nibble = |bytes: &[u8]| (bytes[place % 16] >> (place / 16 * 4)) & 15;
    let non_linear = |nibble: u8| {
        f64::from(
            [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113][usize::from(nibble)],
        )
    };
    match format {
        Format::Q4_0 => (factor(0) * (f64::from(nibble(&block[2..])) - 8.0), 0.0),
        Format::Q5_0 => {
            let fifth_bit = (block[2 + place / 8] >> (place % 8)) & 1;
            (factor(0) * (f64::from(nibble(&block[6..]) + 16 * fifth_bit) - 16.0), 0.0)
        }
        Format::IQ4_NL => (factor(0) * non_linear(nibble(&block[2..])), 0.0),
        Format::IQ4_XS => {
            let low = (block[4 + group / 2] >> (group % 2 * 4)) & 15;
            let high = (block[2 + group / 4] >> (group % 4 * 2)) & 3;
            (
                factor(0)
                    * (f64::from(low + 16 * high) - 32.0)
                    * non_linear(nibble(&block[8 + 16 * group..])),
                0.0,
            )
        }
        Format::MXFP4 => (four_bit_float(nibble(&block[1..])) * 2f64.powi(i32::from(block[0]) - 127), 0.0),
        Format::NVFP4 => {
            let (code, bits) =
                (block[index / 16] & 127, block[4 + index / 16 * 8 + index % 8] >> (index / 8 % 2 * 4));
            let scale = match code {
                127 => 0.0,
                ..8 => f64::from(code) / 512.0,
                _ => f64::from(8 + code % 8) * 2f64.powi(i32::from(code / 8) - 10),
            };
            (scale * four_bit_float(bits & 15), 0.0)
        }
        Format::Q4_1 => (factor(0) * f64::from(nibble(&block[4..])), -factor(2)),
        Format::Q5_1 => {
            let fifth_bit = (block[4 + place / 8] >> (place % 8)) & 1;
            (factor(0) * f64::from(nibble(&block[8..]) + 16 * fifth_bit), -factor(2))
        }
        Format::Q2_K => {
            let (pair, value) =
                (block[index / 16], (block[16 + index / 128 * 32 + place] >> (group % 4 * 2)) & 3);
            (factor(80) * f64::from(pair & 15) * f64::from(value), factor(82) * f64::from(pair >> 4))
        }
        Format::Q3_K => {
            let value = ((block[32 + index / 128 * 32 + place] >> (group % 4 * 2)) & 3)
                + 4 * ((block[place] >> group) & 1);
            let half = index / 16;
            let scale = ((block[96 + half % 8] >> (half / 8 * 4)) & 15)
                + 16 * ((block[104 + half % 4] >> (half / 4 * 2)) & 3);
            (factor(108) * (f64::from(scale) - 32.0) * (f64::from(value) - 4.0), 0.0)
        }
        Format::IQ2_XXS | Format::IQ2_XS | Format::IQ2_S | Format::IQ3_XXS | Format::IQ3_S => {
            (factor(0) * from_grid(format, &block[2..], index), 0.0)
        }
        Format::Q4_K | Format::Q5_K => {
            let nibbles = if format == Format::Q4_K { &block[16..] } else { &block[48..] };
            let fifth_bit = if format == Format::Q4_K { 0 } else { (block[16 + place] >> group) & 1 };
            let value = ((nibbles[group / 2 * 32 + place] >> (group % 2 * 4)) & 15) + 16 * fifth_bit;
            let (scale, minimum) = six_bit_pair(&block[4..16], group);
            (factor(0) * f64::from(scale) * f64::from(value), factor(2) * f64::from(minimum))
        }
        Format::Q6_K => {
            let (side, quarter) = (index / 128, group % 4);
            let low = (block[side * 64 + quarter % 2 * 32 + place] >> (quarter / 2 * 4)) & 15;
            let high = (block[128 + side * 32 + place] >> (quarter * 2)) & 3;
            let scale = f64::from(block[192 + index / 16].cast_signed());
            (factor(208) * scale * (f64::from(low + 16 * high) - 32.0), 0.0)
        }
        Format::Q8_0 => (factor(0) * f64::from(block[2 + index].cast_signed()), 0.0),
    }
}

fn six_bit_pair(bytes: &[u8], group: usize) -> (u8, u8) {
    if group < 4 {
        (bytes[group] & 63, bytes[group + 4] & 63)
    } else {
        let shared = bytes[group + 4];
        ((shared & 15) + 16 * (bytes[group - 4] >> 6), (shared >> 4) + 16 * (bytes[group] >> 6))
    }
}

fn four_bit_float(bits: u8) -> f64 {
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(bits % 8)] * if bits < 8 { 1.0 } else { -1.0 }
}

fn from_grid(format: Format, bytes: &[u8], index: usize) -> f64 {
    // A field of `count` bits, which begins `skipped` bits after byte `first`.
    let field = |first: usize, skipped: usize, count: usize| -> usize {
        (0..count)
            .map(|bit| usize::from((bytes[first + (skipped + bit) / 8] >> ((skipped + bit) % 8)) & 1) << bit)
            .sum()
    };
    let with_parity = |seven: usize| seven + 128 * (seven.count_ones() as usize % 2);
    let (group, half, eight, four) = (index / 32, index / 16, index / 8, index / 4);
    let (entry, signs, scale, unit) = match format {
        Format::IQ2_XXS => {
            let signs = with_parity(field(8 * group + 4, 7 * (eight % 4), 7));
            (field(8 * group + eight % 4, 0, 8), signs, field(8 * group + 4, 28, 4), 0.125)
        }
        Format::IQ2_XS => {
            (field(2 * eight, 0, 9), with_parity(field(2 * eight, 9, 7)), field(64, 4 * half, 4), 0.125)
        }
        Format::IQ2_S => (
            field(eight, 0, 8) + 256 * field(64, 2 * eight, 2),
            field(32 + eight, 0, 8),
            field(72, 4 * half, 4),
            0.125,
        ),
        Format::IQ3_XXS => (
            field(four, 0, 8),
            with_parity(field(64 + 4 * group, 7 * (eight % 4), 7)),
            field(64 + 4 * group, 28, 4),
            0.25,
        ),
        _ => (
            field(four, 0, 8) + 256 * field(64, four, 1),
            field(72 + eight, 0, 8),
            field(104, 4 * group, 4),
            1.0,
        ),
    };
    let length = if matches!(format, Format::IQ3_XXS | Format::IQ3_S) { 4 } else { 8 };
    let sign = if (signs >> (index % 8)) & 1 == 1 { -1.0 } else { 1.0 };
    sign * unit * (2 * scale + 1) as f64 * f64::from(grid(format)[entry * length + index % length])
}
