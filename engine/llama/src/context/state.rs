//! Copies a sequence's state out of a context, and back.
//!
//! A state has up to two parts. *Rows* are the keys and values of layers that keep one for every token: they
//! never change, so prompts with one prefix can share them. A *checkpoint* is all the rest at one length.

use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::sync::atomic::AtomicBool;

use super::{Context, DecodeError, SEQUENCE};
use crate::error::caught;
use crate::progress::count_step;
use crate::{LlamaError, Token, c_int, count, shim, sys};

/// The `LLAMA_STATE_SEQ_FLAGS_*` macros, which the bindings leave out.
type Flags = sys::llama_state_seq_flags;
const EVERYTHING: Flags = 0;
const PARTIAL_ONLY: Flags = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateShape {
    /// Of one token, in all layers together.
    pub row_bytes: usize,
    pub has_checkpoints: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatePart {
    Checkpoint,
    /// With the rows and their positions, which after an image are no longer their indexes.
    Whole,
}

/// A tensor with a row for each cell. With one sequence, a token's cell is its index.
#[derive(Clone, Copy, PartialEq, Eq)]
struct RowTensor {
    data: *mut u8,
    row_bytes: usize,
    rows: usize,
}

/// The bytes of each tensor that a saved state would hold.
type Parts = Vec<(RowTensor, Range<usize>)>;

pub(super) struct Layout {
    tensors: Vec<RowTensor>,
    checkpoint: Option<Flags>,
}

impl Layout {
    /// Right for any model, but shares nothing.
    pub(super) const WHOLE: Self = Self { tensors: Vec::new(), checkpoint: Some(EVERYTHING) };
}

impl Context<'_> {
    /// Computes one token to see where its state goes, and leaves the context empty.
    pub fn find_state_layout(&mut self) -> Result<(), DecodeError> {
        self.clear();
        self.decode(&[0], 1, &AtomicBool::new(false))?;
        self.layout = self.layout_with_rows()?.unwrap_or(Layout::WHOLE);
        self.clear();
        Ok(())
    }

    /// Empty if it has no memory.
    fn memory_class(&self) -> String {
        if self.memory().is_null() {
            return String::new();
        }
        // SAFETY: the memory is live, and a class's name is a static string.
        let class = unsafe { CStr::from_ptr(shim::numaserve_memory_class(self.memory())) };
        class.to_string_lossy().trim_start_matches(char::is_numeric).into()
    }

    fn layout_with_rows(&self) -> Result<Option<Layout>, LlamaError> {
        // Other classes keep things that they derive from their rows.
        let checkpoint = match &*self.memory_class() {
            "llama_kv_cache" if self.model.sliding_window().is_none() => None,
            "llama_kv_cache_iswa" | "llama_memory_hybrid" | "llama_memory_hybrid_iswa" => Some(PARTIAL_ONLY),
            _ => return Ok(None),
        };
        let in_checkpoint =
            checkpoint.map(|flags| self.parts_of_state(flags)).transpose()?.unwrap_or_default();
        let rest = self.parts_of_state(EVERYTHING)?.into_iter().filter(|part| !in_checkpoint.contains(part));
        let tensors: Option<Vec<_>> =
            rest.map(|(tensor, bytes)| (bytes == (0..tensor.row_bytes)).then_some(tensor)).collect();
        Ok(tensors.filter(|tensors| !tensors.is_empty()).map(|tensors| Layout { tensors, checkpoint }))
    }

    fn parts_of_state(&self, flags: Flags) -> Result<Parts, LlamaError> {
        unsafe extern "C" fn found(
            parts: *mut c_void,
            raw: *const sys::ggml_tensor,
            at: usize,
            bytes: usize,
        ) {
            // SAFETY: the shim passes a live tensor, and the pointer below during the call that it was given to.
            let (raw, parts) = unsafe { (&*raw, &mut *parts.cast::<Parts>()) };
            let tensor = RowTensor { data: raw.data.cast(), row_bytes: raw.nb[1], rows: count(raw.ne[1]) };
            parts.push((tensor, at..at + bytes));
        }
        let mut parts = Parts::new();
        let target = (&raw mut parts).cast();
        // SAFETY: the memory is live, and `found` takes its target for the type that `parts` has.
        caught(|sink| unsafe {
            shim::numaserve_list_state(self.memory(), flags, Some(found), target, sink)
        })?;
        Ok(parts)
    }

    pub fn state_shape(&self) -> StateShape {
        StateShape {
            row_bytes: self.layout.tensors.iter().map(|tensor| tensor.row_bytes).sum(),
            has_checkpoints: self.layout.checkpoint.is_some(),
        }
    }

    pub fn save_rows(&mut self, tokens: Range<usize>, mut saved: &mut [u8]) {
        for rows in self.rows(tokens) {
            saved.split_off_mut(..rows.len()).expect("there is room for the rows").copy_from_slice(rows);
        }
    }

    /// They count for nothing until [`Self::resume`].
    pub fn restore_rows(&mut self, tokens: Range<usize>, mut saved: &[u8]) {
        self.lenders().inspect(|lenders| lenders.cache.outdate_cells(&tokens));
        for rows in self.rows(tokens) {
            rows.copy_from_slice(saved.split_off(..rows.len()).expect("all the rows were saved"));
        }
    }

    fn rows(&mut self, tokens: Range<usize>) -> impl Iterator<Item = &mut [u8]> {
        count_step();
        self.layout.tensors.iter().map(move |&RowTensor { data, row_bytes, rows }| {
            assert!(tokens.start <= tokens.end && tokens.end <= rows);
            // SAFETY: the rows lie in a tensor that the context owns and zeroed. No two tensors overlap, and
            // `&mut self` keeps llama.cpp from them.
            unsafe {
                std::slice::from_raw_parts_mut(data.add(tokens.start * row_bytes), tokens.len() * row_bytes)
            }
        })
    }

    fn flags(&self, part: StatePart) -> Option<Flags> {
        if part == StatePart::Whole { Some(EVERYTHING) } else { self.layout.checkpoint }
    }

    pub fn state_bytes(&self, part: StatePart) -> usize {
        // SAFETY: the context is live.
        let size = |flags| unsafe { sys::llama_state_seq_get_size_ext(self.raw.as_ptr(), SEQUENCE, flags) };
        self.flags(part).map_or(0, size)
    }

    /// Fills exactly [`Self::state_bytes`].
    #[must_use]
    pub fn save_state(&mut self, part: StatePart, saved: &mut [u8]) -> bool {
        self.apply_guesses();
        let (raw, length) = (self.raw.as_ptr(), saved.len());
        // SAFETY: the context is live, and llama.cpp writes no more than the length passed with the buffer.
        self.flags(part).is_none_or(|flags| unsafe {
            sys::llama_state_seq_get_data_ext(raw, saved.as_mut_ptr(), length, SEQUENCE, flags) == length
        })
    }

    /// Takes a [whole](StatePart::Whole) state. After a failure, clear it; its rows are lost too.
    #[must_use]
    pub fn restore_whole(&mut self, saved: &[u8]) -> bool {
        self.clear();
        self.restore_state(StatePart::Whole, saved)
    }

    /// Makes the context hold `tokens`, whose rows must be in place. After a failure, clear it.
    #[must_use]
    pub fn resume(&mut self, tokens: &[Token], checkpoint: &[u8]) -> bool {
        self.clear();
        let claimed = self.layout.tensors.is_empty()
            || tokens.chunks(self.batch_tokens).all(|batch| self.claim_cells(batch));
        claimed && self.restore_state(StatePart::Checkpoint, checkpoint)
    }

    /// Goes back to `length` tokens, at which `checkpoint` was saved. After a failure, clear it.
    #[must_use]
    pub fn rewind(&mut self, length: usize, checkpoint: &[u8]) -> bool {
        self.restore_state(StatePart::Checkpoint, checkpoint) && self.truncate(length)
    }

    pub(super) fn restore_state(&mut self, part: StatePart, checkpoint: &[u8]) -> bool {
        self.drop_guesses();
        let tensors = self.layout.tensors.iter().filter(|_| part == StatePart::Checkpoint);
        let untouched = Vec::from_iter(tensors.map(|tensor| tensor.data.addr()));
        self.lenders().inspect(|lenders| lenders.cache.outdate_all_but(&untouched));
        let (raw, length) = (self.raw.as_ptr(), checkpoint.len());
        // SAFETY: the context is live, and llama.cpp reads no more than the length passed with the buffer.
        let restore = |flags| unsafe {
            sys::llama_state_seq_set_data_ext(raw, checkpoint.as_ptr(), length, SEQUENCE, flags) == length
        };
        self.flags(part).is_none_or(|flags| length > 0 && restore(flags))
    }

    fn claim_cells(&mut self, tokens: &[Token]) -> bool {
        let (mut tokens, mut claimed) = (tokens.to_vec(), false);
        // SAFETY: the context is live and has a memory, since it has rows; `tokens` outlives the call.
        let claim = |sink| unsafe {
            let batch = sys::llama_batch_get_one(tokens.as_mut_ptr(), c_int(tokens.len()));
            shim::numaserve_claim_cells(self.raw.as_ptr(), batch, &mut claimed, sink)
        };
        caught(claim).is_ok() && claimed
    }
}
