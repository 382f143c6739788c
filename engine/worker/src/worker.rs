//! A worker process from start to end.

use std::fs::File;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use numaserve_chat::{ChatFormat, PromptReader};
use numaserve_kernels::Kernels;
use numaserve_llama::{ContextSettings, Encoder, Extent, Purpose};
use numaserve_protocol::{Loaded, StartFailure, WorkerSpec};

use crate::cache::{Catalog, Identity, PromptCache};
use crate::generate::Generator;
use crate::models::Models;
use crate::prepare::Preparer;
use crate::sequence::Sequence;
use crate::start::{StartError, context_settings, report};
use crate::{api, encode, external};

/// Loads the model, prints a [`numaserve_protocol::StartReport`], and serves until the process is killed.
pub fn run_worker(spec: &WorkerSpec) -> ExitCode {
    // After a panic on any thread the supervisor must see an exit, not a worker that half works.
    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print_panic(panic);
        std::process::abort();
    }));
    let served =
        spec.engine.runtime.as_ref().map_or_else(|| serve(spec), |runtime| external::serve(spec, runtime));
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

    // Before the context pins this thread, or the new ones would inherit its single CPU.
    let catalog = files.and_then(|files| {
        Catalog::new(
            files.with_settings(model, context, spec.engine.kv_cache),
            spec.prompt_cache.disk.as_ref().filter(|_| model.purpose() == Purpose::Generate),
        )
    });
    let catalog = Arc::new(catalog.map_err(StartError::Cache)?);
    let format = Arc::new(ChatFormat::new(model, &spec.chat).map_err(StartError::Chat)?);
    let projector = models.projector()?;
    let unfit_projector =
        projector.as_ref().and_then(|opened| opened.as_ref().err()).map(ToString::to_string);
    let projector = projector.and_then(Result::ok).map(Arc::new);
    let reader = PromptReader::new(Arc::clone(model), Arc::clone(&format), context);
    let for_reading = projector.clone().ok_or("this model has no `projector` that fits it");
    let preparer = Preparer::new(reader, Arc::clone(&catalog), spec.defaults, for_reading);
    let steps = Box::new(numaserve_llama::steps_computed);
    let jobs = api::start(&spec.socket, preparer, Preparer::prepare, steps).map_err(StartError::Socket)?;

    let (settings, kernels) =
        (context_settings(context, &spec.threads), model.kernels().map_or("off", Kernels::name).into());
    if model.purpose() != Purpose::Generate {
        let mut encoder =
            Encoder::new(model, settings).map_err(|error| StartError::Context(context, error))?;
        encoder.encode(&[0], 1, &AtomicBool::new(false)).map_err(StartError::FirstToken)?;
        report(&Ok(Loaded {
            kernels,
            streaming: None,
            context,
            batch_tokens: context,
            tool_mode: "none".into(),
            reasons: false,
            sees: false,
            unfit_projector,
        }));
        jobs.serve(|job, running| encode::run(&mut encoder, &job, running));
        return Ok(());
    }
    let batch_tokens = spec.batch_tokens;
    let (mut state, drafting) = models.contexts(ContextSettings { batch_tokens, ..settings })?;
    let streaming = state.choose_streaming().map_err(StartError::FirstToken)?;
    let cache = PromptCache::new(catalog, spec.prompt_cache.memory_bytes);
    let mut sequence = Sequence::new(model, state, cache).map_err(StartError::FirstToken)?;
    if let Some(drafting) = drafting {
        sequence =
            sequence.speculating(drafting, spec.engine.most_drafted()).map_err(StartError::FirstToken)?;
    }
    let mut generator = Generator::new(model, &format, sequence, context);
    let sees = projector.is_some();
    generator.projector = projector;
    report(&Ok(Loaded {
        kernels,
        streaming: streaming.map(|streaming| streaming.name().into()),
        context,
        batch_tokens,
        tool_mode: format.tool_mode().into(),
        reasons: format.reasons(),
        sees,
        unfit_projector,
    }));
    jobs.serve(|job, running| generator.run(&job, running));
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
    let models = Models::open(&spec.model_files[0], &spec.engine, Extent::Whole, &mut |share| {
        if share >= next_drop {
            drop_page_cache();
            next_drop = share + SHARE_BETWEEN_DROPS;
        }
    });
    drop_page_cache();
    models
}
