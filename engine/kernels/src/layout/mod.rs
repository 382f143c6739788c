//! The one packed layout that serves every format.
//!
//! A tile is 16 rows. Each of its blocks holds the 16 rows' short fields, such as f16 factors, and then their other bytes
//! transposed four at a time, so that one vector load gives the same four bytes of many rows.
//! It uses no other module.

mod bit_order;

use std::ops::Range;

pub(crate) use bit_order::Order;
use bit_order::reorder;

pub const TILE_ROWS: usize = 16;
/// The bytes of one transposed word: four from each row of a tile.
pub(crate) const WORD: usize = 4 * TILE_ROWS;
/// The bytes of one transposed f16.
pub(crate) const HALF: usize = 2 * TILE_ROWS;

/// The ggml block formats that have kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(non_camel_case_types, reason = "these are the names that model files use")]
pub enum Format {
    Q4_0,
    Q5_0,
    Q8_0,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
}

/// Where the parts of a block are in a model file.
struct Fields {
    /// Fields of one or two bytes.
    short: &'static [Range<usize>],
    words: Range<usize>,
}

impl Format {
    pub const ALL: [Self; 9] = [
        Self::Q4_0,
        Self::Q5_0,
        Self::Q8_0,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
        Self::IQ4_NL,
        Self::IQ4_XS,
        Self::MXFP4,
    ];

    pub const fn block_weights(self) -> usize {
        match self {
            Self::Q4_K | Self::Q5_K | Self::Q6_K | Self::IQ4_XS => 256,
            Self::Q4_0 | Self::Q5_0 | Self::Q8_0 | Self::IQ4_NL | Self::MXFP4 => 32,
        }
    }

    pub const fn block_bytes(self) -> usize {
        let words = self.fields().words;
        self.short_bytes() + words.end - words.start
    }

    /// The bytes of a block's short fields, which come first in the packed layout.
    pub(crate) const fn short_bytes(self) -> usize {
        let short = self.fields().short;
        short.len() * (short[0].end - short[0].start)
    }

    #[expect(clippy::single_range_in_vec_init, reason = "these are lists of ranges")]
    const fn fields(self) -> Fields {
        match self {
            Self::Q4_0 | Self::IQ4_NL => Fields { short: &[0..2], words: 2..18 },
            Self::Q5_0 => Fields { short: &[0..2], words: 2..22 },
            Self::Q8_0 => Fields { short: &[0..2], words: 2..34 },
            Self::Q4_K => Fields { short: &[0..2, 2..4], words: 4..144 },
            Self::Q5_K => Fields { short: &[0..2, 2..4], words: 4..176 },
            Self::Q6_K => Fields { short: &[208..210], words: 0..208 },
            Self::IQ4_XS => Fields { short: &[0..2, 2..4], words: 4..136 },
            Self::MXFP4 => Fields { short: &[0..1], words: 1..17 },
        }
    }
}

/// One weight matrix. A stack of experts is several of these, one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub(crate) format: Format,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    row_bytes: usize,
}

impl Shape {
    /// `None` unless there is at least one row, of whole blocks.
    pub fn new(format: Format, rows: usize, columns: usize) -> Option<Self> {
        let fits = rows > 0 && columns > 0 && columns.is_multiple_of(format.block_weights());
        let row_bytes = columns / format.block_weights() * format.block_bytes();
        fits.then_some(Self { format, rows, columns, row_bytes })
    }

    pub fn format(self) -> Format {
        self.format
    }

    pub fn rows(self) -> usize {
        self.rows
    }

    pub fn columns(self) -> usize {
        self.columns
    }

    pub fn row_bytes(self) -> usize {
        self.row_bytes
    }

    pub fn tiles(self) -> usize {
        self.rows.div_ceil(TILE_ROWS)
    }

    pub fn tile_bytes(self) -> usize {
        TILE_ROWS * self.row_bytes()
    }

    /// As many bytes as in the file, plus the rows that fill the last tile.
    pub fn packed_bytes(self) -> usize {
        self.tiles() * self.tile_bytes()
    }

    pub fn pack(self, rows: &[u8], packed: &mut [u8]) {
        assert_eq!(rows.len(), self.rows * self.row_bytes());
        assert_eq!(packed.len(), self.packed_bytes());
        for (rows, tile) in rows.chunks(self.tile_bytes()).zip(packed.chunks_mut(self.tile_bytes())) {
            if rows.len() < tile.len() {
                tile.fill(0);
            }
            for (lane, row) in rows.chunks(self.row_bytes()).enumerate() {
                self.for_each_field(lane, |in_row, in_tile| tile[in_tile].copy_from_slice(&row[in_row]));
            }
            for block in tile.chunks_mut(TILE_ROWS * self.format.block_bytes()) {
                let words = &mut block[TILE_ROWS * self.format.short_bytes()..];
                reorder::<WORD>(self.format, Order::Packed, words.as_chunks_mut().0);
            }
        }
    }

    /// Gives one row back as it was in the file.
    pub fn unpack_row(self, packed: &[u8], index: usize, row: &mut [u8]) {
        assert!(index < self.rows);
        let tile = &packed[index / TILE_ROWS * self.tile_bytes()..][..self.tile_bytes()];
        self.for_each_field(index % TILE_ROWS, |in_row, in_tile| row[in_row].copy_from_slice(&tile[in_tile]));
        for block in row[..self.row_bytes()].chunks_mut(self.format.block_bytes()) {
            reorder::<4>(self.format, Order::File, block[self.format.fields().words].as_chunks_mut().0);
        }
    }

    /// Visits every field of the row in `lane`, with its place in the row and its place in the tile.
    #[inline(always)]
    fn for_each_field(self, lane: usize, mut visit: impl FnMut(Range<usize>, Range<usize>)) {
        let Fields { short, words } = self.format.fields();
        for block in (0..self.row_bytes()).step_by(self.format.block_bytes()) {
            let mut in_tile = block * TILE_ROWS;
            for field in short {
                let start = in_tile + field.len() * lane;
                visit(block + field.start..block + field.end, start..start + field.len());
                in_tile += field.len() * TILE_ROWS;
            }
            for word in words.clone().step_by(4) {
                visit(block + word..block + word + 4, in_tile + 4 * lane..in_tile + 4 * lane + 4);
                in_tile += WORD;
            }
        }
    }
}
