//! A worker process from start to end.

use std::fs::File;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use numaserve_chat::{ChatFormat, PromptReader};
use numaserve_kernels::Streaming;
use numaserve_llama::{ContextSettings, Encoder, Extent, NodeShare, Projector, Purpose, Split};
use numaserve_protocol::{Loaded, Share, StartFailure, WorkerSpec};

use crate::cache::{Catalog, Identity, PromptCache};
use crate::generate::Generator;
use crate::lending::Lending;
use crate::models::Models;
use crate::prepare::{Preparer, Vision};
use crate::sequence::Sequence;
use crate::start::{StartError, context_settings, loaded, report};
use crate::{api, encode, external, reader};

/// Loads the model, prints a [`numaserve_protocol::StartReport`], and serves until the process is killed.
pub fn run_worker(spec: &WorkerSpec) -> ExitCode {
    // After a panic on any thread the supervisor must see an exit, not a worker that half works.
    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print_panic(panic);
        std::process::abort();
    }));
    let served = match &spec.engine.runtime {
        _ if spec.is_reader => reader::serve(spec),
        Some(runtime) => external::serve(spec, runtime),
        None => serve(spec),
    };
    if let Err(error) = served {
        report(&Err(StartFailure { reason: error.to_string(), permanent: error.is_permanent() }));
    }
    ExitCode::FAILURE
}

fn serve(spec: &WorkerSpec) -> Result<(), StartError> {
    // Before the load, which may have to leave none of the files' pages in memory.
    let files = Identity::of_files(&spec.model_files);
    let models = load(spec)?;
    let (model, context) = (&models.main, spec.context);
    let generates = model.purpose() == Purpose::Generate;

    // The catalog and the API start threads. After the context has pinned this one, they would inherit its one CPU.
    let identity = files.map_err(StartError::Cache)?.with_settings(model, context, spec.engine.kv_cache);
    let identity = identity.with_adapter(spec.engine.adapter.as_ref()).map_err(StartError::Cache)?;
    let disk = spec.prompt_cache.disk.as_ref().filter(|_| generates);
    let catalog = Catalog::new(identity, disk).map_err(StartError::Cache)?;
    let format = ChatFormat::new(model, &spec.chat).map_err(StartError::Chat)?;
    let projector =
        models.with_projector(|path| Projector::load(path, Arc::clone(model), spec.engine.least_batch()))?;
    let unfit = projector.iter().filter_map(|opened| opened.as_ref().err());
    let warnings: Vec<_> = unfit
        .map(|error| format!("sees no images, for the projector beside its model failed: {error}"))
        .collect();
    let vision = match projector.and_then(Result::ok) {
        Some(projector) => {
            let identity = Identity::of_files(spec.engine.projector.as_slice()).map_err(StartError::Cache)?;
            Ok(Vision::Projected {
                projector,
                identity: identity.with(&format!("batch {}", spec.engine.least_batch())),
            })
        }
        None => Err("this model has no `projector` that fits it"),
    };
    let reader = PromptReader::new(Arc::clone(model), format, context);
    let mut loaded = Loaded { sees: vision.is_ok(), ..loaded(spec, &reader) };
    loaded.warnings.extend(warnings);
    let preparer = Preparer::new(reader, catalog, spec.defaults.clone(), vision);
    let steps = Box::new(numaserve_llama::steps_computed);
    let lending = Lending::default();
    let jobs = api::start(&spec.socket, Arc::clone(&preparer), Preparer::prepare, steps, lending.clone())
        .map_err(StartError::Socket)?;

    let settings = context_settings(context, &spec.threads);
    if !generates {
        let mut encoder =
            Encoder::new(model, settings).map_err(|error| StartError::Context(context, error))?;
        encoder.encode(&[0], 1, &AtomicBool::new(false)).map_err(StartError::FirstToken)?;
        report(&Ok(Loaded { batch_tokens: context, ..loaded }));
        jobs.serve(|job, running| encode::run(&mut encoder, &job, running));
        return Ok(());
    }
    let (mut state, drafting) =
        models.contexts(ContextSettings { batch_tokens: spec.batch_tokens, ..settings.clone() })?;
    let known = Streaming::ALL.into_iter().find(|way| spec.streaming.as_deref() == Some(way.name()));
    known.into_iter().for_each(|way| state.set_streaming(way));
    let streaming = known
        .map_or_else(|| state.choose_streaming(), |way| Ok(Some(way)))
        .map_err(StartError::FirstToken)?;
    if let Some((place, arithmetic)) = spec.lending.as_ref().zip(model.kernels().zip(streaming))
        && let Err(error) = lending.start((model, &mut state), arithmetic, &settings, place)
    {
        loaded.warnings.push(format!("cannot lend its cores to other replicas: {error}"));
    }
    let cache = PromptCache::new(Arc::clone(&preparer.catalog), spec.prompt_cache.memory_bytes);
    let mut sequence = Sequence::new(model, state, cache).map_err(StartError::FirstToken)?;
    if let Some(drafting) = drafting {
        loaded.speculation = drafting.sources();
        sequence =
            sequence.speculating(drafting, spec.engine.most_drafted()).map_err(StartError::FirstToken)?;
    }
    let mut generator = Generator::new(&preparer, sequence);
    report(&Ok(Loaded { streaming: streaming.map(|streaming| streaming.name().into()), ..loaded }));
    jobs.serve(|job, running| lending.pausing(|| generator.run(&job, running)));
    Ok(())
}

fn load(spec: &WorkerSpec) -> Result<Models<'_>, StartError> {
    /// Each drop also loses the kernel's read-ahead, so they are few.
    const SHARE_BETWEEN_DROPS: f32 = 1.0 / 32.0;
    let drop_page_cache = || {
        let paths = spec.model_files.iter().filter(|_| spec.drops_page_cache);
        for file in paths.filter_map(|path| File::open(path).ok()) {
            let _only_advice = posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
        }
    };
    let mut next_drop = 0.0;
    let share = |Share { node, cpus, bytes }| NodeShare { node, cpus, bytes };
    let split = &Split(spec.split.iter().cloned().map(share).collect());
    let models = Models::open(&spec.model_files[0], &spec.engine, Extent::Whole, split, &mut |share| {
        if share >= next_drop {
            drop_page_cache();
            next_drop = share + SHARE_BETWEEN_DROPS;
        }
    });
    drop_page_cache();
    models
}
