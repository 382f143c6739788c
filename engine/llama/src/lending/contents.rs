//! What a slot holds. It is all plain numbers, so any bits are valid, and the reader checks each as an index.

use numaserve_kernels::InputBlock;

pub(super) const MOST_PARTS: usize = 32;
pub(super) const INPUT_BLOCKS: usize = 9 << 10;
pub(super) const OUTPUT_FLOATS: usize = 128 << 10;
pub(super) const QUERY_BYTES: usize = 208 << 10;
pub(super) const MASK_ENTRIES: usize = 144 << 10;
pub(super) const MOST_HEADS_IN_GROUP: usize = 64;

#[repr(C)]
pub(super) struct Contents {
    is_attention: u64,
    order: AnyOrder,
    pub outputs: [f32; OUTPUT_FLOATS],
}

#[repr(C)]
union AnyOrder {
    product: ProductOrder,
    attention: AttentionOrder,
}

pub(super) enum Order<'a> {
    Product(&'a ProductOrder),
    Attention(&'a mut AttentionOrder),
}

/// Its parts' outputs lie one after another. Each part has a row of whole tiles for each of its inputs.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct ProductOrder {
    /// Their place among the model's packed weights.
    pub weights: usize,
    pub count: usize,
    pub parts: [ProductPart; MOST_PARTS],
    pub inputs: [InputBlock; INPUT_BLOCKS],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct ProductPart {
    pub matrix: usize,
    pub first_tile: usize,
    pub tiles: usize,
    pub first_block: usize,
    pub inputs: usize,
}

/// Some tokens' attention to one KV head. Its queries and outputs go by token, and then by head of the group.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct AttentionOrder {
    pub tokens: usize,
    pub group: usize,
    pub first_tile: usize,
    pub tiles: usize,
    pub key_count: usize,
    pub keys: CopiedRows,
    pub values: CopiedRows,
    pub scale: f32,
    pub soft_cap: Optional<f32>,
    pub sinks: Optional<[f32; MOST_HEADS_IN_GROUP]>,
    pub queries: [u8; QUERY_BYTES],
    pub mask: [u16; MASK_ENTRIES],
}

/// In the mailbox's copy of the cache.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct CopiedRows {
    pub first_byte: usize,
    /// An index into a list that both sides have.
    pub element: usize,
    pub length: usize,
}

/// An `Option` has bits that are not valid.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Optional<T> {
    pub is_some: u32,
    pub value: T,
}

impl<T> Optional<T> {
    pub(super) fn get(&self) -> Option<&T> {
        (self.is_some != 0).then_some(&self.value)
    }
}

impl Contents {
    pub(super) fn new_product(&mut self) -> &mut ProductOrder {
        self.is_attention = 0;
        // SAFETY: any bits are valid.
        unsafe { &mut self.order.product }
    }

    pub(super) fn new_attention(&mut self) -> &mut AttentionOrder {
        self.is_attention = 1;
        // SAFETY: any bits are valid.
        unsafe { &mut self.order.attention }
    }

    pub(super) fn order_and_outputs(&mut self) -> (Order<'_>, &mut [f32]) {
        // SAFETY: any bits are valid.
        let order = unsafe {
            if self.is_attention == 0 {
                Order::Product(&self.order.product)
            } else {
                Order::Attention(&mut self.order.attention)
            }
        };
        (order, &mut self.outputs)
    }
}
