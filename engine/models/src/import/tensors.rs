//! Matches the tensors that an architecture needs with those of a checkpoint, and converts each.

use std::collections::{BTreeMap, HashSet};

use half::{bf16, f16};

use super::architecture::{Architecture, Arrangement, Origin, Tensor};
use super::shards::StoredTensor;
use crate::error::{ModelError, Result};
use crate::gguf::{Float, TensorEntry};

/// One tensor of the GGUF.
pub enum Step<'a> {
    Copy { tensor: &'a Tensor, stored: &'a StoredTensor, format: Float, arrangement: Arrangement },
    Constant { tensor: &'a Tensor, values: &'a [f32] },
}

/// Every tensor must be accounted for: one that was dropped would change the model's answers unseen.
pub fn plan<'a>(
    architecture: &'a Architecture,
    found: &'a BTreeMap<String, StoredTensor>,
) -> Result<Vec<Step<'a>>> {
    let mut steps = Vec::new();
    let mut used = HashSet::new();
    for tensor in &architecture.tensors {
        let (source, arrangement) = match &tensor.origin {
            Origin::Stored { name, arrangement } => (name, *arrangement),
            Origin::Computed(values) => {
                steps.push(Step::Constant { tensor, values });
                continue;
            }
        };
        let stored = match found.get(source) {
            Some(stored) => stored,
            None if tensor.optional => continue,
            None => return Err(ModelError::unsupported(format!("it lacks the tensor `{source}`"))),
        };
        let format = stored.format()?;
        let expected = arrangement.stored_shape(&tensor.shape);
        if stored.shape != expected {
            return Err(ModelError::unsupported(format!(
                "`{source}` has the shape {:?}, where config.json implies {expected:?}",
                stored.shape
            )));
        }
        used.insert(source);
        steps.push(Step::Copy { tensor, stored, format, arrangement });
    }
    match found.keys().find(|name| !used.contains(name) && !(architecture.is_redundant)(name)) {
        Some(name) => Err(ModelError::unsupported(format!("it has the unknown tensor `{name}`"))),
        None => Ok(steps),
    }
}

impl Step<'_> {
    pub fn entry(&self) -> TensorEntry {
        let (tensor, format) = match *self {
            Self::Copy { tensor, format, .. } if !tensor.needs_f32 => (tensor, format),
            Self::Copy { tensor, .. } | Self::Constant { tensor, .. } => (tensor, Float::F32),
        };
        TensorEntry { name: tensor.name.clone(), shape: tensor.shape.clone(), format }
    }

    pub fn data(&self) -> Result<Vec<u8>> {
        match *self {
            Self::Constant { values, .. } => {
                Ok(values.iter().flat_map(|value| value.to_le_bytes()).collect())
            }
            Self::Copy { tensor, stored, format, arrangement } => {
                let data = arranged(stored.read()?, &stored.shape, arrangement);
                Ok(if tensor.needs_f32 { widened(data, format) } else { data })
            }
        }
    }
}

fn arranged(mut data: Vec<u8>, shape: &[usize], arrangement: Arrangement) -> Vec<u8> {
    let outer_bytes = data.len() / shape[0];
    match arrangement {
        Arrangement::AsStored => data,
        Arrangement::RotaryPairs { head_size } => {
            for head in data.chunks_exact_mut(head_size * outer_bytes) {
                let (first, second) = head.split_at(head.len() / 2);
                let pairs = first.chunks_exact(outer_bytes).zip(second.chunks_exact(outer_bytes));
                let interleaved = pairs.flat_map(<[&[u8]; 2]>::from).collect::<Vec<_>>().concat();
                head.copy_from_slice(&interleaved);
            }
            data
        }
        Arrangement::RowsFrom { first } => data.split_off(first * outer_bytes),
        Arrangement::ExpertHalf { half } => {
            data.chunks_exact(outer_bytes / 2).skip(half).step_by(2).collect::<Vec<_>>().concat()
        }
    }
}

fn widened(data: Vec<u8>, format: Float) -> Vec<u8> {
    let widen: fn([u8; 2]) -> f32 = match format {
        Float::F32 => return data,
        Float::F16 => |bytes| f16::from_le_bytes(bytes).to_f32(),
        Float::Bf16 => |bytes| bf16::from_le_bytes(bytes).to_f32(),
    };
    data.as_chunks().0.iter().flat_map(|&bytes| widen(bytes).to_le_bytes()).collect()
}
