//! Finds how much memory each model would take, without loading it.

use numaserve_protocol::measure::{Footprint, Measurement};

use super::model_files::ModelFiles;
use crate::config::{Config, ModelConfig, Overrides};
use crate::error::Error;
use crate::host::Machine;
use crate::host::launcher::Launcher;
use crate::plan::{Demand, Plan};

/// What each model needs, in the config's order. Of a GGUF that is still on the hub, reads only the header.
pub fn demands(config: &Config, machine: &Machine) -> Result<Vec<Demand>, Error> {
    if config.models.is_empty() {
        return Ok(vec![Demand {
            name: "MODEL".into(),
            overrides: config.unnamed.clone(),
            ..Demand::default()
        }]);
    }
    let of_model =
        |model: &ModelConfig| demand_of(model, &ModelFiles::outline(&model.source, &model.engine)?);
    let usable =
        |model: &ModelConfig| unless_unusable(model, machine, of_model(model), |demand| demand).transpose();
    config.models.iter().filter_map(usable).collect()
}

/// A file in the `models_folder` that is broken, or too large for the machine, is left out.
pub fn unless_unusable<T>(
    model: &ModelConfig,
    machine: &Machine,
    sized: Result<T, Error>,
    demand: fn(&T) -> &Demand,
) -> Result<Option<T>, Error> {
    if !model.is_optional {
        return sized.map(Some);
    }
    let fits =
        |sized: T| Ok(Plan::new(&machine.emptied(), std::slice::from_ref(demand(&sized))).map(|_| sized)?);
    Ok(sized
        .and_then(fits)
        .inspect_err(|error| tracing::warn!("`{}` is not served: {error}", model.names[0]))
        .ok())
}

pub fn demand_of(model: &ModelConfig, files: &ModelFiles) -> Result<Demand, Error> {
    Ok(Demand { keeping: model.keeping, ..demand(&model.names[0], files, model.overrides.clone())? })
}

/// Asks llama.cpp, in a child process: a bad header can make it abort.
pub fn demand(name: &str, files: &ModelFiles, overrides: Overrides) -> Result<Demand, Error> {
    let shown = if files.model.is_outline() { name.into() } else { files.model.parts[0].clone() };
    let failed = |reason, permanent| Error::Load { model: shown.clone(), reason, permanent };
    let sized = |with_heads| {
        let (engine, context) = (files.engine.choosing_heads(with_heads), overrides.context.map(usize::from));
        let question = Measurement::Footprints { model: files.header().into(), engine, context };
        let mut footprints =
            numaserve_bench::answer::<Vec<Footprint>>(&Launcher::without_binding(), &question)
                .map_err(|error| failed(format!("sizing it failed: {error}"), false))?
                .map_err(|reason| failed(reason, true))?;
        for footprint in &mut footprints {
            footprint.prompt_cache = overrides.prompt_cache_bytes.unwrap_or(footprint.prompt_cache);
            footprint.weights += files.unfetched_bytes;
        }
        Ok::<_, Error>(footprints)
    };
    let footprints = sized(false)?;
    let with_heads = if files.engine.with_heads { sized(true) } else { Ok(Vec::new()) };
    let with_heads =
        with_heads.inspect_err(|error| tracing::warn!("`{name}` goes without prediction heads: {error}"));
    Ok(Demand {
        name: name.into(),
        footprints,
        with_heads: with_heads.unwrap_or_default(),
        mailbox: None,
        file_bytes: files.bytes(),
        active_bytes: files.model.active_bytes,
        overrides,
        keeping: Default::default(),
    })
}
