//! Imports a safetensors checkpoint as a GGUF.

mod architecture;
#[cfg(test)]
mod encoder_tests;
mod pipeline;
mod shards;
mod store;
mod tensors;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use architecture::{Architecture, Task};
pub use shards::{has_weights, shard_names};
pub use store::{Slot, stored_imports};

use crate::error::{FileContext, ModelError, Result};
use crate::gguf::{Metadata, Value, write_header, write_padded};
use crate::progress;

pub const CONFIG: &str = "config.json";
const DESCRIPTIONS: [&str; 5] = [
    vocabulary::TOKENIZER,
    vocabulary::TOKENIZER_CONFIG,
    vocabulary::GENERATION_CONFIG,
    vocabulary::CHAT_TEMPLATE,
    shards::INDEX,
];

/// Refuses what [`CONFIG`] alone shows that we cannot import.
pub fn check_config(folder: &Path) -> Result<()> {
    Architecture::read(folder).map(drop)
}

/// The small files beside [`CONFIG`] that an import reads if they are there.
pub fn descriptions(folder: &Path) -> impl Iterator<Item = &'static str> + use<> {
    // A stored import's name is derived from this list, so a decoder's list must not change.
    let is_encoder = task(folder) != Task::Generation;
    DESCRIPTIONS.into_iter().chain(pipeline::FILES.into_iter().filter(move |_| is_encoder))
}

/// The files that such a model must have, for when nothing says which ones it does have.
pub fn usual_descriptions(folder: &Path) -> Vec<&'static str> {
    match task(folder) {
        Task::Generation => vocabulary::usual_chat_descriptions(folder),
        Task::Embedding => vec![vocabulary::TOKENIZER, pipeline::MODULES, pipeline::POOLING],
        Task::Ranking => vec![vocabulary::TOKENIZER],
    }
}

/// A config that cannot be read is refused when the import starts.
fn task(folder: &Path) -> Task {
    Architecture::read(folder).map_or(Task::Generation, |architecture| architecture.task)
}

/// A text that changes whenever a file of the checkpoint does, made without reading the weights.
pub fn fingerprint(folder: &Path) -> Result<String> {
    let mut fingerprint = folder.canonicalize().reading(folder)?.to_string_lossy().into_owned();
    let shards = shard_names(folder)?;
    let described: Vec<&str> = descriptions(folder).collect();
    for name in [CONFIG].into_iter().chain(described).chain(shards.iter().map(String::as_str)) {
        if let Ok(status) = folder.join(name).metadata() {
            // A copy can keep the time of modification, but not the time of change.
            let times = [status.mtime(), status.mtime_nsec(), status.ctime(), status.ctime_nsec()];
            fingerprint +=
                &format!("\n{name} {} {}", status.len(), times.map(|time| time.to_string()).join(" "));
        }
    }
    Ok(fingerprint)
}

/// An import's architecture and metadata, with its tokenizer verified. The weights are not read yet.
pub struct ImportPlan {
    folder: PathBuf,
    name: String,
    architecture: Architecture,
    metadata: Metadata,
}

impl ImportPlan {
    pub fn read(folder: &Path, name: &str, slot: &Slot) -> Result<Self> {
        let architecture = Architecture::read(folder)?;
        let mut metadata = architecture.metadata.clone();
        metadata.set("general.type", Value::Text("model".to_owned()));
        metadata.set("general.name", Value::Text(name.to_owned()));
        metadata.set(store::VERSION_KEY, Value::U32(store::VERSION));
        let mut metadata =
            vocabulary::describe(folder, architecture.vocabulary_size, metadata, slot.folder()?)?;
        pipeline::describe(folder, &architecture, &mut metadata)?;
        Ok(Self { folder: folder.to_owned(), name: name.to_owned(), architecture, metadata })
    }

    pub fn import(&self, slot: &Slot) -> Result<PathBuf> {
        let stored = shards::stored_tensors(&self.folder)?;
        let steps = tensors::plan(&self.architecture, &stored)?;
        slot.fill(|workspace, target| {
            // The quantizer reads only GGUF, so the floats go through a file.
            let floats = workspace.join("floats");
            self.write_floats(&steps, &floats)?;
            let _spinner = progress::spinner(&format!("Quantizing to {}", slot.mix.name));
            numaserve_llama::quantize(&floats, target, slot.mix).map_err(|error| {
                ModelError::transient(format!(
                    "cannot quantize `{}`: {error}; check the free space in `{}`, or use a GGUF of it",
                    self.name,
                    workspace.display()
                ))
            })
        })
    }

    fn write_floats(&self, steps: &[tensors::Step], path: &Path) -> Result<()> {
        let entries: Vec<_> = steps.iter().map(tensors::Step::entry).collect();
        let bar = progress::bytes(
            &format!("Importing {}", self.name),
            entries.iter().map(|entry| entry.bytes()).sum(),
        );
        let file = File::create(path).writing(path)?;
        write_header(&file, &self.metadata, &entries).writing(path)?;
        for step in steps {
            let data = step.data()?;
            write_padded(&file, &data).writing(path)?;
            bar.inc(data.len() as u64);
        }
        Ok(())
    }
}
