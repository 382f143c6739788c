//! A recurrent layer's state. llama.cpp copies it out of its cache (`GET_ROWS`) and the new one back (`CPY`);
//! a fusion uses both where they lie.

use std::cell::Cell;

use crate::graph::{Graph, Tensor};
use crate::{count, sys};

#[derive(Clone, Copy)]
pub(super) struct CachedState {
    pub fetch: Tensor,
    pub cache: Tensor,
    /// Which of the cache's rows has the state.
    pub row: Tensor,
    pub save: Tensor,
}

impl CachedState {
    /// If `state` is fetched for `reader` alone, and `save` writes a whole state to the same cache.
    pub(super) fn of(graph: &Graph, state: Tensor, reader: Tensor, save: Tensor) -> Option<Self> {
        let fetch = Some(state.root()).filter(|fetch| fetch.op() == sys::GGML_OP_GET_ROWS)?;
        let (cache, row) = (fetch.source(0), fetch.source(1));
        let fits = (save.op(), save.root()) == (sys::GGML_OP_CPY, cache.root())
            && graph.only_reader(fetch) == Some(reader)
            && cache.is_dense_floats()
            && save.is_dense_floats()
            && save.raw().view_offs.is_multiple_of(state.bytes());
        fits.then_some(Self { fetch, cache, row, save })
    }

    /// The old state and the new one's place, which are the same row of the cache or wholly apart.
    ///
    /// # Safety
    /// The row's index must be set, and no thread may touch a cell that another writes.
    pub(super) unsafe fn old_and_new(&self) -> (&[Cell<f32>], &[Cell<f32>]) {
        // SAFETY: `of` checked that both are floats, and the caller vouches for the rest.
        unsafe { (self.cache.row(count(self.row.row::<i32>(0)[0])), self.save.values()) }
    }
}
