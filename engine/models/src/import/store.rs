//! Where imports are kept: `imports/v1/NAME-KEY-QUANT.gguf`. Later releases must find and open these.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use numaserve_llama::Quantization;

use crate::environment::Environment;
use crate::error::{FileContext, ModelError, Result};
use crate::gguf::Header;
use crate::{digest, progress};

pub const VERSION: u32 = 1;
pub const VERSION_KEY: &str = "numaserve.import.version";
const KEY_DIGITS: usize = 16;
const LONGEST_NAME: usize = 128;

/// The place of one checkpoint in one quantization.
pub struct Slot {
    folder: PathBuf,
    path: PathBuf,
    pub(super) mix: Quantization,
}

impl Slot {
    /// `revision` is any text that changes when the checkpoint does.
    pub fn new(environment: &Environment, name: &str, revision: &str, quant: Option<&str>) -> Result<Self> {
        let mix = quant.map_or(Ok(Quantization::Q8_0), mix_named)?;
        let key = &digest::of_bytes(format!("{name}\n{revision}"))[..KEY_DIGITS];
        let mut name =
            name.replace('/', "--").replace(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c), "_");
        name.truncate(LONGEST_NAME);
        let folder = folder_in(environment)?;
        Ok(Self { path: folder.join(format!("{name}-{key}-{}.gguf", mix.name)), folder, mix })
    }

    /// The import, if it was made before and is still whole.
    pub fn stored(&self) -> Option<PathBuf> {
        is_import(&self.path).then(|| self.path.clone())
    }

    pub(super) fn folder(&self) -> Result<&Path> {
        fs::create_dir_all(&self.folder).writing(&self.folder)?;
        Ok(&self.folder)
    }

    /// Calls `make` with an empty folder to work in and the file to write, unless another process got there first.
    pub(super) fn fill(&self, make: impl FnOnce(&Path, &Path) -> Result<()>) -> Result<PathBuf> {
        // One lock for all imports: whatever its holder finds in the workspace was left by a dead process.
        let _lock = progress::wait_for_lock(&self.folder()?.join(".lock"), "another import")?;
        if let Some(path) = self.stored() {
            return Ok(path);
        }
        let workspace = self.folder.join(".unfinished");
        if workspace.exists() {
            fs::remove_dir_all(&workspace).writing(&workspace)?;
        }
        fs::create_dir(&workspace).writing(&workspace)?;
        let draft = workspace.join("quantized");
        let outcome = make(&workspace, &draft).and_then(|()| self.publish(&draft));
        // If this fails, the next import tries again.
        let _ = fs::remove_dir_all(&workspace);
        outcome.map(|()| self.path.clone())
    }

    fn publish(&self, draft: &Path) -> Result<()> {
        if !is_import(draft) {
            return Err(std::io::Error::other("it came out incomplete")).writing(&self.path);
        }
        let sync = |path| File::open(path).and_then(|file| file.sync_all()).writing(path);
        sync(draft)?;
        fs::rename(draft, &self.path).writing(&self.path)?;
        sync(&self.folder)
    }
}

fn folder_in(environment: &Environment) -> Result<PathBuf> {
    Ok(environment.own_cache()?.join(format!("imports/v{VERSION}")))
}

pub struct StoredImport {
    pub path: PathBuf,
    pub name: String,
    pub quantization: String,
}

/// Other files in the folder are not ours.
pub fn stored_imports(environment: &Environment) -> Result<Vec<StoredImport>> {
    let read = |path: PathBuf| {
        let (rest, quantization) = path.file_name()?.to_str()?.strip_suffix(".gguf")?.rsplit_once('-')?;
        let (name, _) = rest.rsplit_once('-').filter(|(_, key)| key.len() == KEY_DIGITS)?;
        let (name, quantization) = (name.replacen("--", "/", 1), quantization.into());
        (!path.is_symlink() && is_import(&path)).then_some(StoredImport { path, name, quantization })
    };
    Ok(folder_in(environment)?
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| read(entry.path()))
        .collect())
}

fn is_import(path: &Path) -> bool {
    Header::read(path).is_ok_and(|header| header.integer(VERSION_KEY) == Some(VERSION.into()))
}

fn mix_named(quant: &str) -> Result<Quantization> {
    Quantization::named(quant).ok_or_else(|| {
        let names: Vec<_> = Quantization::ALL.iter().map(|mix| mix.name).collect();
        ModelError::permanent(format!(
            "a checkpoint cannot be imported as `{quant}`; choose one of {}",
            names.join(", ")
        ))
    })
}
