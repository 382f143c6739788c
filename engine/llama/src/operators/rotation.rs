//! `ROPE`. llama.cpp works out the angles, by rotating two unit rows once for all the heads and layers.

use numaserve_kernels::{FLOAT_GROUP, Pairing, Rotation, runs_within};

use super::{Operator, Task, Thread};
use crate::graph::{PlanTensors, Tensor};
use crate::{count, sys};

/// The parameter that says where in a row the values that turn begin.
const OFFSET: usize = 15;

/// A graph's tables so far. Each has a [`Rotation`]'s two rows for each token.
#[derive(Default)]
pub(super) struct Angles(Vec<Tensor>);

impl Angles {
    pub(super) fn tasks(&mut self, node: Tensor, tensors: &mut PlanTensors) -> Option<Vec<Task>> {
        let pairing = match node.parameter(2) {
            sys::LLAMA_ROPE_TYPE_NORM => Pairing::Neighbours,
            sys::LLAMA_ROPE_TYPE_NEOX | sys::LLAMA_ROPE_TYPE_MROPE | sys::LLAMA_ROPE_TYPE_IMROPE => {
                Pairing::Halves
            }
            _ => return None,
        };
        let (input, [length, _, tokens, 1]) = (node.source(0), node.size()) else { return None };
        let fits = count(node.parameter(1)).is_multiple_of(2 * FLOAT_GROUP)
            && length.is_multiple_of(FLOAT_GROUP)
            && node.parameter(OFFSET) == 0
            && input.has_float_rows()
            && node.has_float_rows();
        if !fits {
            return None;
        }
        let serves = |table: &Tensor| {
            (table.raw().op_params, &table.raw().src[1..], table.size()[2])
                == (node.raw().op_params, &node.raw().src[1..], tokens)
        };
        let mut tasks = Vec::new();
        let table = self.0.iter().copied().find(serves).unwrap_or_else(|| {
            let table = table(node, pairing, tensors);
            tasks.push(Task::stock(table));
            self.0.push(table);
            table
        });
        let rotate = Task::own(Rotate { pairing, table, input, result: node }, [table, input], [node]);
        tasks.push(rotate.everywhere_if_small(node.elements()));
        Some(tasks)
    }
}

/// A node like `node`, whose input is the two unit rows for every token.
fn table(node: Tensor, pairing: Pairing, tensors: &mut PlanTensors) -> Tensor {
    let (turned, tokens) = (count(node.parameter(1)), node.size()[2]);
    let is_second = |at: usize| if pairing == Pairing::Halves { at >= turned / 2 } else { at % 2 == 1 };
    let units = (0..2 * turned).map(|at| f32::from(is_second(at % turned) == (at >= turned))).collect();
    let (ne, row) = ([node.parameter(1).into(), 2, node.raw().ne[2], 1], turned * size_of::<f32>());
    let (buffer, view_src, view_offs) = Default::default();
    let shaped = sys::ggml_tensor { ne, buffer, view_src, view_offs, ..*node.raw() };
    let units = tensors.add_constant(sys::ggml_tensor { nb: [size_of::<f32>(), row, 0, 0], ..shaped }, units);
    let mut table = sys::ggml_tensor { nb: [size_of::<f32>(), row, 2 * row, 2 * row * tokens], ..shaped };
    table.src[0] = units.as_ptr();
    tensors.add_result(table)
}

struct Rotate {
    pairing: Pairing,
    table: Tensor,
    input: Tensor,
    result: Tensor,
}

impl Operator for Rotate {
    fn name(&self) -> String {
        "rotary embedding".into()
    }

    unsafe fn run(&self, Thread { kernels, team, .. }: Thread) {
        let heads = self.result.size()[1];
        for (token, own) in runs_within(team.share(self.result.rows()), heads) {
            // SAFETY: all three have rows of floats, and each thread has its own rows of the input and the result.
            unsafe {
                let [of_firsts, of_seconds] = [0, 1].map(|row| self.table.row(2 * token + row));
                let rotation = Rotation { pairing: self.pairing, of_firsts, of_seconds };
                for row in own.map(|head| token * heads + head) {
                    kernels.rotate(rotation, self.input.row(row), self.result.row(row));
                }
            }
        }
    }
}
