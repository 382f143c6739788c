//! Reads a model's weights on every core, a piece at a time, and packs each piece while it is still in the cache.
//! llama.cpp's own loader reads on one thread, and through a buffer as large as the tensor.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, PoisonError};
use std::thread;

use numaserve_kernels::{Shape, TILE_ROWS};

use crate::error::caught;
use crate::graph::weights::{PackedWeights, Run};
use crate::{LlamaError, shim, sys};

/// It fits a core's own cache, with room for what it is packed into.
const PIECE_BYTES: usize = 128 << 10;
/// A thread takes this many in a row, so that the disk reads ahead and no two threads wait for one huge page.
const PIECES_IN_TURN: usize = 128;

struct Stored {
    tensor: *mut sys::ggml_tensor,
    path: CString,
    offset: u64,
}

struct Piece<'a> {
    file: &'a File,
    offset: u64,
    /// Of its rows, if they are to be packed.
    shape: Option<Shape>,
    target: &'a mut [u8],
}

/// Calls `progress` now and then, with the share that is read.
///
/// # Safety
/// The model must be an outline of `path`, which nothing else uses yet.
pub(super) unsafe fn load_weights(
    model: *mut sys::llama_model,
    path: &CStr,
    packed: &mut PackedWeights,
    progress: &mut dyn FnMut(f32),
) -> Result<(), LlamaError> {
    unsafe extern "C" fn found(
        all: *mut c_void,
        tensor: *mut sys::ggml_tensor,
        path: *const c_char,
        offset: u64,
    ) {
        // SAFETY: the shim passes a terminated path, and the pointer below during the call that it was given to.
        unsafe {
            (*all.cast::<Vec<Stored>>()).push(Stored { tensor, path: CStr::from_ptr(path).into(), offset })
        }
    }
    let mut stored = Vec::<Stored>::new();
    let all = (&raw mut stored).cast();
    // SAFETY: the caller vouches for the model, and `found` takes its target for the type that `stored` has.
    caught(|sink| unsafe { shim::numaserve_allocate_weights(model, path.as_ptr(), Some(found), all, sink) })?;

    let unreadable = |error: io::Error| LlamaError::new(format!("its weights cannot be read: {error}"));
    let paths =
        BTreeMap::from_iter(stored.iter().map(|one| (&one.path, OsStr::from_bytes(one.path.as_bytes()))));
    let files = paths.into_iter().map(|(key, path)| Ok((key, File::open(path)?)));
    let files = files.collect::<io::Result<BTreeMap<_, _>>>().map_err(unreadable)?;
    let mut pieces = Vec::new();
    for Stored { tensor, path, offset } in &stored {
        // SAFETY: each tensor is live, has memory of its own, and is listed once.
        pieces.extend(unsafe { pieces_of(*tensor, &files[path], *offset, packed) }.map_err(unreadable)?);
    }
    read_all(&mut pieces, progress).map_err(unreadable)
}

/// A tensor that llama.cpp repacks itself has none, and is read at once.
///
/// # Safety
/// Nothing else may use the tensor while the pieces live.
unsafe fn pieces_of<'a>(
    tensor: *mut sys::ggml_tensor,
    file: &'a File,
    offset: u64,
    packed: &mut PackedWeights,
) -> io::Result<Vec<Piece<'a>>> {
    let piece = |start: usize, shape, target| Piece { file, offset: offset + start as u64, shape, target };
    let of_run = |Run { first_byte, shape, packed }| {
        let tiles = PIECE_BYTES.div_ceil(Shape::tile_bytes(shape));
        <[u8]>::chunks_mut(packed, tiles * shape.tile_bytes()).zip((0..).step_by(tiles * TILE_ROWS)).map(
            move |(target, row)| {
                let own =
                    Shape::new(shape.format(), (shape.rows() - row).min(tiles * TILE_ROWS), shape.columns());
                piece(first_byte + row * shape.row_bytes(), own, target)
            },
        )
    };
    // SAFETY: the caller vouches for the tensor, which in a buffer of the host's lies as it does in the file.
    unsafe {
        let bytes = sys::ggml_nbytes(tensor);
        if shim::numaserve_is_packed(tensor) {
            Ok(packed.add(tensor).into_iter().flat_map(of_run).collect())
        } else if sys::ggml_backend_buffer_is_host((*tensor).buffer) {
            let targets =
                std::slice::from_raw_parts_mut((*tensor).data.cast(), bytes).chunks_mut(PIECE_BYTES);
            Ok((0..)
                .step_by(PIECE_BYTES)
                .zip(targets)
                .map(|(start, target)| piece(start, None, target))
                .collect())
        } else {
            let mut whole = vec![0; bytes];
            file.read_exact_at(&mut whole, offset)?;
            sys::ggml_backend_tensor_set(tensor, whole.as_ptr().cast(), 0, bytes);
            Ok(Vec::new())
        }
    }
}

fn read_all(pieces: &mut [Piece], progress: &mut dyn FnMut(f32)) -> io::Result<()> {
    let count = pieces.len().div_ceil(PIECES_IN_TURN);
    let turns = Mutex::new(pieces.chunks_mut(PIECES_IN_TURN).enumerate());
    let next_turn = || turns.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = |progress: &mut dyn FnMut(f32)| {
        let mut rows = Vec::new();
        while let Some((turn, pieces)) = next_turn() {
            progress(turn as f32 / count as f32);
            pieces.iter_mut().try_for_each(|piece| piece.read(&mut rows))?;
        }
        Ok(())
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(count);
    thread::scope(|scope| {
        // A thread that cannot be started only makes the load slower.
        let start =
            |_| thread::Builder::new().name("loader".into()).spawn_scoped(scope, || work(&mut |_| {})).ok();
        let helpers = Vec::from_iter((1..threads).filter_map(start));
        helpers.into_iter().fold(work(progress), |outcome, helper| {
            outcome.and(helper.join().expect("a panic ends the process"))
        })
    })
}

impl Piece<'_> {
    fn read(&mut self, rows: &mut Vec<u8>) -> io::Result<()> {
        let Some(shape) = self.shape else { return self.file.read_exact_at(self.target, self.offset) };
        rows.resize(shape.rows() * shape.row_bytes(), 0);
        self.file.read_exact_at(rows, self.offset).map(|()| shape.pack(rows, self.target))
    }
}
