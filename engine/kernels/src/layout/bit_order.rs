//! Where the formats with large blocks keep each weight's bits: in a model file, and in our layout.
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
    /// Of the four weights at `step` of `group`: their low bits, and the bits above those.
    #[inline(always)]
    pub(crate) fn weights(self, format: Format, group: usize, step: usize) -> [Place; 2] {
        let at = |word, shift| Place { word, shift };
        let in_turn = |first: usize, step: usize| at(first + step / 2, 4 * (step % 2));
        let by_pairs_of_groups = |first: usize| at(first + 8 * (group / 2) + step, 4 * (group % 2));
        let by_fours_of_groups = |first: usize| at(first + 8 * (group / 4) + step, 2 * (group % 4));
        match (format, self) {
            (Format::Q2_K, Self::File) => [by_fours_of_groups(4); 2],
            (Format::Q2_K, Self::Packed) => {
                [at(self.scales(format, group / 2) + 1 + 2 * (group % 2) + step / 4, 2 * (step % 4)); 2]
            }
            (Format::Q3_K, Self::File) => [by_fours_of_groups(8), at(step, group)],
            // Six steps have their three bits together, and the last two fill what those leave.
            (Format::Q3_K, Self::Packed) if step < 6 => {
                [0, 2].map(|bit| at(3 + 3 * group + step / 2, 3 * (step % 2) + bit))
            }
            (Format::Q3_K, Self::Packed) => [at(3 * group + step - 3, 6), at(5 + 3 * group, step)],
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
            (Format::Q2_K, Self::Packed) => 5 * index,
            (Format::Q3_K, Self::File) => 24 + index,
            (Format::Q6_K, Self::File) => 48 + index,
            (Format::Q6_K, Self::Packed) => 13 * index,
            _ => index,
        }
    }
}

/// A packed block of a format whose weights come from a grid: a few words for the whole block, and then for each
/// group the low bytes of its indices and its signs.
#[derive(Clone, Copy)]
pub(crate) struct GridWords {
    /// The words that hold what the groups have no room for: the indices' high bits first, and then scales.
    pub shared: usize,
    /// One for entries of eight weights, and two for entries of four.
    pub indices_per_group: usize,
}

impl GridWords {
    pub(crate) const fn of(format: Format) -> Self {
        let (shared, indices_per_group) = match format {
            Format::IQ2_XXS => (0, 1),
            Format::IQ2_XS => (2, 1),
            Format::IQ2_S => (4, 1),
            Format::IQ3_XXS => (0, 2),
            Format::IQ3_S => (3, 2),
            _ => panic!("the format has no grid"),
        };
        Self { shared, indices_per_group }
    }

    #[inline(always)]
    pub(crate) fn indices(self, group: usize) -> usize {
        self.shared + group * (self.indices_per_group + 1)
    }

    /// Where every eighth sign follows from the others, the top four bits are free for something else.
    #[inline(always)]
    pub(crate) fn signs(self, group: usize) -> usize {
        self.indices(group) + self.indices_per_group
    }
}

/// Which bit of each byte of a packed word of signs belongs to the weights at `step`.
#[inline(always)]
pub(crate) fn sign_bit(step: usize) -> usize {
    4 * (step % 2) + step / 2
}
