//! Finds how much memory each model would take, without loading it.

use numaserve_models::GgufFiles;
use numaserve_protocol::measure::{Footprint, Measurement};

use super::model_files::ModelFiles;
use crate::config::{Config, ModelConfig, Overrides};
use crate::error::Error;
use crate::host::Machine;
use crate::host::launcher::ThisThread;
use crate::plan::{Demand, Plan, PlanError};

/// Both lists are in the config's order.
pub struct SizedModels {
    pub files: Vec<GgufFiles>,
    pub demands: Vec<Demand>,
}

impl SizedModels {
    /// Of a GGUF that is still on the hub, reads only the header.
    pub fn outline(config: &Config) -> Result<Self, Error> {
        let mut models = Self { files: Vec::new(), demands: Vec::new() };
        for ModelConfig { source, names, engine, overrides, .. } in &config.models {
            let files = ModelFiles::outline(source, engine)?;
            models.demands.push(demand(&names[0], &files, overrides.clone())?);
            models.files.push(files.model);
        }
        if config.models.is_empty() {
            let overrides = config.unnamed.clone();
            models.demands.push(Demand { name: "MODEL".into(), overrides, ..Demand::default() });
        }
        Ok(models)
    }

    pub fn plan(&self, machine: &Machine) -> Result<Plan, PlanError> {
        Plan::new(machine, &self.demands)
    }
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
    match numaserve_bench::answer::<Vec<Footprint>>(&ThisThread, &question) {
        Ok(Ok(mut footprints)) => {
            for footprint in &mut footprints {
                footprint.prompt_cache = overrides.prompt_cache_bytes.unwrap_or(footprint.prompt_cache);
                footprint.weights += files.unfetched_bytes;
            }
            Ok(Demand { name: name.into(), footprints, file_bytes: files.bytes(), overrides })
        }
        Ok(Err(reason)) => Err(failed(reason, true)),
        Err(error) => Err(failed(format!("sizing it failed: {error}"), false)),
    }
}
