//! Where the K formats keep each weight's bits: in a model file, and in our layout.
//!
//! A file spreads a group's bits over its block. We store them in the order of use, so that a product's
//! addresses only rise, which is what the CPU's prefetcher follows best.

use super::Format;

/// The same bits of each byte of a word, from bit `shift` on.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub word: usize,
    pub shift: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    File,
    Packed,
}

impl Order {
    /// Of the four weights at `step` of `group`: their nibbles, and the bits above those.
    #[inline(always)]
    pub(crate) fn weights(self, format: Format, group: usize, step: usize) -> [Place; 2] {
        let at = |word, shift| Place { word, shift };
        let in_turn = |first: usize, step: usize| at(first + step / 2, 4 * (step % 2));
        let by_pairs_of_groups = |first: usize| at(first + 8 * (group / 2) + step, 4 * (group % 2));
        match (format, self) {
            (Format::Q4_K, Self::File) => [by_pairs_of_groups(3); 2],
            (Format::Q4_K, Self::Packed) => [in_turn(3 + 4 * group, step); 2],
            (Format::Q5_K, Self::File) => [by_pairs_of_groups(11), at(3 + step, group)],
            (Format::Q5_K, Self::Packed) => [in_turn(4 + 5 * group, step), at(3 + 5 * group, step)],
            (Format::Q6_K, Self::File) => {
                let (side, quarter) = (group / 4, group % 4);
                [
                    at(16 * side + 8 * (quarter % 2) + step, 4 * (quarter / 2)),
                    at(32 + 8 * side + step, 2 * quarter),
                ]
            }
            (Format::Q6_K, Self::Packed) => {
                let first = self.scales(format, group / 2) + 1 + 6 * (group % 2) + 3 * (step / 4);
                [in_turn(first + 1, step % 4), at(first, 2 * (step % 4))]
            }
            _ => unreachable!("the format is stored as its file has it"),
        }
    }

    /// The word at `index` among those that hold scales.
    #[inline(always)]
    pub(crate) fn scales(self, format: Format, index: usize) -> usize {
        match (format, self) {
            (Format::Q6_K, Self::File) => 48 + index,
            (Format::Q6_K, Self::Packed) => 13 * index,
            _ => index,
        }
    }
}

/// Puts one block's words into the order `to`, from the other. A word is `BYTES` long: four for each row.
pub(crate) fn reorder<const BYTES: usize>(format: Format, to: Order, words: &mut [[u8; BYTES]]) {
    let (scale_words, high_bits) = match format {
        Format::Q4_K => (3, 0),
        Format::Q5_K => (3, 0x0101_0101),
        Format::Q6_K => (4, 0x0303_0303),
        _ => return,
    };
    let from = if to == Order::File { Order::Packed } else { Order::File };
    let mut moved = [[0; BYTES]; Format::Q6_K.block_bytes() / 4];
    (0..scale_words).for_each(|index| moved[to.scales(format, index)] = words[from.scales(format, index)]);
    for (group, step) in (0..64).map(|index| (index / 8, index % 8)) {
        let places = from.weights(format, group, step).into_iter().zip(to.weights(format, group, step));
        for ((from, to), mask) in places.zip([0x0f0f_0f0f, high_bits]).filter(|&(_, mask)| mask != 0) {
            let rows = words[from.word].as_chunks().0.iter().zip(moved[to.word].as_chunks_mut().0);
            for (source, target) in rows {
                let bits = ((u32::from_le_bytes(*source) >> from.shift) & mask) << to.shift;
                *target = (u32::from_le_bytes(*target) | bits).to_le_bytes();
            }
        }
    }
    words.copy_from_slice(&moved[..words.len()]);
}
