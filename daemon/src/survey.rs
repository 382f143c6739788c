//! Finds what each model would take, without loading it.

use numaserve_models::ModelFiles;
use numaserve_protocol::measure::{Footprint, Measurement};

use crate::config::{Config, ModelConfig, Overrides};
use crate::error::Error;
use crate::launcher::ThisThread;
use crate::machine::Machine;
use crate::materials::Materials;
use crate::plan::{Demand, Plan, PlanError};

/// Both lists are in the config's order.
pub struct Survey {
    pub files: Vec<ModelFiles>,
    pub demands: Vec<Demand>,
}

impl Survey {
    /// Of a GGUF that is still on the hub, reads only the header.
    pub fn outline(config: &Config) -> Result<Self, Error> {
        let mut survey = Self { files: Vec::new(), demands: Vec::new() };
        for ModelConfig { source, names, engine, overrides, .. } in &config.models {
            let materials = Materials::outline(source, engine)?;
            survey.demands.push(demand(&names[0], &materials, overrides.clone())?);
            survey.files.push(materials.model);
        }
        if config.models.is_empty() {
            let overrides = config.unnamed.clone();
            survey.demands.push(Demand { name: "MODEL".into(), overrides, ..Demand::default() });
        }
        Ok(survey)
    }

    pub fn plan(&self, machine: &Machine) -> Result<Plan, PlanError> {
        Plan::new(machine, &self.demands)
    }
}

/// Asks llama.cpp, in a child process: a bad header can make it abort.
pub fn demand(name: &str, materials: &Materials, overrides: Overrides) -> Result<Demand, Error> {
    let model = &materials.model.parts[0];
    let question = Measurement::Footprints {
        model: materials.header().into(),
        engine: materials.engine.clone(),
        context: overrides.context.map(usize::from),
    };
    let shown = if materials.model.is_outline() { name.into() } else { model.clone() };
    let failed = |reason, permanent| Error::Load { model: shown, reason, permanent };
    match numaserve_bench::answer::<Vec<Footprint>>(&ThisThread, &question) {
        Ok(Ok(mut footprints)) => {
            for footprint in &mut footprints {
                footprint.prompt_cache = overrides.prompt_cache_bytes.unwrap_or(footprint.prompt_cache);
                footprint.weights += materials.unfetched_bytes;
            }
            Ok(Demand { name: name.into(), footprints, file_bytes: materials.bytes(), overrides })
        }
        Ok(Err(reason)) => Err(failed(reason, true)),
        Err(error) => Err(failed(format!("sizing it failed: {error}"), false)),
    }
}
