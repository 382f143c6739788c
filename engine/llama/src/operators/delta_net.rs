//! `GATED_DELTA_NET`. llama.cpp copies the state out of its cache (`GET_ROWS`) and the new one back (`CPY`);
//! fused, we update it where it is.

use std::cell::Cell;
use std::ops::RangeInclusive;

use numaserve_kernels::{DeltaNet, FLOAT_GROUP, MOST_EXACT_TOKENS};

use super::fusion::Fusion;
use super::team::Dealer;
use super::{Operator, Task, Thread};
use crate::graph::{Graph, Tensor};
use crate::{count, sys};

/// Fewer of the state's rows would not repay reading each token's key and query.
const RUNS_OF_PARTS: RangeInclusive<usize> = 4..=8;

struct Recur {
    /// Its result is the outputs, and then the new state.
    node: Tensor,
    /// The `GET_ROWS` and the `CPY`, when fused.
    copies: Option<(Tensor, Tensor)>,
    dealer: Dealer,
}

/// One sequence, one decay for each head, and no snapshots of earlier states.
fn fits(node: Tensor) -> bool {
    let [length, heads, tokens, sequences] = node.source(2).size();
    let is_row_per_head =
        |tensor: Tensor| tensor.has_float_rows() && tensor.size()[0] == length && tensor.size()[3] == 1;
    (sequences, node.parameter(0)) == (1, 1)
        && length.is_multiple_of(FLOAT_GROUP)
        && (0..3).all(|index| is_row_per_head(node.source(index)))
        && (3..5).all(|index| node.source(index).size() == [1, heads, tokens, 1])
        && (3..6).all(|index| node.source(index).is_dense_floats())
        && node.is_dense_floats()
}

pub(super) fn task(node: Tensor) -> Option<Task> {
    fits(node).then(|| Task::instead_of(node, Recur { node, copies: None, dealer: Dealer::default() }))
}

pub(super) fn fusion(graph: &Graph, node: Tensor) -> Option<Fusion> {
    let (state, output_bytes) = (node.source(5), node.source(2).elements() * size_of::<f32>());
    let fetch = Some(state.root()).filter(|fetch| fits(node) && fetch.op() == sys::GGML_OP_GET_ROWS)?;
    let (cache, row) = (fetch.source(0), fetch.source(1));
    let reads_new_state = |reader: &Tensor| {
        reader
            .sources()
            .any(|source| source.root() == node && source.raw().view_offs + source.bytes() > output_bytes)
    };
    let readers = graph.private_readers(node)?;
    let [&save] = readers.iter().filter(|reader| reads_new_state(reader)).collect::<Vec<_>>()[..] else {
        return None;
    };
    let fits = save.op() == sys::GGML_OP_CPY
        && readers[0] == save
        && graph.only_reader(fetch) == Some(node)
        && (save.root(), save.source(0).raw().view_offs) == (cache.root(), output_bytes)
        && [fetch, save, save.source(0)]
            .iter()
            .all(|tensor| tensor.is_dense_floats() && tensor.elements() == state.elements())
        && cache.is_dense_floats()
        && save.raw().view_offs.is_multiple_of(state.bytes());
    let reads = node.sources().take(5).chain([cache, row]);
    fits.then(|| Fusion {
        members: vec![fetch, node, save],
        task: Task::own(
            Recur { node, copies: Some((fetch, save)), dealer: Dealer::default() },
            reads,
            [node, save],
        ),
        keep: vec![row],
        apart: (node, vec![row]),
    })
}

impl Operator for Recur {
    fn name(&self) -> String {
        "gated delta net".into()
    }

    unsafe fn run(&self, Thread { kernels, team, .. }: Thread) {
        let [queries, keys, values, log_decays, betas, state] =
            std::array::from_fn(|index| self.node.source(index));
        let (fetched, saved) = (
            self.copies.map(|(fetch, _)| (fetch.source(0), fetch.source(1))),
            self.copies.map(|(_, save)| save),
        );
        // SAFETY: all are floats but the row's index. Each thread has its own rows of the state, whose old and
        // new places are the same row of the cache or wholly apart.
        let net = unsafe {
            let (outputs, own_next_state) = self.node.values::<Cell<f32>>().split_at(values.elements());
            DeltaNet {
                tokens: values.size()[2],
                queries: queries.heads(2, 1),
                keys: keys.heads(2, 1),
                values: values.heads(2, 1),
                log_decays: log_decays.values(),
                betas: betas.values(),
                state: fetched
                    .as_ref()
                    .map_or_else(|| state.values(), |(cache, row)| cache.row(count(row.row::<i32>(0)[0]))),
                next_state: saved.as_ref().map_or(own_next_state, |save| save.values()),
                outputs,
            }
        };
        if net.tokens <= MOST_EXACT_TOKENS {
            kernels.delta_net(&net, team.share(net.parts()));
        } else {
            team.deal(&self.dealer, net.parts(), RUNS_OF_PARTS, |parts| kernels.delta_net(&net, parts));
        }
    }
}
