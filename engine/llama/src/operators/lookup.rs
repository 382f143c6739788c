//! `GET_ROWS` on packed weights: the token embeddings.

use std::cell::Cell;

use super::{Operator, Task, Thread};
use crate::graph::{Matrices, Tensor};
use crate::{count, sys};

struct Lookup {
    table: Matrices,
    ids: Tensor,
    result: Tensor,
    to_float: unsafe extern "C" fn(*const std::ffi::c_void, *mut f32, i64),
}

pub(super) fn task(node: Tensor) -> Option<Task> {
    let (weights, ids) = (node.source(0), node.source(1));
    let table = Matrices::of(weights).filter(|table| weights.is_packed() && table.count == 1)?;
    // SAFETY: the type is a real one, and its traits are static.
    let to_float = unsafe { *sys::ggml_get_type_traits(weights.kind()) }.to_float?;
    let fits = ids.rows() == 1 && ids.is_contiguous() && node.is_dense_floats();
    fits.then(|| {
        Task::instead_of(node, Lookup { table, ids, result: node, to_float })
            .everywhere_if_small(node.elements())
    })
}

impl Operator for Lookup {
    fn name(&self) -> String {
        "embedding lookup".into()
    }

    unsafe fn run(&self, Thread { private, team, .. }: Thread) {
        // SAFETY: the ids are a computed run of `i32`, and each thread writes its own rows.
        let (ids, result) = unsafe { (self.ids.row::<i32>(0), self.result.values::<Cell<f32>>()) };
        let columns = self.table.shape.columns();
        private.bytes.resize(self.table.shape.row_bytes(), 0);
        for row in team.share(ids.len()) {
            self.table.unpack_rows(count(ids[row]), &mut private.bytes);
            let target = result[row * columns..][..columns].as_ptr().cast_mut().cast();
            // SAFETY: the bytes are one row of the type, and the target has a float for each of its weights.
            unsafe { (self.to_float)(private.bytes.as_ptr().cast(), target, self.result.raw().ne[0]) };
        }
    }
}
