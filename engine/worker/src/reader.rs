//! A worker without weights. It checks and counts the requests of a model that is not loaded.

use std::sync::Arc;

use numaserve_chat::{ChatFormat, PromptReader};
use numaserve_llama::{Extent, Projector, Split};
use numaserve_protocol::{EngineSpec, KernelChoice, Loaded, WorkerSpec};

use crate::api::{self, Prepare};
use crate::cache::{Catalog, Identity};
use crate::external::prepare_for_runtime;
use crate::models::Models;
use crate::prepare::{Preparer, Vision};
use crate::start::{StartError, loaded, report};

pub(crate) fn serve(spec: &WorkerSpec) -> Result<(), StartError> {
    let engine = EngineSpec {
        kernels: KernelChoice::Off,
        speculation: None,
        with_heads: false,
        draft_model: None,
        ..spec.engine.clone()
    };
    let models = Models::open(&spec.header, &engine, Extent::Outline, &Split::default(), &mut |_| {})?;
    let format = ChatFormat::new(&models.main, &spec.chat).map_err(StartError::Chat)?;
    let sees =
        matches!(models.with_projector(|path| Projector::bytes(path, engine.least_batch()))?, Some(Ok(_)));
    let vision = sees.then_some(Vision::Presumed).ok_or("this model has no `projector` that fits it");
    let reader = PromptReader::new(Arc::clone(&models.main), format, spec.context);
    let loaded = Loaded { sees, ..loaded(spec, &reader) };
    let catalog = Catalog::new(Identity::named(""), None).map_err(StartError::Cache)?;
    let preparer = Preparer::new(reader, catalog, spec.defaults.clone(), vision);
    let prepare: Prepare = if engine.runtime.is_some() { prepare_for_runtime } else { Preparer::prepare };
    let _jobs = api::start(&spec.socket, preparer, prepare, Box::new(|| 0), Default::default())
        .map_err(StartError::Socket)?;
    report(&Ok(loaded));
    loop {
        std::thread::park();
    }
}
