//! `ADD` and `MUL` by rows: a residual, a bias, or one factor for a whole row.

use std::cell::Cell;

use numaserve_kernels::{FLOAT_GROUP, Operand};

use super::{Operator, Task, Thread};
use crate::graph::Tensor;
use crate::sys;

struct Combine {
    input: Tensor,
    /// It has the input's rows, or one for them all.
    operand: Tensor,
    result: Tensor,
}

pub(super) fn task(node: Tensor) -> Option<Task> {
    let (input, operand) = (node.source(0), node.source(1));
    let ([length, rows @ ..], [own_length, own_rows @ ..]) = (node.size(), operand.size());
    let fits = length.is_multiple_of(FLOAT_GROUP)
        && (own_length == length || (own_length, node.op()) == (1, sys::GGML_OP_MUL))
        && (own_rows == rows || own_rows == [1; 3])
        && [input, operand, node].iter().all(|tensor| tensor.has_float_rows());
    fits.then(|| {
        Task::instead_of(node, Combine { input, operand, result: node }).everywhere_if_small(node.elements())
    })
}

impl Operator for Combine {
    fn name(&self) -> String {
        "sums and products by element".into()
    }

    unsafe fn run(&self, Thread { kernels, team, .. }: Thread) {
        let (is_sum, is_repeated) = (self.result.op() == sys::GGML_OP_ADD, self.operand.rows() == 1);
        for row in team.share(self.result.rows()) {
            // SAFETY: all three have rows of floats, and each thread has its own rows of the result.
            unsafe {
                let operand = match self.operand.row::<Cell<f32>>(if is_repeated { 0 } else { row }) {
                    terms if is_sum => Operand::Add(terms),
                    [factor] => Operand::Scale(factor.get()),
                    factors => Operand::Multiply(factors),
                };
                kernels.combine(self.input.row(row), operand, self.result.row(row));
            }
        }
    }
}
