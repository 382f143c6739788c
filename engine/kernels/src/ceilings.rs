//! Loops that only read memory or only multiply, and so run at rates that no kernel can pass.

use std::hint::black_box;

use crate::isa::{Bytes, Isa, Kernel, Kernels, prefetch, with_isa};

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
                prefetch(stream[index].as_ptr().wrapping_add(PREFETCH_BYTES));
            }
            seen ^= stream[index][0];
        }
    }
    black_box(seen);
    STREAMS * length * LINE_BYTES
}

/// Multiplies 8-bit integers in registers with this CPU's widest instructions for it, and gives how many
/// multiply-adds that was: none if it can run no kernels.
pub fn multiply_in_registers(steps: usize) -> usize {
    let mut done = 0;
    if let Some(kernels) = Kernels::available().first() {
        with_isa!(kernels, isa => isa.run(Multiply { steps, done: &mut done }));
    }
    done
}

struct Multiply<'a> {
    steps: usize,
    done: &'a mut usize,
}

impl<I: Isa> Kernel<I> for Multiply<'_> {
    #[inline(always)]
    fn run(self, isa: I) {
        let (inputs, words) = black_box((isa.splat(0x0303_0303), [[3; 2]; 2]));
        let mut sums = black_box([[inputs; 2]; CHAINS / 2]);
        for _ in 0..self.steps {
            for [a, b] in &mut sums {
                [*a, *b] = if I::MULTIPLIES_SQUARES {
                    isa.square_step(Bytes::Below16, [*a, *b], [inputs; 2], words)
                } else {
                    // A sum is its own next factor, so the compiler can lift no product out of the loop.
                    [
                        isa.dot_step(Bytes::Below16, *a, *a, inputs),
                        isa.dot_step(Bytes::Below16, *b, *b, inputs),
                    ]
                };
            }
        }
        black_box(sums);
        *self.done = self.steps * size_of_val(&sums) * if I::MULTIPLIES_SQUARES { 2 } else { 1 };
    }
}
