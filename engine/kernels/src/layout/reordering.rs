//! Moves a block's bits between the file's order and ours.

use std::sync::LazyLock;

use super::bit_order::{GridWords, Order, Place, sign_bit};
use super::format::Format;

/// Some bits of a word, counted from their place.
#[derive(Clone, Copy)]
struct Move {
    from: Place,
    to: Place,
    mask: u32,
}

/// For each word that it writes, the moves that fill it.
pub(super) struct Reordering(Vec<Vec<Move>>);

impl Reordering {
    /// Into the order `to`, from the other. `None` if they are the same.
    pub(super) fn of(format: Format, to: Order) -> Option<&'static Self> {
        static ALL: LazyLock<[[Reordering; 2]; Format::ALL.len()]> = LazyLock::new(|| {
            Format::ALL.map(|format| {
                let packing = packing(format);
                let unpacking = Vec::from_iter(packing.iter().map(|&Move { from, to, mask }| Move {
                    from: to,
                    to: from,
                    mask,
                }));
                [unpacking, packing].map(Reordering::new)
            })
        });
        Some(&ALL[format as usize][to as usize]).filter(|reordering| !reordering.0.is_empty())
    }

    fn new(mut moves: Vec<Move>) -> Self {
        moves.sort_by_key(|each| each.to.word);
        Self(moves.chunk_by(|a, b| a.to.word == b.to.word).map(<[Move]>::to_vec).collect())
    }

    /// A word has four bytes for each of `ROWS` rows.
    pub(super) fn apply<const ROWS: usize>(
        &self,
        source: &[[[u8; 4]; ROWS]],
        target: &mut [[[u8; 4]; ROWS]],
    ) {
        assert_eq!(self.0.len(), target.len());
        for (moves, word) in self.0.iter().zip(target) {
            let mut bits = [0u32; ROWS];
            for &Move { from, to, mask } in moves {
                for (bits, row) in bits.iter_mut().zip(&source[from.word]) {
                    *bits |= ((u32::from_le_bytes(*row) >> from.shift) & mask) << to.shift;
                }
            }
            *word = bits.map(u32::to_le_bytes);
        }
    }
}

fn packing(format: Format) -> Vec<Move> {
    match format {
        Format::Q2_K => of_k_format(format, 4, [0x03, 0]),
        Format::Q3_K => of_k_format(format, 3, [0x03, 0x01]),
        Format::Q4_K => of_k_format(format, 3, [0x0f, 0]),
        Format::Q5_K => of_k_format(format, 3, [0x0f, 0x01]),
        Format::Q6_K => of_k_format(format, 4, [0x0f, 0x03]),
        Format::IQ2_XXS | Format::IQ2_XS | Format::IQ2_S | Format::IQ3_XXS | Format::IQ3_S => {
            of_grid_format(format)
        }
        _ => Vec::new(),
    }
}

fn bits([from, from_shift]: [usize; 2], [to, to_shift]: [usize; 2], mask: u32) -> Move {
    Move { from: Place { word: from, shift: from_shift }, to: Place { word: to, shift: to_shift }, mask }
}

fn whole(from: usize, to: usize) -> Move {
    bits([from, 0], [to, 0], u32::MAX)
}

/// `masks` are of a weight's low bits and of its high ones.
fn of_k_format(format: Format, scale_words: usize, masks: [u8; 2]) -> Vec<Move> {
    let scales = (0..scale_words)
        .map(|index| whole(Order::File.scales(format, index), Order::Packed.scales(format, index)));
    let weights = (0..64).flat_map(|index| {
        let [from, to] =
            [Order::File, Order::Packed].map(|order| order.weights(format, index / 8, index % 8));
        [0, 1].map(|part| Move { from: from[part], to: to[part], mask: u32::from_le_bytes([masks[part]; 4]) })
    });
    scales.chain(weights.filter(|each| each.mask != 0)).collect()
}

fn of_grid_format(format: Format) -> Vec<Move> {
    let shared: &[usize] = match format {
        Format::IQ2_XS => &[16, 17],
        Format::IQ2_S => &[16, 17, 18, 19],
        Format::IQ3_S => &[16, 17, 26],
        _ => &[],
    };
    let mut moves = Vec::from_iter(shared.iter().enumerate().map(|(to, &from)| whole(from, to)));
    for group in 0..8 {
        let (indices, signs) = (GridWords::of(format).indices(group), GridWords::of(format).signs(group));
        let two_index_words = [0, 1].map(|half| whole(2 * group + half, indices + half));
        // The signs of one of the group's four runs of eight weights, of which the file has `count`.
        let run_of_signs = |run: usize, [word, first]: [usize; 2], count: usize| {
            (0..count).map(move |at| {
                bits([word, first + at], [signs, 8 * (at % 4) + sign_bit(2 * run + at / 4)], 1)
            })
        };
        let all_signs = |word: usize| (0..4).flat_map(move |run| run_of_signs(run, [word, 8 * run], 8));
        let signs_and_scale = |word: usize| {
            (0..4).flat_map(move |run| run_of_signs(run, [word, 7 * run], 7)).chain([bits(
                [word, 28],
                [signs, 28],
                15,
            )])
        };
        match format {
            Format::IQ2_XXS => {
                moves.extend(signs_and_scale(2 * group + 1).chain([whole(2 * group, indices)]))
            }
            Format::IQ2_S => moves.extend(all_signs(8 + group).chain([whole(group, indices)])),
            Format::IQ3_XXS => moves.extend(signs_and_scale(16 + group).chain(two_index_words)),
            Format::IQ3_S => moves.extend(all_signs(18 + group).chain(two_index_words)),
            // In IQ2_XS a run is 16 bits: an index of nine, and seven signs.
            _ => moves.extend((0..4).flat_map(|run| {
                let (word, first) = (2 * group + run / 2, 16 * (run % 2));
                let index = [
                    bits([word, first], [indices, 8 * run], 0xff),
                    bits([word, first + 8], [signs, 28 + run], 1),
                ];
                run_of_signs(run, [word, first + 9], 7).chain(index)
            })),
        }
    }
    moves
}
