//! `FLASH_ATTN_EXT`.

use numaserve_kernels::{Attention, AttentionShape, FLOAT_GROUP};

use super::workspace::Dealer;
use super::{Operator, Place, Task, Thread, Workspace};
use crate::seams::tensor::Tensor;
use crate::sys;

/// Tiles that are done together share the conversion of keys and values, and must fit the second-level cache.
const LONGEST_RUN_OF_TILES: usize = 4;

pub(super) fn tasks(node: Tensor, workspace: &mut Workspace) -> Option<Vec<Task>> {
    let (queries, keys, values, mask) =
        (node.source(0), node.source(1), node.source(2), node.optional_source(3)?);
    let ([_, tokens, heads, 1], [_, key_count, kv_heads, 1]) = (queries.size(), keys.size()) else {
        return None;
    };
    let has_position_bias = node.float_parameter(1) != 0.0;
    let fits = !has_position_bias
        && node.sources().count() == 4 + usize::from(node.optional_source(4).is_some())
        && queries.has_float_rows()
        && [queries, keys, values].iter().all(|tensor| tensor.element().is_some())
        && key_count.is_multiple_of(FLOAT_GROUP)
        && values.size()[1..] == keys.size()[1..]
        && heads.is_multiple_of(kv_heads)
        && (mask.kind(), mask.strides()[0], &mask.size()[2..]) == (sys::GGML_TYPE_F16, 2, &[1, 1][..])
        && node.optional_source(4).is_none_or(|sinks| sinks.is_dense_floats())
        && node.is_dense_floats();
    if !fits {
        return None;
    }
    let shape = AttentionShape { tokens, heads, kv_heads, keys: key_count, value_length: values.size()[0] };
    let attend = |pass| Attend { node, shape, pass };
    if !shape.suits_chunks() {
        return Some(vec![Task::instead_of(node, attend(Pass::Tiles(Dealer::default())))]);
    }
    workspace.reserve_partials(shape.partial_floats());
    Some(vec![
        Task::own(attend(Pass::Chunks), node.sources(), []).writing(Place::Partials),
        Task::own(attend(Pass::Merge), node.sources(), [node]).reading(Place::Partials),
    ])
}

enum Pass {
    Tiles(Dealer),
    Chunks,
    Merge,
}

struct Attend {
    node: Tensor,
    shape: AttentionShape,
    pass: Pass,
}

impl Operator for Attend {
    fn name(&self) -> String {
        "attention".into()
    }

    unsafe fn run(&self, Thread { kernels, private, team }: Thread) {
        let Self { node, shape, pass } = self;
        let ([queries, keys, values, mask], sinks) =
            (std::array::from_fn(|index| node.source(index)), node.optional_source(4));
        // SAFETY: `tasks` checked each tensor's type, and no two units of work share an output or a partial result.
        let (attention, partials) = unsafe {
            let attention = Attention {
                shape: *shape,
                queries: queries.heads(1, 2),
                keys: keys.heads(1, 2),
                values: values.heads(1, 2),
                mask: mask.values(),
                mask_stride: mask.strides()[1] / size_of::<u16>(),
                scale: node.float_parameter(0),
                soft_cap: Some(node.float_parameter(2)).filter(|&cap| cap != 0.0),
                sinks: sinks.as_ref().map(|sinks| sinks.values()),
                outputs: node.values(),
            };
            (attention, team.partials())
        };
        let scratch = &mut private.scratch;
        match pass {
            // Backwards, because a head's last tokens see the most keys and should not be left to the end.
            Pass::Tiles(dealer) => team.deal(dealer, attention.tiles(), 1..=LONGEST_RUN_OF_TILES, |tiles| {
                kernels.attend(
                    &attention,
                    attention.tiles() - tiles.end..attention.tiles() - tiles.start,
                    scratch,
                );
            }),
            Pass::Chunks => {
                kernels.attend_chunks(&attention, team.share(attention.chunk_parts()), partials, scratch)
            }
            Pass::Merge => kernels.merge_chunks(&attention, team.share(node.rows()), partials),
        }
    }
}
