//! A router's `ARGSORT`, of which only the first few places are ever read.

use numaserve_kernels::{MOST_CHOSEN, top_k};

use super::{Operator, Task, Thread};
use crate::graph::{Graph, Tensor};
use crate::sys;

struct Choose {
    scores: Tensor,
    result: Tensor,
    chosen: usize,
}

pub(super) fn task(graph: &Graph, node: Tensor) -> Option<Task> {
    let (scores, readers) = (node.source(0), graph.private_readers(node)?);
    let views = || readers.iter().flat_map(|reader| reader.sources()).filter(|source| source.root() == node);
    let starts_rows = |view: Tensor| {
        let keeps_to_rows =
            |(length, stride): (usize, usize)| length == 1 || stride.is_multiple_of(node.strides()[1]);
        (view.raw().view_offs, view.strides()[0]) == (0, node.strides()[0])
            && view.size().into_iter().zip(view.strides()).skip(1).all(keeps_to_rows)
    };
    let chosen = views().map(|view| view.size()[0]).max()?;
    let fits = node.parameter(0).cast_unsigned() == sys::GGML_SORT_ORDER_DESC
        && scores.has_float_rows()
        && (1..=MOST_CHOSEN.min(node.size()[0])).contains(&chosen)
        && views().all(starts_rows);
    fits.then(|| {
        Task::instead_of(node, Choose { scores, result: node, chosen }).everywhere_if_small(node.elements())
    })
}

impl Operator for Choose {
    fn name(&self) -> String {
        "choice of experts".into()
    }

    unsafe fn run(&self, Thread { team, .. }: Thread) {
        for row in team.share(self.result.rows()) {
            // SAFETY: the scores are floats and the result is `i32`. Each thread has its own rows.
            unsafe { top_k(self.scores.row(row), &self.result.row(row)[..self.chosen]) };
        }
    }
}
