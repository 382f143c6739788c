//! The files that one `[[model]]` is made of.

use std::path::{Path, PathBuf};

use numaserve_models::{GgufFiles, ModelError, ModelSource};
use numaserve_protocol::{EngineSpec, IMAGE_DECODING_BYTES, Speculation};
use tempfile::TempDir;

use crate::config::EngineConfig;
use crate::error::{Error, cannot};

pub struct ModelFiles {
    pub model: GgufFiles,
    draft: Option<GgufFiles>,
    /// With any prediction heads that were found, which the plan may leave out.
    pub engine: EngineSpec,
    /// What a projector that is still on the hub will take, as far as its size tells.
    pub unfetched_bytes: u64,
    /// For a file in a fork's own format, a header that our llama.cpp can read.
    readable: Option<(PathBuf, TempDir)>,
}

impl ModelFiles {
    /// Of a GGUF that is still on the hub, reads only the header.
    pub fn outline(source: &ModelSource, engine: &EngineConfig) -> Result<Self, Error> {
        Self::get(source, engine, ModelSource::outline)
    }

    pub fn fetch(source: &ModelSource, engine: &EngineConfig) -> Result<Self, Error> {
        Self::get(source, engine, ModelSource::fetch)
    }

    fn get(
        source: &ModelSource,
        config: &EngineConfig,
        get: fn(&ModelSource) -> Result<GgufFiles, ModelError>,
    ) -> Result<Self, Error> {
        let (model, mut draft) = (get(source)?, config.draft_model.as_ref().map(get).transpose()?);
        let refused = |reason| Error::Load { model: source.to_string().into(), reason, permanent: true };
        if model.is_drafter {
            let reason = "it is a draft model, which only guesses tokens for another; serve that one, and give this as its `draft_model`";
            return Err(refused(reason.into()));
        }
        let is_auto = config.spec.speculation == Some(Speculation::Auto);
        if is_auto && !model.has_heads {
            let found = source.heads().and_then(|heads| heads.as_ref().map(get).transpose());
            let warn = |error: &ModelError| {
                tracing::warn!("{source} goes without the prediction heads beside it: {error}")
            };
            draft = found.inspect_err(warn).unwrap_or_default();
        }
        let mut engine = EngineSpec {
            with_heads: is_auto && (model.has_heads || draft.is_some()),
            draft_model: draft.as_ref().map(|files| files.parts[0].clone()),
            ..config.spec.clone()
        };
        let mut unfetched_bytes = 0;
        if engine.is_projector_a_guess && model.is_outline() {
            unfetched_bytes = source.projector_bytes()?.map_or(0, |bytes| bytes + IMAGE_DECODING_BYTES);
        } else if engine.is_projector_a_guess {
            let warn = |error: &ModelError| tracing::warn!("{source} will see no images: {error}");
            engine.projector = source.projector().inspect_err(warn).unwrap_or_default();
        }
        let readable = match (model.foreign_formats.first(), &engine.runtime) {
            (None, _) => None,
            (Some(format), None) => {
                return Err(refused(format!(
                    "its tensor format {format} is a fork's own; give that fork's llama-server as `runtime`"
                )));
            }
            (Some(_), Some(_)) => {
                let folder = tempfile::tempdir().map_err(cannot("make a temporary folder"))?;
                Some((model.write_outline(folder.path())?, folder))
            }
        };
        Ok(Self { model, draft, engine, unfetched_bytes, readable })
    }

    pub fn header(&self) -> &Path {
        self.readable.as_ref().map_or(&self.model.parts[0], |(path, _)| path)
    }

    pub fn is_outline(&self) -> bool {
        self.all().any(GgufFiles::is_outline)
    }

    pub fn bytes(&self) -> u64 {
        self.all().map(|files| files.bytes).sum()
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.all()
            .flat_map(|files| &files.parts)
            .chain(&self.engine.projector)
            .chain(self.engine.adapter.iter().map(|adapter| &adapter.file))
    }

    fn all(&self) -> impl Iterator<Item = &GgufFiles> {
        std::iter::once(&self.model).chain(&self.draft)
    }
}
