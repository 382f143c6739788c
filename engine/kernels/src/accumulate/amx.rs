//! The inner loop with AMX. Only the integer sums are made differently, so the bits are those of VNNI.

use super::{Strip, Sums, TILES, add_block, add_dots, dot_steps};
use crate::floats::Floats;
use crate::formats::Panel;
use crate::input::InputBlock;
use crate::isa::{AMX_INPUTS, Amx, AmxDots, Isa, Kernel};
use crate::layout::TILE_ROWS;

const MOST_GROUPS: usize = 8;

/// Adds the products of a panel's two tiles with up to [`AMX_INPUTS`] inputs to their sums.
pub(crate) struct AccumulateInAmx<'a, P> {
    pub amx: Amx,
    pub strip: &'a Strip<'a, P>,
    pub inputs: &'a [&'a [InputBlock]],
    pub sums: &'a mut [Sums],
}

impl<I: Isa, P: Panel> Kernel<I> for AccumulateInAmx<'_, P> {
    #[inline(always)]
    fn run(self, isa: I) {
        let Self { amx, strip, inputs, sums } = self;
        assert!(I::LANES == TILE_ROWS && inputs.len() <= AMX_INPUTS);
        let (steps, mut dots) = (dot_steps::<I, P>(), [AmxDots::default(); 2]);
        let (halves, mut words) = (8 / steps, [[[0; 8]; AMX_INPUTS]; MOST_GROUPS]);
        let _configured = amx.configure(steps);
        for index in 0..strip.blocks {
            let (blocks, groups) =
                (strip.blocks::<I, TILES>(isa, index), index * P::GROUPS..(index + 1) * P::GROUPS);
            // A tile's lines must be evenly spaced, and an expert's inputs are not.
            for (n, input) in inputs.iter().enumerate() {
                words
                    .iter_mut()
                    .zip(&input[groups.clone()])
                    .for_each(|(words, group)| words[n] = group.words);
            }
            let mut block_sums = [[[isa.splat(0); TILES]]; AMX_INPUTS];
            // Each part is multiplied a turn before it is scaled, so that the two units work side by side.
            for part in 0..=P::GROUPS * halves {
                if part < P::GROUPS * halves {
                    let (group, step) = (part / halves, part % halves * steps);
                    let weights = [P::address(blocks[0], group, step), P::address(blocks[1], group, step)];
                    // SAFETY: it is configured, and both a panel and `words` have a group's eight words in a row.
                    unsafe {
                        amx.multiply(
                            words[group].as_flattened()[step..].as_ptr(),
                            weights,
                            &mut dots[part % 2],
                        )
                    };
                }
                let Some(part) = part.checked_sub(1) else { continue };
                let (group, half) = (part / halves, part % halves);
                for (n, (input, block_sums)) in inputs.iter().zip(&mut block_sums).enumerate() {
                    let start =
                        isa.splat(input[groups.start + group].start::<I>(P::BYTES, P::HALF_SCALES, half));
                    for (v, rows) in dots[part % 2].0.iter().enumerate() {
                        // SAFETY: a vector is a tile's rows long.
                        let dot = isa.add_int(start, unsafe { isa.load(rows[n].as_ptr().cast()) });
                        add_dots::<I, P, TILES, 1>(
                            isa,
                            blocks[v],
                            [group, half, v],
                            &[[dot; TILES]],
                            block_sums,
                        );
                    }
                }
            }
            for ((input, block_sums), Sums(sums)) in inputs.iter().zip(block_sums).zip(&mut *sums) {
                let mut totals = [[isa.read(&sums[0]), isa.read(&sums[1])]];
                add_block::<I, P, TILES, 1>(isa, blocks, [&input[groups.clone()]], block_sums, &mut totals);
                *sums = [isa.lanes(totals[0][0]), isa.lanes(totals[0][1])];
            }
        }
    }
}
