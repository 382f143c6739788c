//! Finds how much memory each model would take, without loading it.

use numaserve_protocol::measure::{Footprint, Measurement};

use super::model_files::ModelFiles;
use crate::config::{Config, ModelConfig, Overrides};
use crate::error::Error;
use crate::host::launcher::Launcher;
use crate::plan::Demand;

/// What each model needs, in the config's order. Of a GGUF that is still on the hub, reads only the header.
pub fn demands(config: &Config) -> Result<Vec<Demand>, Error> {
    if config.models.is_empty() {
        return Ok(vec![Demand {
            name: "MODEL".into(),
            overrides: config.unnamed.clone(),
            ..Demand::default()
        }]);
    }
    let of_model = |ModelConfig { source, names, engine, overrides, .. }: &ModelConfig| {
        demand(&names[0], &ModelFiles::outline(source, engine)?, overrides.clone())
    };
    config.models.iter().map(of_model).collect()
}

/// Asks llama.cpp, in a child process: a bad header can make it abort.
pub fn demand(name: &str, files: &ModelFiles, overrides: Overrides) -> Result<Demand, Error> {
    let model = &files.model.parts[0];
    let question = Measurement::Footprints {
        model: files.header().into(),
        engine: files.engine.clone(),
        context: overrides.context.map(usize::from),
    };
    let shown = if files.model.is_outline() { name.into() } else { model.clone() };
    let failed = |reason, permanent| Error::Load { model: shown, reason, permanent };
    match numaserve_bench::answer::<Vec<Footprint>>(&Launcher::without_binding(), &question) {
        Ok(Ok(mut footprints)) => {
            for footprint in &mut footprints {
                footprint.prompt_cache = overrides.prompt_cache_bytes.unwrap_or(footprint.prompt_cache);
                footprint.weights += files.unfetched_bytes;
            }
            let (file_bytes, active_bytes) = (files.bytes(), files.model.active_bytes);
            Ok(Demand { name: name.into(), footprints, file_bytes, active_bytes, overrides })
        }
        Ok(Err(reason)) => Err(failed(reason, true)),
        Err(error) => Err(failed(format!("sizing it failed: {error}"), false)),
    }
}
