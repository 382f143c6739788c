//! What a user typed as MODEL.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use crate::companion::Companion;
use crate::environment::{Environment, with_home};
use crate::error::{FileContext, ModelError, Result};
use crate::{GgufFiles, gguf, hub, local};

/// A `.gguf` path, a checkpoint `folder[:QUANT]`, or `org/repo[:QUANT]` on Hugging Face.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelSource {
    typed: String,
    place: Place,
    quant: Option<String>,
    is_draft: bool,
    /// Nobody asked for it, so a hub that is in trouble is not waited for.
    is_optional: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Place {
    Disk(PathBuf),
    Hub(String),
}

impl ModelSource {
    /// The models among the GGUFs of a folder and of its own folders, in the order of their paths.
    pub fn all_in(folder: &Path) -> Result<Vec<Self>, ModelError> {
        let source = |path: PathBuf| Self {
            typed: path.display().to_string(),
            place: Place::Disk(path),
            quant: None,
            is_draft: false,
            is_optional: false,
        };
        Ok(local::models_in(folder)?.into_iter().map(source).collect())
    }

    /// `None` for a model on the hub.
    pub fn path(&self) -> Option<&Path> {
        if let Place::Disk(path) = &self.place { Some(path) } else { None }
    }

    /// Of a model on the hub, the newest revision in the cache.
    pub fn newest_stored(&self) -> Option<PathBuf> {
        let Place::Hub(repository) = &self.place else { return None };
        hub::newest_stored(repository, self.wanted(), &self.environment())
    }

    /// As the source of drafts for another model, so that it can choose a repository's drafter.
    pub fn for_drafts(self) -> Self {
        Self { is_draft: true, ..self }
    }

    fn wanted(&self) -> hub::Wanted<'_> {
        hub::Wanted { quant: self.quant.as_deref(), is_draft: self.is_draft }
    }

    /// The model's id in the API, which is never a path.
    pub fn name(&self) -> String {
        match &self.place {
            Place::Hub(repository) => repository.clone(),
            Place::Disk(path) => local::name(path),
        }
    }

    /// Downloads and imports as needed, with progress on stderr, and gives the checked GGUF
    /// (of a split model, the first part). Blocks until then.
    pub fn resolve(&self) -> Result<PathBuf, ModelError> {
        self.resolve_in(&self.environment())
    }

    /// As [`Self::resolve`], with all of its files.
    pub fn fetch(&self) -> Result<GgufFiles, ModelError> {
        GgufFiles::of(self.resolve()?)
    }

    /// As [`Self::fetch`], but of a GGUF that is still on the hub it downloads only the header.
    pub fn outline(&self) -> Result<GgufFiles, ModelError> {
        match &self.place {
            Place::Disk(_) => self.fetch(),
            Place::Hub(repository) => hub::outline(repository, self.wanted(), &self.environment()),
        }
    }

    /// The image projector that lies beside a GGUF model, downloaded if need be. An import has none.
    pub fn projector(&self) -> Result<Option<PathBuf>, ModelError> {
        self.projector_in(&Environment::of_process())
    }

    /// The size of [`Self::projector`], without downloading it.
    pub fn projector_bytes(&self) -> Result<Option<u64>, ModelError> {
        self.projector_bytes_in(&Environment::of_process())
    }

    /// The file of prediction heads that lies beside a GGUF model.
    pub fn heads(&self) -> Result<Option<Self>, ModelError> {
        self.heads_in(&Environment::of_process())
    }

    /// Its projector, and its prediction heads if it has none of its own.
    pub(crate) fn fetch_companions_in(&self, environment: &Environment) -> Result<()> {
        self.projector_in(environment)?;
        if !GgufFiles::of(self.resolve_in(environment)?)?.has_heads {
            self.heads_in(environment)?.map(|heads| heads.resolve_in(environment)).transpose()?;
        }
        Ok(())
    }

    fn environment(&self) -> Environment {
        let mut environment = Environment::of_process();
        if self.is_optional {
            environment.patience = Duration::ZERO;
        }
        environment
    }

    pub(crate) fn heads_in(&self, environment: &Environment) -> Result<Option<Self>> {
        let source = |typed, place, quant| Self { typed, place, quant, is_draft: true, is_optional: true };
        Ok(match &self.place {
            Place::Disk(path) => local::companion(Companion::Heads, path)?
                .map(|path| source(path.display().to_string(), Place::Disk(path), None)),
            Place::Hub(repository) => hub::heads(repository, self.wanted(), environment)?
                .map(|name| source(format!("{repository}:{name}"), self.place.clone(), Some(name))),
        })
    }

    pub(crate) fn projector_in(&self, environment: &Environment) -> Result<Option<PathBuf>> {
        match &self.place {
            Place::Disk(path) => local::companion(Companion::Projector, path),
            Place::Hub(repository) => hub::projector(repository, self.wanted(), environment),
        }
    }

    pub(crate) fn projector_bytes_in(&self, environment: &Environment) -> Result<Option<u64>> {
        let size = |path: PathBuf| Ok(path.metadata().reading(&path)?.len());
        match &self.place {
            Place::Disk(path) => local::companion(Companion::Projector, path)?.map(size).transpose(),
            Place::Hub(repository) => hub::projector_bytes(repository, self.wanted(), environment),
        }
    }

    pub(crate) fn resolve_in(&self, environment: &Environment) -> Result<PathBuf> {
        match &self.place {
            Place::Disk(path) => local::resolve(path, self.quant.as_deref(), environment),
            Place::Hub(repository) => hub::resolve(repository, self.wanted(), environment),
        }
    }
}

impl FromStr for ModelSource {
    type Err = ModelError;

    fn from_str(typed: &str) -> Result<Self, ModelError> {
        let (name, quant) = match typed.rsplit_once(':') {
            Some((name, quant)) if !with_home(typed.as_ref()).exists() && is_quant(name, quant) => {
                (name, Some(quant))
            }
            _ => (typed, None),
        };
        if name.trim().is_empty() || quant == Some("") || typed.contains("://") {
            return Err(ModelError::permanent(format!(
                "`{typed}` does not name a model; give a .gguf file, a checkpoint folder or org/repo[:QUANT]"
            )));
        }
        let place = if is_repository(name) && !Path::new(name).exists() {
            Place::Hub(name.to_owned())
        } else {
            Place::Disk(with_home(name.as_ref()))
        };
        Ok(Self {
            typed: typed.to_owned(),
            place,
            quant: quant.map(str::to_owned),
            is_draft: false,
            is_optional: false,
        })
    }
}

impl fmt::Display for ModelSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.typed)
    }
}

/// Whether the text after a colon is a `:QUANT`, and not the rest of a path.
fn is_quant(name: &str, suffix: &str) -> bool {
    is_repository(name) || !(suffix.contains('/') || gguf::has_extension(suffix))
}

fn is_repository(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    name.split_once('/').is_some_and(|(owner, model)| is_word(owner) && is_word(model))
        && !gguf::has_extension(name)
        && !name.ends_with(".safetensors")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_typed_gives_a_place_a_quantization_and_a_name() {
        for (typed, on_hub, quant, name) in [
            ("org/repo", true, None, "org/repo"),
            ("org/Repo-3.1-GGUF:q4_k_m", true, Some("q4_k_m"), "org/Repo-3.1-GGUF"),
            ("org/repo:folder/file.gguf", true, Some("folder/file.gguf"), "org/repo"),
            ("models/foo.gguf", false, None, "foo"),
            ("models/foo.GGUF", false, None, "foo"),
            ("/srv/a:b/big-Q8_0-00002-of-00003.gguf", false, None, "big-Q8_0"),
            ("./foo", false, None, "foo"),
            ("../foo:Q4_0", false, Some("Q4_0"), "foo"),
            ("~/foo", false, None, "foo"),
            ("a/b/c/", false, None, "c"),
            ("foo", false, None, "foo"),
            // These exist, relative to the crate.
            ("src/hub:Q4_0", false, Some("Q4_0"), "hub"),
            (".", false, None, "models"),
        ] {
            let source: ModelSource = typed.parse().unwrap();
            let found = (matches!(source.place, Place::Hub(_)), source.quant.as_deref(), source.name());
            assert_eq!(found, (on_hub, quant, name.to_owned()), "{typed}");
            assert_eq!(source.to_string(), typed);
        }
    }

    #[test]
    fn what_names_no_model_is_refused() {
        for typed in ["", " ", ":Q8_0", "org/repo:", "https://huggingface.co/org/repo"] {
            crate::testing::assert_refused(typed.parse::<ModelSource>(), "does not name a model");
        }
    }
}
