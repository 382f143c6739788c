//! The files that one `[[model]]` is made of.

use std::path::PathBuf;

use numaserve_models::{ModelError, ModelFiles, ModelSource};
use numaserve_protocol::EngineSpec;

use crate::config::EngineConfig;

pub struct Materials {
    pub model: ModelFiles,
    draft: Option<ModelFiles>,
    spec: EngineSpec,
}

impl Materials {
    /// Of a GGUF that is still on the hub, reads only the header.
    pub fn outline(source: &ModelSource, engine: &EngineConfig) -> Result<Self, ModelError> {
        Self::get(source, engine, ModelSource::outline)
    }

    pub fn fetch(source: &ModelSource, engine: &EngineConfig) -> Result<Self, ModelError> {
        Self::get(source, engine, ModelSource::fetch)
    }

    fn get(
        source: &ModelSource,
        engine: &EngineConfig,
        get: fn(&ModelSource) -> Result<ModelFiles, ModelError>,
    ) -> Result<Self, ModelError> {
        let (model, draft) = (get(source)?, engine.draft_model.as_ref().map(get).transpose()?);
        Ok(Self { model, draft, spec: engine.spec.clone() })
    }

    pub fn is_outline(&self) -> bool {
        self.all().any(ModelFiles::is_outline)
    }

    pub fn bytes(&self) -> u64 {
        self.all().map(|files| files.bytes).sum()
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.all().flat_map(|files| &files.parts)
    }

    pub fn engine(&self) -> EngineSpec {
        EngineSpec {
            draft_model: self.draft.as_ref().map(|files| files.parts[0].clone()),
            ..self.spec.clone()
        }
    }

    fn all(&self) -> impl Iterator<Item = &ModelFiles> {
        std::iter::once(&self.model).chain(&self.draft)
    }
}
