//! Loops that only read memory or only multiply, and so run at rates that no kernel can pass.

use std::arch::x86_64::*;
use std::hint::black_box;

const LINE_BYTES: usize = 64;
/// Enough sums to hide an instruction's latency, and few enough to stay in AVX2's registers.
const CHAINS: usize = 12;

/// Brings nearly all of a slice in from memory, and gives how many bytes that was.
pub type ReadPattern = fn(&[u8]) -> usize;

/// Which of these is fastest depends on the CPU's prefetchers.
pub const READ_PATTERNS: [ReadPattern; 8] = [
    read::<1, 0>,
    read::<2, 0>,
    read::<4, 0>,
    read::<8, 0>,
    read::<1, 4096>,
    read::<2, 2048>,
    read::<4, 2048>,
    read::<8, 1024>,
];

/// Loads one byte of each cache line, which moves the whole line with the fewest instructions.
fn read<const STREAMS: usize, const PREFETCH_BYTES: usize>(bytes: &[u8]) -> usize {
    let (lines, _) = bytes.as_chunks::<LINE_BYTES>();
    // Streams a power of two apart would compete for the same cache sets.
    let length = lines.len() / STREAMS * 255 / 256;
    let streams: [_; STREAMS] = std::array::from_fn(|stream| &lines[stream * length..][..length]);
    let mut seen = 0;
    for index in 0..length {
        for stream in streams {
            if PREFETCH_BYTES > 0 {
                let ahead = stream[index].as_ptr().wrapping_add(PREFETCH_BYTES);
                // SAFETY: every x86-64 CPU has SSE, and a prefetch of any address is harmless.
                unsafe { _mm_prefetch::<_MM_HINT_T0>(ahead.cast()) };
            }
            seen ^= stream[index][0];
        }
    }
    black_box(seen);
    STREAMS * length * LINE_BYTES
}

/// Multiplies 8-bit integers in registers with this CPU's widest instructions for it, and gives how many
/// multiply-adds that was: none without AVX2.
pub fn multiply_in_registers(steps: usize) -> usize {
    if is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512vnni") {
        // SAFETY: both features were just detected.
        unsafe { multiply_avx512_vnni(steps) }
    } else if is_x86_feature_detected!("avx2") {
        // SAFETY: the feature was just detected.
        unsafe { multiply_avx2(steps) }
    } else {
        0
    }
}

#[target_feature(enable = "avx512f,avx512vnni")]
fn multiply_avx512_vnni(steps: usize) -> usize {
    let inputs = black_box(_mm512_set1_epi8(3));
    let mut sums = black_box([inputs; CHAINS]);
    for _ in 0..steps {
        for sum in &mut sums {
            // A sum is its own next factor, so the compiler can lift no product out of the loop.
            *sum = _mm512_dpbusd_epi32(*sum, *sum, inputs);
        }
    }
    black_box(sums);
    steps * size_of_val(&sums)
}

#[target_feature(enable = "avx2")]
fn multiply_avx2(steps: usize) -> usize {
    let inputs = black_box(_mm256_set1_epi8(3));
    let mut sums = black_box([inputs; CHAINS]);
    for _ in 0..steps {
        for sum in &mut sums {
            *sum = _mm256_add_epi16(*sum, _mm256_maddubs_epi16(*sum, inputs));
        }
    }
    black_box(sums);
    steps * size_of_val(&sums)
}
