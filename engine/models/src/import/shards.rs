//! The safetensors files of a checkpoint, read one tensor at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;

use crate::error::{FileContext, ModelError, Result, refuse_placeholder};
use crate::gguf::Float;
use crate::json;

pub const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";
/// The limit that the format sets.
const LONGEST_HEADER: u64 = 100_000_000;

pub fn has_weights(has_file: impl Fn(&str) -> bool) -> bool {
    has_file(SINGLE) || has_file(INDEX)
}

pub fn shard_names(folder: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let path = folder.join(INDEX);
    if !path.exists() || folder.join(SINGLE).exists() {
        return Ok([SINGLE.to_owned()].into());
    }
    let names: BTreeSet<_> = json::read::<Index>(&path)?.weight_map.into_values().collect();
    match names.iter().find(|name| name.contains('/')) {
        Some(name) => Err(ModelError::damaged(&path, format!("`{name}` is not in its folder"))),
        None => Ok(names),
    }
}

pub struct StoredTensor {
    pub shape: Vec<usize>,
    dtype: Dtype,
    path: PathBuf,
    offset: u64,
    bytes: usize,
}

pub fn stored_tensors(folder: &Path) -> Result<BTreeMap<String, StoredTensor>> {
    let mut tensors = BTreeMap::new();
    for shard in shard_names(folder)? {
        let path = folder.join(shard);
        let (data_start, header) = read_header(&path)?;
        for (name, info) in header.tensors() {
            let (start, end) = info.data_offsets;
            let (shape, dtype, offset) = (info.shape.clone(), info.dtype, data_start + start as u64);
            let tensor = StoredTensor { shape, dtype, path: path.clone(), offset, bytes: end - start };
            if tensors.insert(name.clone(), tensor).is_some() {
                return Err(ModelError::damaged(&path, format!("`{name}` is in another shard too")));
            }
        }
    }
    Ok(tensors)
}

impl StoredTensor {
    pub fn format(&self) -> Result<Float> {
        match self.dtype {
            Dtype::F32 => Ok(Float::F32),
            Dtype::F16 => Ok(Float::F16),
            Dtype::BF16 => Ok(Float::Bf16),
            other => Err(ModelError::unsupported(format!("it has {other} weights, not F32, F16 or BF16"))),
        }
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        let mut data = vec![0; self.bytes];
        File::open(&self.path)
            .and_then(|file| file.read_exact_at(&mut data, self.offset))
            .reading(&self.path)?;
        Ok(data)
    }
}

/// Gives the offset of the data and a header whose tensors all lie inside the file.
fn read_header(path: &Path) -> Result<(u64, Metadata)> {
    let size = path.metadata().reading(path)?.len();
    let mut file = BufReader::new(File::open(path).reading(path)?);
    refuse_placeholder(path, file.fill_buf().reading(path)?)?;
    let mut length = [0; 8];
    file.read_exact(&mut length).map_err(|_| ModelError::damaged(path, "truncated"))?;
    let length = u64::from_le_bytes(length);
    if length > LONGEST_HEADER.min(size) {
        return Err(ModelError::damaged(path, "truncated, or not a safetensors file"));
    }
    // Parsing checks that the offsets are in order and agree with the shapes.
    let header: Metadata =
        serde_json::from_reader(file.take(length)).map_err(|error| ModelError::damaged(path, error))?;
    let data_start = 8 + length;
    let needed = data_start.saturating_add(header.data_len() as u64);
    if size < needed {
        return Err(ModelError::damaged(path, format!("truncated: it has {size} bytes of {needed}")));
    }
    Ok((data_start, header))
}
