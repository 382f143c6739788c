//! `GraniteMoeForCausalLM`.

use serde::Deserialize;
use serde_json::Value as Json;

use super::Arrangement::{AsStored, ExpertHalf};
use super::decoder::Decoder;
use super::{Architecture, Tensor, parse, require};
use crate::error::Result;
use crate::gguf::Value;

/// llama.cpp aborts on more.
const MOST_EXPERTS: u32 = 512;

#[derive(Deserialize)]
struct Granite {
    num_local_experts: u32,
    num_experts_per_tok: u32,
    attention_multiplier: Option<f32>,
    embedding_multiplier: Option<f32>,
    residual_multiplier: Option<f32>,
    logits_scaling: Option<f32>,
}

pub fn describe(config: &Json) -> Result<Architecture> {
    let (decoder, mut architecture) = Decoder::describe("granitemoe", config)?;
    let granite: Granite = parse(config)?;
    let (experts, used) = (granite.num_local_experts, granite.num_experts_per_tok);
    require(
        experts <= MOST_EXPERTS && (1..=experts).contains(&used),
        &format!("it uses {used} of {experts} experts"),
    )?;
    architecture.set("expert_count", Value::U32(experts));
    architecture.set("expert_used_count", Value::U32(used));
    for (key, scale) in [
        ("attention.scale", granite.attention_multiplier),
        ("embedding_scale", granite.embedding_multiplier),
        ("residual_scale", granite.residual_multiplier),
        ("logit_scale", granite.logits_scaling),
    ] {
        // To llama.cpp, zero means that there is no such scale.
        require(scale != Some(0.0), &format!("its {key} is zero"))?;
        architecture.set(key, Value::F32(scale.unwrap_or(1.0)));
    }
    let (experts, width, inner) = (experts as usize, decoder.width(), decoder.feed_forward_width());
    for layer in decoder.layers() {
        let router =
            layer.weight("ffn_gate_inp", "block_sparse_moe.router.layer", &[experts, width], AsStored);
        let input = |name, half| {
            layer.weight(name, "block_sparse_moe.input_linear", &[experts, inner, width], ExpertHalf { half })
        };
        architecture.tensors.extend([
            Tensor { needs_f32: true, ..router },
            input("ffn_gate_exps", 0),
            input("ffn_up_exps", 1),
            layer.weight(
                "ffn_down_exps",
                "block_sparse_moe.output_linear",
                &[experts, width, inner],
                AsStored,
            ),
        ]);
    }
    Ok(architecture)
}
