//! The ggml block formats that have kernels, and where a model file keeps their fields.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(non_camel_case_types, reason = "these are the names that model files use")]
pub enum Format {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ2_XXS,
    IQ2_XS,
    IQ2_S,
    IQ3_XXS,
    IQ3_S,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    NVFP4,
}

/// Where the parts of a block are in a model file.
pub(super) struct Fields {
    /// Fields of one or two bytes, all of one length.
    pub short: &'static [Range<usize>],
    pub words: Range<usize>,
}

impl Format {
    pub const ALL: [Self; 19] = [
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q8_0,
        Self::Q2_K,
        Self::Q3_K,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
        Self::IQ2_XXS,
        Self::IQ2_XS,
        Self::IQ2_S,
        Self::IQ3_XXS,
        Self::IQ3_S,
        Self::IQ4_NL,
        Self::IQ4_XS,
        Self::MXFP4,
        Self::NVFP4,
    ];

    pub const fn block_weights(self) -> usize {
        match self {
            Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 | Self::Q8_0 | Self::IQ4_NL | Self::MXFP4 => 32,
            Self::NVFP4 => 64,
            _ => 256,
        }
    }

    pub const fn block_bytes(self) -> usize {
        let words = self.fields().words;
        self.short_bytes() + words.end - words.start
    }

    /// Its place in a set of formats.
    pub(crate) fn bit(self) -> u32 {
        1 << self as u32
    }

    /// The bytes of a block's short fields, which come first in the packed layout.
    pub(crate) const fn short_bytes(self) -> usize {
        match self.fields().short {
            [] => 0,
            all @ [first, ..] => all.len() * (first.end - first.start),
        }
    }

    #[expect(clippy::single_range_in_vec_init, reason = "these are lists of ranges")]
    pub(super) const fn fields(self) -> Fields {
        match self {
            Self::Q4_0 | Self::IQ4_NL => Fields { short: &[0..2], words: 2..18 },
            Self::Q4_1 => Fields { short: &[0..2, 2..4], words: 4..20 },
            Self::Q5_0 => Fields { short: &[0..2], words: 2..22 },
            Self::Q5_1 => Fields { short: &[0..2, 2..4], words: 4..24 },
            Self::Q8_0 => Fields { short: &[0..2], words: 2..34 },
            Self::Q2_K => Fields { short: &[80..82, 82..84], words: 0..80 },
            Self::Q3_K => Fields { short: &[108..110], words: 0..108 },
            Self::Q4_K => Fields { short: &[0..2, 2..4], words: 4..144 },
            Self::Q5_K => Fields { short: &[0..2, 2..4], words: 4..176 },
            Self::Q6_K => Fields { short: &[208..210], words: 0..208 },
            Self::IQ2_XXS => Fields { short: &[0..2], words: 2..66 },
            Self::IQ2_XS => Fields { short: &[0..2], words: 2..74 },
            Self::IQ2_S => Fields { short: &[0..2], words: 2..82 },
            Self::IQ3_XXS => Fields { short: &[0..2], words: 2..98 },
            Self::IQ3_S => Fields { short: &[0..2], words: 2..110 },
            Self::IQ4_XS => Fields { short: &[0..2, 2..4], words: 4..136 },
            Self::MXFP4 => Fields { short: &[0..1], words: 1..17 },
            Self::NVFP4 => Fields { short: &[], words: 0..36 },
        }
    }
}
