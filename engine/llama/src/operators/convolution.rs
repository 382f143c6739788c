//! A recurrent layer's convolution. llama.cpp fetches the history (`GET_ROWS`), joins it to the transposed batch
//! (`CONCAT`), saves the end of that (`CPY`), convolves (`SSM_CONV`) and applies SiLU; we read both as they lie.

use numaserve_kernels::{Convolution, FLOAT_GROUP};

use super::fusion::Fusion;
use super::{Operator, Task, Thread};
use crate::graph::{Graph, Tensor};
use crate::{count, sys};

const HISTORY: usize = Convolution::TAPS - 1;

struct Convolve {
    weights: Tensor,
    cache: Tensor,
    /// Which of the cache's rows has the history.
    row: Tensor,
    transposed_inputs: Tensor,
    next_history: Tensor,
    result: Tensor,
}

pub(super) fn fusion(graph: &Graph, joined: Tensor) -> Option<Fusion> {
    let (history, transposed_inputs) = (joined.source(0), joined.source(1));
    let [tokens, channels, 1, 1] = transposed_inputs.size() else { return None };
    let [save, convolved] = graph.private_readers(joined)?[..] else { return None };
    let result = graph.only_reader(convolved)?;
    if (save.op(), convolved.op()) != (sys::GGML_OP_CPY, sys::GGML_OP_SSM_CONV) {
        return None;
    }
    let fetch = Some(history.root()).filter(|fetch| fetch.op() == sys::GGML_OP_GET_ROWS)?;
    let (cache, row, saved, weights) =
        (fetch.source(0), fetch.source(1), save.source(0), convolved.source(1));
    let fits = result.op_name() == "SILU"
        && (result.source(0), convolved.source(0), saved.root()) == (convolved, joined, joined)
        && channels.is_multiple_of(FLOAT_GROUP)
        && joined.size() == [HISTORY + tokens, channels, 1, 1]
        && weights.size() == [Convolution::TAPS, channels, 1, 1]
        && (history.size(), saved.size()) == ([HISTORY, channels, 1, 1], [HISTORY, channels, 1, 1])
        && (saved.raw().view_offs, &saved.strides()[..2])
            == (tokens * size_of::<f32>(), &joined.strides()[..2])
        && transposed_inputs.kind() == sys::GGML_TYPE_F32
        && transposed_inputs.strides()[1] == size_of::<f32>()
        && [cache, history, weights, save, result].iter().all(|tensor| tensor.is_dense_floats())
        && weights.is_weight()
        && graph.only_reader(fetch) == Some(joined)
        && (save.root(), fetch.size()) == (cache.root(), [history.elements(), 1, 1, 1])
        && save.raw().view_offs.is_multiple_of(history.bytes());
    let (operator, inputs) = (
        Convolve { weights, cache, row, transposed_inputs, next_history: save, result },
        vec![row, transposed_inputs],
    );
    fits.then(|| Fusion {
        members: vec![fetch, joined, save, convolved, result],
        task: Task::own(operator, [cache, row, transposed_inputs], [save, result]),
        keep: inputs.clone(),
        apart: (result, inputs),
    })
}

impl Operator for Convolve {
    fn name(&self) -> String {
        "convolution".into()
    }

    unsafe fn run(&self, Thread { kernels, private, team, .. }: Thread) {
        // SAFETY: all are floats but the row's index. Each thread has its own channels of the history, whose old
        // and new places are the same row of the cache or wholly apart.
        let convolution = unsafe {
            Convolution {
                channels: self.result.size()[0],
                weights: self.weights.values(),
                history: self.cache.row(count(self.row.row::<i32>(0)[0])),
                inputs: self.transposed_inputs.values(),
                input_stride: self.transposed_inputs.strides()[0] / size_of::<f32>(),
                outputs: self.result.values(),
                next_history: self.next_history.values(),
            }
        };
        kernels.convolve(&convolution, team.share(convolution.parts()), &mut private.scratch);
    }
}
