//! Claims weights as a model loads, and keeps them in the kernels' layout.

use std::cell::Cell;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use nix::libc;
use nix::sys::mman::{MmapAdvise, madvise};
use numaserve_kernels::{Format, Shape, TILE_ROWS};

use super::tensor::Tensor;
use crate::affinity::bind_to_node;
use crate::{Split, c_int, shim, sys};

const HUGE_PAGE: usize = 2 << 20;

#[derive(Clone, Copy)]
struct Claiming {
    is_on: bool,
    declined_bytes: u64,
}

thread_local! {
    /// Set while llama.cpp places a model's weights.
    static CLAIMING: Cell<Option<Claiming>> = const { Cell::new(None) };
}

/// Runs `place`, in which we take the weights that we have kernels for if `is_on`. None is [added](PackedWeights::add) yet.
pub(crate) fn claiming<T>(is_on: bool, split: &Split, place: impl FnOnce() -> T) -> (T, PackedWeights) {
    CLAIMING.set(Some(Claiming { is_on, declined_bytes: 0 }));
    let placed = place();
    let Claiming { declined_bytes, .. } = CLAIMING.take().expect("loads do not nest");
    (placed, PackedWeights { all: Vec::new(), split: split.clone().into(), declined_bytes })
}

/// A model's, in the order that they were loaded, which is the same in every process. They and the model live alike.
pub struct PackedWeights {
    all: Vec<Matrices>,
    /// Each tensor's `extra` points at it, and its first parameter is its place in the order.
    pub(crate) split: Arc<Split>,
    /// Of the products' weights that are quantized in a way that we have no kernels for.
    pub(crate) declined_bytes: u64,
}

impl PackedWeights {
    pub(crate) fn get(&self, place: usize) -> &Matrices {
        &self.all[place]
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Matrices> {
        self.all.iter()
    }

    /// Binds each share of its memory to its node, and gives the runs of rows that are to be packed into it.
    ///
    /// # Safety
    /// The tensor must be in our buffer, and nothing else may use it while the runs live.
    pub(crate) unsafe fn add<'a>(&mut self, tensor: *mut sys::ggml_tensor) -> Vec<Run<'a>> {
        // SAFETY: the caller vouches for it, and llama.cpp makes no use of a weight's `extra` or its parameters.
        let (matrices, mut packed) = unsafe {
            ((*tensor).extra, (*tensor).op_params[0]) =
                (Arc::as_ptr(&self.split).cast_mut().cast(), c_int(self.all.len()));
            let matrices = claimed(tensor);
            (matrices, std::slice::from_raw_parts_mut(matrices.tensor.data(), matrices.packed_bytes()))
        };
        self.all.push(matrices);
        let (shape, mut runs) = (matrices.shape, Vec::new());
        for share in 0..self.split.shares() {
            let (tiles, bytes) = matrices.place_of(share);
            let rows = tiles.start * TILE_ROWS..shape.rows().min(tiles.end * TILE_ROWS);
            let Some(own) = Shape::new(shape.format(), rows.len(), shape.columns()) else { continue };
            if let Some(share) = self.split.0.get(share) {
                bind_to_node(matrices.address() + bytes.start..matrices.address() + bytes.end, share.node);
            }
            for matrix in 0..matrices.count {
                let packed = packed.split_off_mut(..own.packed_bytes()).expect("the shares fill the tensor");
                runs.push(Run {
                    first_byte: (matrix * shape.rows() + rows.start) * shape.row_bytes(),
                    shape: own,
                    packed,
                });
            }
        }
        runs
    }
}

/// Rows that follow each other both in a file's tensor and packed.
pub(crate) struct Run<'a> {
    /// Among the tensor's bytes in the file.
    pub first_byte: usize,
    pub shape: Shape,
    pub packed: &'a mut [u8],
}

fn kind_of(format: Format) -> sys::ggml_type {
    match format {
        Format::Q4_0 => sys::GGML_TYPE_Q4_0,
        Format::Q4_1 => sys::GGML_TYPE_Q4_1,
        Format::Q5_0 => sys::GGML_TYPE_Q5_0,
        Format::Q5_1 => sys::GGML_TYPE_Q5_1,
        Format::Q8_0 => sys::GGML_TYPE_Q8_0,
        Format::Q2_K => sys::GGML_TYPE_Q2_K,
        Format::Q3_K => sys::GGML_TYPE_Q3_K,
        Format::Q4_K => sys::GGML_TYPE_Q4_K,
        Format::Q5_K => sys::GGML_TYPE_Q5_K,
        Format::Q6_K => sys::GGML_TYPE_Q6_K,
        Format::IQ2_XXS => sys::GGML_TYPE_IQ2_XXS,
        Format::IQ2_XS => sys::GGML_TYPE_IQ2_XS,
        Format::IQ2_S => sys::GGML_TYPE_IQ2_S,
        Format::IQ3_XXS => sys::GGML_TYPE_IQ3_XXS,
        Format::IQ3_S => sys::GGML_TYPE_IQ3_S,
        Format::IQ4_NL => sys::GGML_TYPE_IQ4_NL,
        Format::IQ4_XS => sys::GGML_TYPE_IQ4_XS,
        Format::MXFP4 => sys::GGML_TYPE_MXFP4,
        Format::NVFP4 => sys::GGML_TYPE_NVFP4,
    }
}

/// An IQ2 or IQ3 format's grid, from ggml's header.
pub(crate) fn grid_of(format: Format) -> &'static [u8] {
    let mut length = 0;
    // SAFETY: the shim gives a constant array and its length.
    unsafe {
        let start = shim::numaserve_grid(kind_of(format), &mut length);
        assert!(!start.is_null(), "{format:?} has a grid");
        std::slice::from_raw_parts(start.cast(), length)
    }
}

/// A stack of matrices in a format that we have kernels for. Packed, it lies share by share, and then matrix by matrix.
#[derive(Clone, Copy)]
pub(crate) struct Matrices {
    tensor: Tensor,
    pub shape: Shape,
    pub count: usize,
}

impl Matrices {
    /// `None` for a view too, whose strides mean nothing in our layout.
    pub(crate) fn of(tensor: Tensor) -> Option<Self> {
        let format = Format::ALL.into_iter().find(|&format| kind_of(format) == tensor.kind())?;
        let [columns, rows, count, 1] = tensor.size() else { return None };
        let shape = Shape::new(format, rows, columns)?;
        (tensor.root() == tensor).then_some(Self { tensor, shape, count })
    }

    fn packed_bytes(self) -> usize {
        self.count * self.shape.packed_bytes()
    }

    pub(crate) fn address(self) -> usize {
        self.tensor.data().addr()
    }

    pub(crate) fn split(&self) -> &Split {
        assert!(self.tensor.is_packed());
        // SAFETY: `add` pointed it at its model's split, which lives as long as the tensor.
        unsafe { self.tensor.raw().extra.cast::<Split>().as_ref() }.expect("the weights were loaded")
    }

    /// The tiles of each matrix that a share has, and where they lie among the tensor's bytes.
    fn place_of(&self, share: usize) -> (Range<usize>, Range<usize>) {
        let (tiles, bytes) = (
            self.split().tiles_of(share, self.shape.tiles(), self.tensor.parameter(0).cast_unsigned()),
            self.count * self.shape.tile_bytes(),
        );
        (tiles.clone(), tiles.start * bytes..tiles.end * bytes)
    }

    /// The tiles of each matrix that a share has, and their packed bytes.
    pub(crate) fn share(&self, share: usize) -> (Range<usize>, &[u8]) {
        let (tiles, bytes) = self.place_of(share);
        // SAFETY: our buffer gave the tensor this many bytes, and nothing writes them after loading.
        (tiles, &unsafe { std::slice::from_raw_parts(self.tensor.data(), self.packed_bytes()) }[bytes])
    }

    /// Some tiles of one matrix, as a run from each share that has any of them.
    pub(crate) fn runs(
        &self,
        matrix: usize,
        tiles: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, &[u8])> {
        (0..self.split().shares()).filter_map(move |share| {
            let ((held, packed), tile_bytes) = (self.share(share), self.shape.tile_bytes());
            let run = tiles.start.max(held.start)..tiles.end.min(held.end);
            let first_byte = (matrix * held.len() + run.start - held.start) * tile_bytes;
            (!run.is_empty()).then(|| (run.clone(), &packed[first_byte..][..run.len() * tile_bytes]))
        })
    }

    /// Writes whole rows as the file had them, counting rows through all the matrices.
    pub(crate) fn unpack_rows(&self, first: usize, rows: &mut [u8]) {
        for (index, row) in (first..).zip(rows.chunks_exact_mut(self.shape.row_bytes())) {
            let (matrix, index) = (index / self.shape.rows(), index % self.shape.rows());
            let tile = self.runs(matrix, index / TILE_ROWS..index / TILE_ROWS + 1).next();
            self.shape.unpack_row(tile.expect("some share has each tile").1, index % TILE_ROWS, row);
        }
    }
}

/// # Safety
/// The tensor must be live, and in our buffer.
unsafe fn claimed(tensor: *const sys::ggml_tensor) -> Matrices {
    // SAFETY: the caller vouches for it.
    Matrices::of(unsafe { Tensor::new(tensor) }).expect("only claimed weights enter our buffer")
}

/// The loader asks this with a trial operator to place a weight, and the scheduler with each real one.
pub(crate) unsafe extern "C" fn supports(op: *const sys::ggml_tensor) -> bool {
    // SAFETY: ggml passes a live operator.
    let op = unsafe { Tensor::new(op) };
    let Some(claiming) = CLAIMING.get() else {
        // A loaded weight can be in any operator: the plan gives those that are not ours a plain copy.
        return op.sources().any(Tensor::is_packed);
    };
    let weights = op.source(0);
    let (is_product, fits) =
        (matches!(op.op(), sys::GGML_OP_MUL_MAT | sys::GGML_OP_MUL_MAT_ID), Matrices::of(weights).is_some());
    if is_product && weights.is_packed() && weights.is_quantized() && !fits {
        let declined_bytes = claiming.declined_bytes + weights.bytes() as u64;
        CLAIMING.set(Some(Claiming { declined_bytes, ..claiming }));
    }
    // Taking the embeddings too lets a tied output head be stored once.
    let wanted = is_product || (op.op() == sys::GGML_OP_GET_ROWS && weights.is_named(c"token_embd.weight"));
    claiming.is_on && wanted && weights.is_packed() && fits
}

pub(crate) unsafe extern "C" fn packed_size(tensor: *const sys::ggml_tensor) -> usize {
    // SAFETY: ggml passes a live tensor that is bound for our buffer.
    unsafe { claimed(tensor) }.packed_bytes()
}

pub(crate) unsafe extern "C" fn unpack(
    tensor: *const sys::ggml_tensor,
    data: *mut c_void,
    offset: usize,
    size: usize,
) {
    // SAFETY: ggml passes a live tensor of our buffer, and room for `size` bytes.
    let (matrices, plain) =
        unsafe { (claimed(tensor), std::slice::from_raw_parts_mut(data.cast::<u8>(), size)) };
    let row = matrices.shape.row_bytes();
    assert!(offset.is_multiple_of(row) && size.is_multiple_of(row), "weights are read in whole rows");
    matrices.unpack_rows(offset / row, plain);
}

/// Called for every buffer of ggml's before its pages are touched: weights, KV cache and activations.
pub(crate) unsafe extern "C" fn keep_in_memory(base: *mut c_void, size: usize) {
    let skipped = base.align_offset(HUGE_PAGE);
    if let Some(start) = NonNull::new(base.wrapping_byte_add(skipped)).filter(|_| size >= skipped + HUGE_PAGE)
    {
        let length = (size - skipped) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range is inside the buffer, and neither call changes its contents.
        // The host may refuse either, which the daemon's proof of placement then shows.
        unsafe {
            let _ = madvise(start, length, MmapAdvise::MADV_HUGEPAGE);
            libc::mlock2(start.as_ptr(), length, libc::MLOCK_ONFAULT);
        }
    }
}
