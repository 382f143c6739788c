//! BERT and XLM-RoBERTa, as embedding models and as cross-encoders.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::Value as Json;

use super::Arrangement::{AsStored, RowsFrom};
use super::{Architecture, LARGEST_VOCABULARY, MOST_LAYERS, Task, Tensor, parse, require};
use crate::error::Result;
use crate::gguf::Value;

/// llama.cpp computes the tanh form for all of them.
const ACTIVATIONS: [&str; 4] = ["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"];

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Family {
    #[default]
    Bert,
    /// BERT's layers, with other positions and another head.
    Roberta,
}

/// An absent key means what it does to `transformers`.
#[derive(Deserialize)]
struct Bert {
    vocab_size: NonZeroU32,
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_hidden_layers: NonZeroU32,
    num_attention_heads: NonZeroU32,
    max_position_embeddings: Option<NonZeroU32>,
    type_vocab_size: Option<NonZeroU32>,
    layer_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    position_embedding_type: Option<String>,
    #[serde(default)]
    is_decoder: bool,
    pad_token_id: Option<u16>,
    #[serde(skip)]
    family: Family,
}

/// `prefix` starts the names of the encoder's tensors.
pub fn describe_embedder(config: &Json, family: Family, prefix: &str) -> Result<Architecture> {
    // sentence-transformers pools the last layer itself, and never runs the checkpoint's own heads.
    let is_redundant = |name: &str| is_index_buffer(name) || is_pooler(name) || name.starts_with("lm_head.");
    Bert::read(config, family)?.describe(Task::Embedding, prefix, is_redundant)
}

pub fn describe_ranker(config: &Json, family: Family) -> Result<Architecture> {
    let bert = Bert::read(config, family)?;
    let (prefix, dense, output) = match family {
        Family::Bert => ("bert.", "bert.pooler.dense", "classifier"),
        Family::Roberta => ("roberta.", "classifier.dense", "classifier.out_proj"),
    };
    let named = config["id2label"].as_object().map(|labels| labels.len() as u64);
    let labels = named.or(config["num_labels"].as_u64()).unwrap_or(2);
    require(labels == 1, &format!("it is a classifier of {labels} labels, not a cross-encoder of one"))?;
    let mut architecture =
        bert.describe(Task::Ranking, prefix, |name| is_index_buffer(name) || is_pooler(name))?;
    let label = config["id2label"]["0"].as_str().unwrap_or("LABEL_0");
    architecture.set("classifier.output_labels", Value::Texts(vec![label.to_owned()]));
    let width = bert.width();
    architecture.tensors.extend(with_bias("cls", dense, &[width, width]));
    // To the quantizer, a matrix of one row is a vector.
    let classifier = with_bias("cls.output", output, &[1, width]);
    architecture.tensors.extend(classifier.map(|tensor| Tensor { needs_f32: true, ..tensor }));
    Ok(architecture)
}

fn is_index_buffer(name: &str) -> bool {
    name.ends_with("embeddings.position_ids") || name.ends_with("embeddings.token_type_ids")
}

fn is_pooler(name: &str) -> bool {
    name.contains("pooler.dense.")
}

fn with_bias(name: &str, source: &str, shape: &[usize]) -> [Tensor; 2] {
    [("weight", shape), ("bias", &shape[..1])]
        .map(|(role, shape)| Tensor::stored(role, name, source, shape, AsStored))
}

impl Bert {
    fn read(config: &Json, family: Family) -> Result<Self> {
        let own_code = ["AutoModel", "AutoModelForSequenceClassification"];
        require(
            own_code.iter().all(|key| config["auto_map"][key].is_null()),
            "it brings its own model code",
        )?;
        Ok(Self { family, ..parse(config)? })
    }

    fn describe(&self, task: Task, prefix: &str, is_redundant: fn(&str) -> bool) -> Result<Architecture> {
        self.check()?;
        let mut architecture =
            Architecture { task, ..Architecture::new("bert", self.vocab_size.get(), is_redundant) };
        self.add_sizes(&mut architecture);
        self.add_embeddings(prefix, &mut architecture);
        (0..self.num_hidden_layers.get()).for_each(|layer| self.add_layer(layer, prefix, &mut architecture));
        Ok(architecture)
    }

    fn width(&self) -> usize {
        self.hidden_size.get() as usize
    }

    /// RoBERTa counts positions from after its padding token's id, and llama.cpp from zero.
    fn first_position(&self) -> u32 {
        if self.family == Family::Roberta { u32::from(self.pad_token_id.unwrap_or(1)) + 1 } else { 0 }
    }

    fn positions(&self) -> u32 {
        self.max_position_embeddings.map_or(512, NonZeroU32::get).saturating_sub(self.first_position())
    }

    fn token_types(&self) -> u32 {
        self.type_vocab_size.map_or(2, NonZeroU32::get)
    }

    fn check(&self) -> Result<()> {
        let activation = self.hidden_act.as_deref().unwrap_or("gelu");
        require(ACTIVATIONS.contains(&activation), &format!("its activation is {activation}, not gelu"))?;
        let positions = self.position_embedding_type.as_deref().unwrap_or("absolute");
        require(positions == "absolute", &format!("its positions are {positions}, not absolute"))?;
        require(self.positions() > 0, "it has no positions")?;
        require(!self.is_decoder, "it is a BERT with causal attention")?;
        require(self.num_hidden_layers.get() <= MOST_LAYERS, "it has too many layers")?;
        require(self.vocab_size.get() <= LARGEST_VOCABULARY, "its vocabulary is too large")?;
        let divides = self.hidden_size.get().is_multiple_of(self.num_attention_heads.get());
        require(divides, "its width does not divide among its heads")
    }

    fn add_sizes(&self, architecture: &mut Architecture) {
        for (key, size) in [
            ("context_length", self.positions()),
            ("embedding_length", self.hidden_size.get()),
            ("feed_forward_length", self.intermediate_size.get()),
            ("block_count", self.num_hidden_layers.get()),
            ("attention.head_count", self.num_attention_heads.get()),
        ] {
            architecture.set(key, Value::U32(size));
        }
        architecture.set("attention.layer_norm_epsilon", Value::F32(self.layer_norm_eps.unwrap_or(1e-12)));
        architecture.set("attention.causal", Value::Bool(false));
        architecture.metadata.set("tokenizer.ggml.token_type_count", Value::U32(self.token_types()));
    }

    fn add_embeddings(&self, prefix: &str, architecture: &mut Architecture) {
        let table = |name, source, rows: u32, arrangement| {
            let source = format!("{prefix}embeddings.{source}_embeddings");
            Tensor::stored("weight", name, &source, &[rows as usize, self.width()], arrangement)
        };
        let counted = RowsFrom { first: self.first_position() as usize };
        architecture.tensors.extend([
            table("token_embd", "word", self.vocab_size.get(), AsStored),
            // The quantizer leaves these two as they come.
            Tensor { needs_f32: true, ..table("position_embd", "position", self.positions(), counted) },
            Tensor { needs_f32: true, ..table("token_types", "token_type", self.token_types(), AsStored) },
        ]);
        let norm = format!("{prefix}embeddings.LayerNorm");
        architecture.tensors.extend(with_bias("token_embd_norm", &norm, &[self.width()]));
    }

    fn add_layer(&self, layer: u32, prefix: &str, architecture: &mut Architecture) {
        let (width, inner) = (self.width(), self.intermediate_size.get() as usize);
        let parts: [(&str, &str, &[usize]); 8] = [
            ("attn_q", "attention.self.query", &[width, width]),
            ("attn_k", "attention.self.key", &[width, width]),
            ("attn_v", "attention.self.value", &[width, width]),
            ("attn_output", "attention.output.dense", &[width, width]),
            ("attn_output_norm", "attention.output.LayerNorm", &[width]),
            ("ffn_up", "intermediate.dense", &[inner, width]),
            ("ffn_down", "output.dense", &[width, inner]),
            ("layer_output_norm", "output.LayerNorm", &[width]),
        ];
        for (name, source, shape) in parts {
            let source = format!("{prefix}encoder.layer.{layer}.{source}");
            architecture.tensors.extend(with_bias(&format!("blk.{layer}.{name}"), &source, shape));
        }
    }
}
