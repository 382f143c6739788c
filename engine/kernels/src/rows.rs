//! Rows of numbers that are used as they are stored: float weights, activations and the KV cache.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;

use crate::accumulate::CACHE_LINE;
use crate::floats::{FLOAT_GROUP, Floats};
use crate::isa::{Isa, prefetch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F32,
    F16,
    BF16,
    Q8_0,
    Q4_0,
}

impl Element {
    pub const fn row_bytes(self, length: usize) -> usize {
        match self {
            Self::F32 => 4 * length,
            Self::F16 | Self::BF16 => 2 * length,
            Self::Q8_0 => length.div_ceil(32) * 34,
            Self::Q4_0 => length.div_ceil(32) * 18,
        }
    }
}

/// An [`Element`] as a type, so that a kernel is compiled for each.
pub(crate) trait Load {
    const ELEMENT: Element;

    /// # Safety
    /// `row` must hold a vector's worth of elements from `index`, which must be a multiple of the lanes.
    #[inline(always)]
    unsafe fn load<I: Isa>(isa: I, row: *const u8, index: usize) -> I::Float {
        // SAFETY: each arm reads just those elements, and the scale of their block if they have one.
        unsafe {
            match Self::ELEMENT {
                Element::F32 => isa.bits_as_float(isa.load(row.add(4 * index))),
                Element::F16 => isa.load_f16(row.add(2 * index)),
                Element::BF16 => isa.bits_as_float(isa.shift_left(isa.load_u16(row.add(2 * index)), 16)),
                Element::Q8_0 => {
                    let block = row.add(index / 32 * 34);
                    let scale = [block.cast::<u16>().read_unaligned(); FLOAT_GROUP];
                    isa.mul(
                        isa.to_float(isa.load_i8(block.add(2 + index % 32))),
                        isa.load_f16(scale.as_ptr().cast()),
                    )
                }
                Element::Q4_0 => {
                    let block = row.add(index / 32 * 18);
                    let scale = [block.cast::<u16>().read_unaligned(); FLOAT_GROUP];
                    let bytes = isa.load_i8(block.add(2 + index % 16));
                    let nibbles = if index % 32 < 16 { bytes } else { isa.shift_right(bytes, 4) };
                    let centred = isa.add_int(isa.and(nibbles, isa.splat(15)), isa.splat(-8));
                    isa.mul(isa.to_float(centred), isa.load_f16(scale.as_ptr().cast()))
                }
            }
        }
    }
}

macro_rules! element_types {
    ($($name:ident = $element:ident),*) => {$(
        pub(crate) struct $name;
        impl Load for $name {
            const ELEMENT: Element = Element::$element;
        }
    )*};
}
element_types!(F32 = F32, F16 = F16, Bf16 = BF16, Q80 = Q8_0, Q40 = Q4_0);

/// Evaluates `$body` with `$name` as the type of `$element`.
macro_rules! with_element {
    ($element:expr, $name:ident => $body:expr) => {
        match $element {
            $crate::rows::Element::F32 => {
                type $name = $crate::rows::F32;
                $body
            }
            $crate::rows::Element::F16 => {
                type $name = $crate::rows::F16;
                $body
            }
            $crate::rows::Element::BF16 => {
                type $name = $crate::rows::Bf16;
                $body
            }
            $crate::rows::Element::Q8_0 => {
                type $name = $crate::rows::Q80;
                $body
            }
            $crate::rows::Element::Q4_0 => {
                type $name = $crate::rows::Q40;
                $body
            }
        }
    };
}
pub(crate) use with_element;

/// Rows at a fixed distance from each other.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    /// Cells, because one thread may add a row to a KV cache while others read theirs.
    pub bytes: &'a [Cell<u8>],
    pub element: Element,
    /// In elements: a multiple of [`FLOAT_GROUP`].
    pub length: usize,
    /// In bytes.
    pub stride: usize,
}

impl<'a> Rows<'a> {
    #[inline(always)]
    pub(crate) fn row<E: Load>(&self, index: usize) -> Row<'a, E> {
        assert!(self.element == E::ELEMENT);
        let bytes = &self.bytes[index * self.stride..][..E::ELEMENT.row_bytes(self.length)];
        Row { start: bytes.as_ptr().cast(), length: self.length, borrow: PhantomData }
    }

    /// `count` rows from `first`, with one check of their bounds.
    #[inline(always)]
    pub(crate) fn run<E: Load>(
        &self,
        first: usize,
        count: usize,
    ) -> impl Iterator<Item = Row<'a, E>> + use<'a, E> {
        let (first, _last, stride) = (self.row::<E>(first), self.row::<E>(first + count - 1), self.stride);
        (0..count).map(move |index| Row { start: first.start.wrapping_add(index * stride), ..first })
    }

    /// Asks for a row that may not exist.
    #[inline(always)]
    pub(crate) fn prefetch(&self, index: usize) {
        for offset in (0..self.element.row_bytes(self.length)).step_by(CACHE_LINE) {
            prefetch(self.bytes.as_ptr().wrapping_add(index * self.stride + offset).cast());
        }
    }
}

/// For each head, a row for each token.
#[derive(Clone, Copy)]
pub struct Heads<'a> {
    /// The first head's rows. Its bytes reach to the end of the last head's.
    pub first: Rows<'a>,
    pub count: usize,
    /// In bytes.
    pub stride: usize,
}

impl<'a> Heads<'a> {
    pub fn row_bytes(&self) -> usize {
        self.first.element.row_bytes(self.first.length)
    }

    /// One head's row for one token, as it is stored.
    pub fn stored_row(&self, head: usize, token: usize) -> &'a [Cell<u8>] {
        &self.first.bytes[head * self.stride + token * self.first.stride..][..self.row_bytes()]
    }

    #[inline(always)]
    pub(crate) fn head(&self, index: usize) -> Rows<'a> {
        Rows { bytes: &self.first.bytes[index * self.stride..], ..self.first }
    }

    pub fn skipping(&self, tokens: usize) -> Self {
        Self { first: Rows { bytes: &self.first.bytes[tokens * self.first.stride..], ..self.first }, ..*self }
    }

    #[inline(always)]
    pub(crate) fn prefetcher(&self, token: usize, heads: Range<usize>) -> Prefetcher {
        let Rows { bytes, element, length, stride } = self.first;
        let next = bytes.as_ptr().wrapping_add(token * stride + heads.start * self.stride).cast();
        let lines_in_row = element.row_bytes(length).div_ceil(CACHE_LINE);
        let run_bytes = (heads.len() - 1) * self.stride + element.row_bytes(length);
        Prefetcher { next, offset: 0, run_bytes, stride, lines_in_row }
    }
}

/// Asks for some heads' rows in the order that they lie in memory, a few at a time.
pub(crate) struct Prefetcher {
    next: *const u8,
    offset: usize,
    run_bytes: usize,
    stride: usize,
    lines_in_row: usize,
}

impl Prefetcher {
    #[inline(always)]
    pub(crate) fn fetch(&mut self, rows: usize) {
        for _ in 0..rows * self.lines_in_row / 2 {
            prefetch(self.next.wrapping_add(self.offset));
            prefetch(self.next.wrapping_add(self.offset + CACHE_LINE));
            self.offset += 2 * CACHE_LINE;
            if self.offset >= self.run_bytes {
                (self.next, self.offset) = (self.next.wrapping_add(self.stride), 0);
            }
        }
    }
}

/// One row, whose bounds have been checked.
pub(crate) struct Row<'a, E> {
    start: *const u8,
    length: usize,
    borrow: PhantomData<(&'a [u8], E)>,
}

impl<E> Clone for Row<'_, E> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<E> Copy for Row<'_, E> {}

impl<'a> Row<'a, F32> {
    #[inline(always)]
    pub(crate) fn of_cells(cells: &'a [Cell<f32>]) -> Self {
        Self { start: cells.as_ptr().cast(), length: cells.len(), borrow: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn get(self, index: usize) -> f32 {
        assert!(index < self.length);
        // SAFETY: the row has that float.
        unsafe { self.start.cast::<f32>().add(index).read_unaligned() }
    }
}

impl<E: Load> Row<'_, E> {
    #[inline(always)]
    pub(crate) fn vectors<I: Isa>(self) -> usize {
        self.length / I::LANES
    }

    /// The vector at `index`, counted in vectors.
    #[inline(always)]
    pub(crate) fn vector<I: Isa>(self, isa: I, index: usize) -> I::Float {
        assert!(index < self.vectors::<I>());
        // SAFETY: the row has that whole vector.
        unsafe { E::load(isa, self.start, index * I::LANES) }
    }
}

/// Every dot product of four rows with `N` inputs, reading each once.
#[inline(always)]
pub(crate) fn dots<I: Isa, E: Load, const N: usize>(
    isa: I,
    rows: [Row<E>; 4],
    inputs: [Row<F32>; N],
) -> [[f32; 4]; N] {
    let length = rows[0].length;
    assert!(length.is_multiple_of(I::LANES));
    assert!(rows.iter().all(|row| row.length == length) && inputs.iter().all(|input| input.length == length));
    let mut sums = [[isa.zero(); 4]; N];
    for index in 0..length / I::LANES {
        let mut vectors = [isa.zero(); N];
        for n in 0..N {
            vectors[n] = inputs[n].vector(isa, index);
        }
        for (place, row) in rows.iter().enumerate() {
            let row = row.vector(isa, index);
            for n in 0..N {
                sums[n][place] = isa.pinned_mul_add(row, vectors[n], sums[n][place]);
            }
        }
    }
    let mut totals = [[0.0; 4]; N];
    for n in 0..N {
        totals[n] = isa.sum_each(sums[n]);
    }
    totals
}
