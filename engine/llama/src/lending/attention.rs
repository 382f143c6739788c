//! Both sides of a batch's attention that is lent. The cache stays with the owner, which first copies one layer of it.

use std::cell::Cell;
use std::ops::Range;

use numaserve_kernels::{Attention, AttentionShape, Element, Heads, Kernels, Rows, Scratch, runs_within};

use super::borrower::{Borrower, Lendable};
use super::contents::{
    AttentionOrder, Contents, CopiedRows, MASK_ENTRIES, MOST_HEADS_IN_GROUP, OUTPUT_FLOATS, Optional,
    QUERY_BYTES,
};
use super::lenders::{Lanes, Lenders};
use super::mailbox::CACHE_COPY_BYTES;

/// With fewer, copying the cache would cost too much of what lending saves.
const FEWEST_LENT_TOKENS: usize = 64;
/// A few milliseconds' work. An order has at least one tile all the same.
const MOST_MULTIPLY_ADDS: usize = 200 << 20;
const ELEMENTS: [Element; 5] = [Element::F32, Element::F16, Element::BF16, Element::Q8_0, Element::Q4_0];
const TILE: usize = Attention::TILE_QUERIES;

/// A long context's mask does not fit in a slot, even for one tile.
pub(crate) fn suits_lending(shape: AttentionShape) -> bool {
    let group = shape.heads / shape.kv_heads;
    shape.tokens >= FEWEST_LENT_TOKENS
        && group <= MOST_HEADS_IN_GROUP
        && TILE.div_ceil(group) * shape.keys <= MASK_ENTRIES
}

/// Where the copy has each KV head: its keys, and then its values. Heads that do not fit are not lent.
#[derive(Clone, Copy)]
struct CopyLayout {
    key_bytes: usize,
    head_bytes: usize,
    heads: usize,
}

impl CopyLayout {
    fn of(Attention { shape, keys, values, .. }: &Attention) -> Self {
        let [key_bytes, value_bytes] = [keys, values].map(|heads| shape.keys * row_bytes(&heads.first));
        let head_bytes = key_bytes + value_bytes;
        Self { key_bytes, head_bytes, heads: shape.kv_heads.min(CACHE_COPY_BYTES / head_bytes) }
    }
}

fn row_bytes(rows: &Rows) -> usize {
    rows.element.row_bytes(rows.length)
}

fn row<'a>(heads: &Heads<'a>, head: usize, token: usize) -> &'a [Cell<u8>] {
    &heads.first.bytes[head * heads.stride + token * heads.first.stride..][..row_bytes(&heads.first)]
}

fn copy<T: Copy>(from: &[Cell<T>], to: &[Cell<T>]) {
    to.iter().zip(from).for_each(|(to, from)| to.set(from.get()));
}

/// Copies some of the keys, with their values, to every lender that may get attention in this graph.
///
/// # Safety
/// No two threads may be given the same key, and no attention may be running.
pub(crate) unsafe fn copy_cache(attention: &Attention, keys: Range<usize>, lenders: &Lenders) {
    let layout = CopyLayout::of(attention);
    // SAFETY: the caller vouches for it.
    for target in unsafe { lenders.cache_copies() } {
        for (key, head) in keys.clone().flat_map(|key| (0..layout.heads).map(move |head| (key, head))) {
            for (heads, first_byte) in [(&attention.keys, 0), (&attention.values, layout.key_bytes)] {
                let row = row(heads, head, key);
                copy(row, &target[head * layout.head_bytes + first_byte + key * row.len()..][..row.len()]);
            }
        }
    }
}

/// One thread's work on attention whose cache has been [copied](copy_cache).
/// `deal` calls its argument with each run of tiles that falls to this thread.
pub(crate) fn attend_runs(
    kernels: Kernels,
    attention: &Attention,
    lanes: Lanes,
    scratch: &mut Scratch,
    deal: impl FnOnce(&mut dyn FnMut(Range<usize>)),
) {
    let (shape, layout) = (attention.shape, CopyLayout::of(attention));
    let operator = Attending { kernels, attention, layout, group: shape.heads / shape.kv_heads };
    let mut borrower = Borrower::new(operator, lanes.with_cache_copy(), scratch);
    if borrower.lanes.is_empty() {
        return deal(&mut |tiles| kernels.attend(attention, tiles, borrower.scratch));
    }
    let most_tiles = borrower.operator.most_tiles();
    deal(&mut |tiles| {
        for (kv_head, tiles) in runs_within(tiles, attention.tiles() / shape.kv_heads) {
            for first in tiles.clone().step_by(most_tiles) {
                borrower
                    .lend_or_compute(HeadTiles { kv_head, tiles: first..tiles.end.min(first + most_tiles) });
            }
        }
    });
    borrower.settle();
}

struct Attending<'a> {
    kernels: Kernels,
    attention: &'a Attention<'a>,
    layout: CopyLayout,
    group: usize,
}

struct HeadTiles {
    kv_head: usize,
    tiles: Range<usize>,
}

impl Attending<'_> {
    fn most_tiles(&self) -> usize {
        let Attention { shape, keys, .. } = self.attention;
        let by_time = MOST_MULTIPLY_ADDS / (TILE * shape.keys * (keys.first.length + shape.value_length));
        let by_mask = (MASK_ENTRIES / shape.keys).saturating_sub(1) * self.group / TILE;
        by_time.min(by_mask).max(1)
    }

    fn queries(&self, tiles: &Range<usize>) -> Range<usize> {
        tiles.start * TILE..(tiles.end * TILE).min(self.attention.shape.tokens * self.group)
    }

    /// They begin with a tile, so that the lender cuts them into the same tiles, which round alike.
    fn tokens(&self, tiles: &Range<usize>) -> Range<usize> {
        let queries = self.queries(tiles);
        let first = (0..=queries.start / self.group).rfind(|token| (token * self.group).is_multiple_of(TILE));
        first.unwrap_or(0)..queries.end.div_ceil(self.group)
    }
}

impl Lendable for Attending<'_> {
    type Part = HeadTiles;

    fn write_order(&self, contents: &mut Contents, parts: &[HeadTiles]) -> usize {
        let (&Self { attention, layout, group, .. }, HeadTiles { kv_head, tiles }) = (self, &parts[0]);
        let (tokens, keys, query_bytes) =
            (self.tokens(tiles), attention.shape.keys, row_bytes(&attention.queries.first));
        let fits = *kv_head < layout.heads
            && tokens.len() * keys <= MASK_ENTRIES
            && tokens.len() * group * query_bytes <= QUERY_BYTES
            && tokens.len() * group * attention.shape.value_length <= OUTPUT_FLOATS;
        if !fits {
            return 0;
        }
        let (order, heads) = (contents.new_attention(), kv_head * group..(kv_head + 1) * group);
        (order.tokens, order.group, order.key_count) = (tokens.len(), group, keys);
        (order.first_tile, order.tiles) = (tiles.start - tokens.start * group / TILE, tiles.len());
        let copied = |Rows { element, length, .. }: Rows, offset| CopiedRows {
            first_byte: kv_head * layout.head_bytes + offset,
            element: ELEMENTS.iter().position(|&own| own == element).expect("all are listed"),
            length,
        };
        (order.keys, order.values) =
            (copied(attention.keys.first, 0), copied(attention.values.first, layout.key_bytes));
        order.scale = attention.scale;
        order.soft_cap = Optional {
            is_some: attention.soft_cap.is_some().into(),
            value: attention.soft_cap.unwrap_or_default(),
        };
        order.sinks.is_some = attention.sinks.is_some().into();
        attention.sinks.inspect(|sinks| order.sinks.value[..group].copy_from_slice(&sinks[heads.clone()]));

        let mut queries =
            Cell::from_mut(&mut order.queries[..]).as_slice_of_cells().chunks_exact(query_bytes);
        for (token, mask) in tokens.zip(order.mask.chunks_exact_mut(keys)) {
            mask.copy_from_slice(&attention.mask[token * attention.mask_stride..][..keys]);
            heads
                .clone()
                .zip(&mut queries)
                .for_each(|(head, target)| copy(row(&attention.queries, head, token), target));
        }
        1
    }

    fn take_outputs(&self, outputs: &[f32], parts: &[HeadTiles]) {
        let (Attention { shape, outputs: targets, .. }, HeadTiles { kv_head, tiles }) =
            (self.attention, &parts[0]);
        let (first, length) = (self.tokens(tiles).start * self.group, shape.value_length);
        for query in self.queries(tiles) {
            let (token, head) = (query / self.group, kv_head * self.group + query % self.group);
            let target = &targets[(token * shape.heads + head) * length..][..length];
            target
                .iter()
                .zip(&outputs[(query - first) * length..])
                .for_each(|(cell, &value)| cell.set(value));
        }
    }

    fn compute(&self, HeadTiles { kv_head, tiles }: HeadTiles, scratch: &mut Scratch) {
        let first = kv_head * (self.attention.tiles() / self.attention.shape.kv_heads);
        self.kernels.attend(self.attention, first + tiles.start..first + tiles.end, scratch);
    }
}

/// The lender's side.
pub(super) fn fill(
    order: &mut AttentionOrder,
    outputs: &[Cell<f32>],
    cache: &[Cell<u8>],
    kernels: Kernels,
    scratch: &mut Scratch,
) {
    let one_head = |CopiedRows { first_byte, element, length }| {
        let element = ELEMENTS[element];
        let first = Rows { bytes: &cache[first_byte..], element, length, stride: element.row_bytes(length) };
        Heads { first, count: 1, stride: 0 }
    };
    let (group, length) = (order.group, order.keys.length);
    let (bytes, query_bytes) =
        (Cell::from_mut(&mut order.queries[..]).as_slice_of_cells(), Element::F32.row_bytes(length));
    let first = Rows { bytes, element: Element::F32, length, stride: group * query_bytes };
    let attention = Attention {
        shape: AttentionShape {
            tokens: order.tokens,
            heads: group,
            kv_heads: 1,
            keys: order.key_count,
            value_length: order.values.length,
        },
        queries: Heads { first, count: group, stride: query_bytes },
        keys: one_head(order.keys),
        values: one_head(order.values),
        mask: &order.mask,
        mask_stride: order.key_count,
        scale: order.scale,
        soft_cap: order.soft_cap.get().copied(),
        sinks: order.sinks.get().map(|sinks| &sinks[..group]),
        outputs,
    };
    kernels.attend(&attention, order.first_tile..order.first_tile + order.tiles, scratch);
}
