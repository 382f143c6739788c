//! Models that are named by a path.

use std::path::{Path, PathBuf};

use crate::companion::{self, Companion};
use crate::environment::Environment;
use crate::error::{FileContext, ModelError, Result};
use crate::gguf::{self, HEADS_FOLDER, Header, Part};
use crate::import::{self, ImportPlan, Slot};

pub fn name(path: &Path) -> String {
    let last = |path: &Path| Some(path.file_name()?.to_string_lossy().into_owned());
    // `.` and `..` have no name of their own.
    let name = last(path).or_else(|| last(&path.canonicalize().ok()?)).unwrap_or_else(|| "model".to_owned());
    if path.is_dir() { name } else { gguf::model_stem(&name).to_owned() }
}

/// Of a model in several files, the first.
pub fn models_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let visible = |folder: &Path| {
        let entries = folder
            .read_dir()?
            .flatten()
            .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
        Ok(Vec::from_iter(entries.map(|entry| entry.path())))
    };
    let own = visible(folder).reading(folder)?;
    let mut paths = Vec::from_iter(own.iter().filter_map(|path| visible(path).ok()).flatten());
    paths.extend(own);
    paths.retain(|path| {
        let name = path.strip_prefix(folder).unwrap_or(path).to_string_lossy();
        path.is_file()
            && gguf::is_model_name(&name)
            && Part::of(&name).is_none_or(|part| part.name(1) == name)
    });
    paths.sort();
    Ok(paths)
}

pub fn resolve(path: &Path, quant: Option<&str>, environment: &Environment) -> Result<PathBuf> {
    if path.metadata().reading(path)?.is_dir() {
        return import_folder(path, quant, environment);
    }
    match quant {
        None => gguf::check(path),
        Some(quant) => Err(ModelError::permanent(format!(
            "`{}` is a file, and is used as it is; leave out `:{quant}`",
            path.display()
        ))),
    }
}

/// The checked one in the folder of a GGUF. An import has none.
pub fn companion(kind: Companion, model: &Path) -> Result<Option<PathBuf>> {
    if model.metadata().reading(model)?.is_dir() {
        return Ok(None);
    }
    let files_in = |folder: String| {
        // A folder may let us open its files but not list them.
        let entries = model.with_file_name(format!("./{folder}")).read_dir().into_iter().flatten().flatten();
        let names = entries
            .filter(|entry| entry.path().is_file())
            .filter_map(|entry| entry.file_name().into_string().ok());
        // Hidden files are not the user's: macOS leaves a `._NAME` beside each file that it copies.
        names.filter(|name| !name.starts_with('.')).map(move |name| format!("{folder}{name}"))
    };
    let names = Vec::from_iter([String::new(), format!("{HEADS_FOLDER}/")].into_iter().flat_map(files_in));
    let (own_name, names) = (
        model.file_name().unwrap_or_default().to_string_lossy(),
        Vec::from_iter(names.iter().map(String::as_str)),
    );
    let best = companion::candidates(kind, &own_name, &names).first().map(|name| model.with_file_name(name));
    best.map(|path| Header::read(&path).map(|_| path)).transpose()
}

fn import_folder(folder: &Path, quant: Option<&str>, environment: &Environment) -> Result<PathBuf> {
    if !folder.join(import::CONFIG).exists() || !import::has_weights(|name| folder.join(name).exists()) {
        return Err(not_a_checkpoint(folder));
    }
    let name = name(folder);
    let slot = Slot::new(environment, &name, &import::fingerprint(folder)?, quant)?;
    match slot.stored() {
        Some(path) => Ok(path),
        None => ImportPlan::read(folder, &name, &slot)?.import(&slot),
    }
}

fn not_a_checkpoint(folder: &Path) -> ModelError {
    let files = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let example = files.filter(|file| gguf::is_model_name(&file.to_string_lossy())).min();
    let folder = folder.display();
    ModelError::permanent(match example {
        Some(file) => format!("`{folder}` is a folder; name a file in it, such as `{}`", file.display()),
        None => format!(
            "`{folder}` is a folder without config.json and model.safetensors; \
             name a .gguf file or a safetensors checkpoint"
        ),
    })
}
