//! The one packed layout that serves every format.
//!
//! A tile is 16 rows. Each of its blocks holds the 16 rows' short fields, such as f16 factors, and then their other bytes
//! transposed four at a time, so that one vector load gives the same four bytes of many rows.
//! It uses no other module.

mod bit_order;
mod format;
mod reordering;

pub(crate) use bit_order::{GridWords, Order, sign_bit};
use format::Fields;
pub use format::Format;
use reordering::Reordering;

pub const TILE_ROWS: usize = 16;
/// The bytes of one transposed word: four from each row of a tile.
pub(crate) const WORD: usize = 4 * TILE_ROWS;
/// The bytes of one transposed f16.
pub(crate) const HALF: usize = 2 * TILE_ROWS;

/// The most words that a row has in a block.
const MOST_WORDS: usize = Format::Q6_K.block_bytes() / 4;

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
        let (whole_tiles, rest) = rows.split_at(self.rows / TILE_ROWS * self.tile_bytes());
        let mut last_tile = rest.to_vec();
        last_tile.resize(rest.len().next_multiple_of(self.tile_bytes()), 0);
        let tiles = whole_tiles.chunks(self.tile_bytes()).chain([&last_tile[..]]);
        for (rows, tile) in tiles.zip(packed.chunks_mut(self.tile_bytes())) {
            self.pack_tile(rows, tile);
        }
    }

    fn pack_tile(self, rows: &[u8], tile: &mut [u8]) {
        let (Fields { short, words }, block_bytes) = (self.format.fields(), self.format.block_bytes());
        let (reordering, mut in_file_order) =
            (Reordering::of(self.format, Order::Packed), [[[0; 4]; TILE_ROWS]; MOST_WORDS]);
        for (index, mut block) in tile.chunks_exact_mut(TILE_ROWS * block_bytes).enumerate() {
            let blocks: [_; TILE_ROWS] = std::array::from_fn(|lane| {
                &rows[lane * self.row_bytes + index * block_bytes..][..block_bytes]
            });
            for field in short {
                let target =
                    block.split_off_mut(..TILE_ROWS * field.len()).expect("a block holds its fields");
                match field.len() {
                    1 => transpose::<1>(blocks, field.start, target),
                    _ => transpose::<2>(blocks, field.start, target),
                }
            }
            let Some(reordering) = reordering else {
                transpose::<4>(blocks, words.start, block);
                continue;
            };
            transpose::<4>(
                blocks,
                words.start,
                &mut in_file_order.as_flattened_mut().as_flattened_mut()[..block.len()],
            );
            reordering.apply(&in_file_order, block.as_chunks_mut().0.as_chunks_mut().0);
        }
    }

    /// Gives one row back as it was in the file.
    pub fn unpack_row(self, packed: &[u8], index: usize, row: &mut [u8]) {
        assert!(index < self.rows);
        let tile = &packed[index / TILE_ROWS * self.tile_bytes()..][..self.tile_bytes()];
        let (Fields { short, words }, block_bytes, lane) =
            (self.format.fields(), self.format.block_bytes(), index % TILE_ROWS);
        for (mut source, block) in
            tile.chunks(TILE_ROWS * block_bytes).zip(row[..self.row_bytes].chunks_mut(block_bytes))
        {
            for field in short {
                let lanes = source.split_off(..TILE_ROWS * field.len()).expect("a block holds its fields");
                block[field.clone()].copy_from_slice(&lanes[lane * field.len()..][..field.len()]);
            }
            let mut own = [[[0; 4]; 1]; MOST_WORDS];
            for (word, lanes) in own.iter_mut().zip(source.as_chunks().0.chunks(TILE_ROWS)) {
                *word = [lanes[lane]];
            }
            let target = block[words.clone()].as_chunks_mut().0.as_chunks_mut().0;
            match Reordering::of(self.format, Order::File) {
                Some(reordering) => reordering.apply(&own, target),
                None => target.copy_from_slice(&own[..target.len()]),
            }
        }
    }
}

/// Fills `target` with `BYTES` of each block in turn, from byte `first` on, and then with their next.
#[inline(always)]
fn transpose<const BYTES: usize>(blocks: [&[u8]; TILE_ROWS], first: usize, target: &mut [u8]) {
    let target = target.as_chunks_mut::<BYTES>().0.as_chunks_mut::<TILE_ROWS>().0;
    // Four rows at a time, whose bytes are then stored as one vector.
    for (quarter, blocks) in blocks.as_chunks::<4>().0.iter().enumerate() {
        let [a, b, c, d] = blocks.map(|block| &block[first..].as_chunks::<BYTES>().0[..target.len()]);
        for (index, lanes) in target.iter_mut().enumerate() {
            lanes.as_chunks_mut().0[quarter] = [a[index], b[index], c[index], d[index]];
        }
    }
}
