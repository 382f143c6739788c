//! The block formats read the plain way, one weight at a time, from a file's layout.

use half::f16;
use numaserve_kernels::Format;

/// Where a block's f16 factors are.
pub fn factor_offsets(format: Format) -> &'static [usize] {
    match format {
        Format::Q4_K | Format::Q5_K => &[0, 2],
        Format::Q6_K => &[208],
        Format::Q4_0 | Format::Q5_0 | Format::Q8_0 | Format::IQ4_NL | Format::IQ4_XS => &[0],
        Format::MXFP4 => &[],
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
        Format::MXFP4 => {
            let bits = usize::from(nibble(&block[1..]));
            let value =
                [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][bits % 8] * if bits < 8 { 1.0 } else { -1.0 };
            (value * 2f64.powi(i32::from(block[0]) - 127), 0.0)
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
