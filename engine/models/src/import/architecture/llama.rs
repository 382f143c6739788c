//! `LlamaForCausalLM`.

use serde_json::Value as Json;

use super::Architecture;
use super::Arrangement::AsStored;
use super::decoder::Decoder;
use crate::error::Result;

pub fn describe(config: &Json) -> Result<Architecture> {
    let (decoder, mut architecture) = Decoder::describe("llama", config)?;
    let (width, inner) = (decoder.width(), decoder.feed_forward_width());
    let biased = config["mlp_bias"] == true;
    for layer in decoder.layers() {
        for (name, source, shape) in [
            ("ffn_gate", "mlp.gate_proj", [inner, width]),
            ("ffn_up", "mlp.up_proj", [inner, width]),
            ("ffn_down", "mlp.down_proj", [width, inner]),
        ] {
            architecture.tensors.push(layer.weight(name, source, &shape, AsStored));
            architecture.tensors.extend(biased.then(|| layer.bias(name, source, shape[0], AsStored)));
        }
    }
    Ok(architecture)
}
