//! What Llama and Granite MoE share: everything but the feed-forward blocks.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::Value as Json;

use super::Arrangement::{self, AsStored, RotaryPairs};
use super::{Architecture, LARGEST_VOCABULARY, MOST_LAYERS, Tensor, parse, require, rope};
use crate::error::Result;
use crate::gguf::Value;

/// Far above any real model's, so that a damaged config cannot size our tables.
const LARGEST_HEAD: u32 = 1 << 12;

/// An absent key means what it does to `transformers`.
#[derive(Deserialize)]
pub struct Decoder {
    vocab_size: NonZeroU32,
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_hidden_layers: NonZeroU32,
    num_attention_heads: NonZeroU32,
    num_key_value_heads: Option<NonZeroU32>,
    head_dim: Option<NonZeroU32>,
    max_position_embeddings: Option<NonZeroU32>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    tie_word_embeddings: bool,
}

impl Decoder {
    pub fn describe(family: &'static str, config: &Json) -> Result<(Self, Architecture)> {
        let decoder: Self = parse(config)?;
        decoder.check()?;
        let is_redundant = |name: &str| name.ends_with(".rotary_emb.inv_freq");
        let mut architecture = Architecture::new(family, decoder.vocab_size.get(), is_redundant);
        decoder.add_sizes(&mut architecture);
        rope::describe(config, decoder.head_size(), &mut architecture)?;
        decoder.add_ends(&mut architecture);
        decoder.layers().for_each(|layer| decoder.add_attention(layer, &mut architecture));
        Ok((decoder, architecture))
    }

    pub fn layers(&self) -> impl Iterator<Item = Layer> {
        (0..self.num_hidden_layers.get()).map(Layer)
    }

    pub fn width(&self) -> usize {
        self.hidden_size.get() as usize
    }

    pub fn feed_forward_width(&self) -> usize {
        self.intermediate_size.get() as usize
    }

    fn head_size(&self) -> u32 {
        self.head_dim.map_or(self.hidden_size.get() / self.num_attention_heads, NonZeroU32::get)
    }

    fn key_heads(&self) -> u32 {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads).get()
    }

    fn check(&self) -> Result<()> {
        let activation = self.hidden_act.as_deref().unwrap_or("silu");
        require(
            ["silu", "swish"].contains(&activation),
            &format!("its activation is {activation}, not silu"),
        )?;
        require(self.num_hidden_layers.get() <= MOST_LAYERS, "it has too many layers")?;
        require(self.vocab_size.get() <= LARGEST_VOCABULARY, "its vocabulary is too large")?;
        let size = self.head_size();
        require(
            (2..=LARGEST_HEAD).contains(&size) && size.is_multiple_of(2),
            &format!("its heads have size {size}"),
        )?;
        let grouped = self.num_attention_heads.get().is_multiple_of(self.key_heads());
        require(grouped, "its query heads do not divide among its key heads")
    }

    fn add_sizes(&self, architecture: &mut Architecture) {
        for (key, size) in [
            ("vocab_size", self.vocab_size.get()),
            ("context_length", self.max_position_embeddings.map_or(2048, NonZeroU32::get)),
            ("embedding_length", self.hidden_size.get()),
            ("feed_forward_length", self.intermediate_size.get()),
            ("block_count", self.num_hidden_layers.get()),
            ("attention.head_count", self.num_attention_heads.get()),
            ("attention.head_count_kv", self.key_heads()),
            ("attention.key_length", self.head_size()),
            ("attention.value_length", self.head_size()),
        ] {
            architecture.set(key, Value::U32(size));
        }
        architecture.set("attention.layer_norm_rms_epsilon", Value::F32(self.rms_norm_eps.unwrap_or(1e-6)));
    }

    fn add_ends(&self, architecture: &mut Architecture) {
        let tensor = |name, source, shape: &[usize]| Tensor::stored("weight", name, source, shape, AsStored);
        let table = [self.vocab_size.get() as usize, self.width()];
        architecture.tensors.extend([
            tensor("token_embd", "model.embed_tokens", &table),
            tensor("output_norm", "model.norm", &[self.width()]),
            // Without a head, llama.cpp uses the embeddings.
            Tensor { optional: self.tie_word_embeddings, ..tensor("output", "lm_head", &table) },
        ]);
    }

    fn add_attention(&self, layer: Layer, architecture: &mut Architecture) {
        let (width, head_size) = (self.width(), self.head_size() as usize);
        let queries = self.num_attention_heads.get() as usize * head_size;
        let keys = self.key_heads() as usize * head_size;
        architecture.tensors.extend([
            layer.weight("attn_norm", "input_layernorm", &[width], AsStored),
            layer.weight("ffn_norm", "post_attention_layernorm", &[width], AsStored),
        ]);
        for (name, source, shape, arrangement) in [
            ("attn_q", "self_attn.q_proj", [queries, width], RotaryPairs { head_size }),
            ("attn_k", "self_attn.k_proj", [keys, width], RotaryPairs { head_size }),
            ("attn_v", "self_attn.v_proj", [keys, width], AsStored),
            ("attn_output", "self_attn.o_proj", [width, queries], AsStored),
        ] {
            architecture.tensors.push(layer.weight(name, source, &shape, arrangement));
            architecture
                .tensors
                .extend(self.attention_bias.then(|| layer.bias(name, source, shape[0], arrangement)));
        }
    }
}

#[derive(Clone, Copy)]
pub struct Layer(u32);

impl Layer {
    pub fn weight(self, name: &str, source: &str, shape: &[usize], arrangement: Arrangement) -> Tensor {
        Tensor::stored("weight", &self.name(name), &self.source(source), shape, arrangement)
    }

    pub fn bias(self, name: &str, source: &str, length: usize, arrangement: Arrangement) -> Tensor {
        Tensor::stored("bias", &self.name(name), &self.source(source), &[length], arrangement)
    }

    fn name(self, name: &str) -> String {
        format!("blk.{}.{name}", self.0)
    }

    fn source(self, source: &str) -> String {
        format!("model.layers.{}.{source}", self.0)
    }
}
