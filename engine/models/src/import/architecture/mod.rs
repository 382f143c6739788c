//! What each family of models is called in a GGUF. A new family needs a module and a line in `read`.

mod bert;
mod decoder;
mod granite_moe;
mod llama;
mod rope;

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use self::bert::Family;
use super::CONFIG;
use crate::error::{ModelError, Result};
use crate::gguf::{Metadata, Value};
use crate::json;

/// llama.cpp aborts on more.
const MOST_LAYERS: u32 = 512;
/// Far above any real model's, so that a damaged config cannot size our tables.
const LARGEST_VOCABULARY: u32 = 1 << 22;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Task {
    Generation,
    Embedding,
    Ranking,
}

pub struct Architecture {
    /// llama.cpp's name for the family, which starts its keys.
    family: &'static str,
    pub task: Task,
    pub metadata: Metadata,
    pub vocabulary_size: u32,
    pub tensors: Vec<Tensor>,
    /// Whether a stored tensor only repeats what the config says, or is never run.
    pub is_redundant: fn(&str) -> bool,
}

/// A tensor of the GGUF.
pub struct Tensor {
    pub name: String,
    /// Outermost dimension first. None is zero.
    pub shape: Vec<usize>,
    pub origin: Origin,
    pub optional: bool,
    /// The quantizer leaves vectors and routers as they come, and llama.cpp wants those in F32.
    pub needs_f32: bool,
}

pub enum Origin {
    Stored { name: String, arrangement: Arrangement },
    Computed(Vec<f32>),
}

#[derive(Clone, Copy)]
pub enum Arrangement {
    AsStored,
    /// A checkpoint rotates row `i` of a head with row `i + head_size / 2`; llama.cpp rotates neighbours.
    RotaryPairs {
        head_size: usize,
    },
    /// The first (0) or second (1) half of each expert's rows.
    ExpertHalf {
        half: usize,
    },
    /// A matrix without its first rows.
    RowsFrom {
        first: usize,
    },
}

impl Arrangement {
    pub fn stored_shape(self, shape: &[usize]) -> Vec<usize> {
        match (self, shape) {
            (Self::ExpertHalf { .. }, &[experts, rows, columns]) => vec![experts, 2 * rows, columns],
            (Self::RowsFrom { first }, &[rows, columns]) => vec![first + rows, columns],
            _ => shape.to_vec(),
        }
    }
}

impl Architecture {
    pub fn read(folder: &Path) -> Result<Self> {
        let config: Json = json::read(&folder.join(CONFIG))?;
        let describe = match config["architectures"][0].as_str() {
            Some("LlamaForCausalLM") => llama::describe,
            Some("GraniteMoeForCausalLM") => granite_moe::describe,
            Some("BertModel") => |config: &Json| bert::describe_embedder(config, Family::Bert, ""),
            Some("BertForSequenceClassification") => {
                |config: &Json| bert::describe_ranker(config, Family::Bert)
            }
            Some("XLMRobertaModel") => |config: &Json| bert::describe_embedder(config, Family::Roberta, ""),
            Some("XLMRobertaForMaskedLM") => {
                |config: &Json| bert::describe_embedder(config, Family::Roberta, "roberta.")
            }
            Some("XLMRobertaForSequenceClassification") => {
                |config: &Json| bert::describe_ranker(config, Family::Roberta)
            }
            other => {
                return Err(ModelError::unsupported(format!(
                    "its architecture is {}, and only LlamaForCausalLM, GraniteMoeForCausalLM, \
                     and the encoders of BERT and XLM-RoBERTa are imported",
                    other.unwrap_or("not named")
                )));
            }
        };
        if !config["quantization_config"].is_null() || !config["quantization"].is_null() {
            return Err(ModelError::unsupported("it is already quantized"));
        }
        if !config["auto_map"]["AutoModelForCausalLM"].is_null() {
            return Err(ModelError::unsupported("it brings its own model code"));
        }
        describe(&config)
    }

    fn new(family: &'static str, vocabulary_size: u32, is_redundant: fn(&str) -> bool) -> Self {
        let mut metadata = Metadata::default();
        metadata.set("general.architecture", Value::Text(family.to_owned()));
        Self { family, task: Task::Generation, metadata, vocabulary_size, tensors: Vec::new(), is_redundant }
    }

    /// The full name of one of the family's own keys.
    pub fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.family)
    }

    fn set(&mut self, key: &str, value: Value) {
        self.metadata.set(self.key(key), value);
    }
}

impl Tensor {
    /// `role` is "weight" or "bias", which ends both its name and its name in the checkpoint.
    fn stored(role: &str, name: &str, source: &str, shape: &[usize], arrangement: Arrangement) -> Self {
        let name = format!("{name}.{role}");
        let origin = Origin::Stored { name: format!("{source}.{role}"), arrangement };
        Self { name, shape: shape.to_vec(), origin, optional: false, needs_f32: shape.len() == 1 }
    }

    fn computed(name: &str, values: Vec<f32>) -> Self {
        let shape = vec![values.len()];
        Self {
            name: name.to_owned(),
            shape,
            origin: Origin::Computed(values),
            optional: false,
            needs_f32: true,
        }
    }
}

fn parse<T: DeserializeOwned>(config: &Json) -> Result<T> {
    T::deserialize(config)
        .map_err(|error| ModelError::unsupported(format!("{CONFIG} is not as expected ({error})")))
}

pub fn require(holds: bool, otherwise: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(ModelError::unsupported(otherwise)) }
}
