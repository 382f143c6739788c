//! A worker process from start to end.

use std::fs::File;
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use numaserve_kernels::Kernels;
use numaserve_llama::{ContextSettings, DecodeError, Encoder, Extent, LlamaError, Purpose};
use numaserve_protocol::{KernelChoice, Loaded, StartFailure, StartReport, Threads, WorkerSpec};

use crate::chat::ChatFormat;
use crate::generate::Generator;
use crate::prompt::PromptReader;
use crate::{Catalog, Identity, Models, PromptCache, Sequence, api, encode, external};

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("this CPU lacks AVX2, FMA or F16C, which numaserve needs")]
    OldCpu,
    #[error("{0}")]
    Load(LlamaError),
    #[error("cannot set up a context of {0} tokens ({1}); try a smaller --context")]
    Context(usize, LlamaError),
    #[error("the model cannot be computed: {0}")]
    FirstToken(DecodeError),
    #[error("cannot listen on the worker's socket ({0}); set TMPDIR to a short, writable path")]
    Socket(std::io::Error),
    #[error("{0}")]
    Chat(String),
    #[error("its `projector` cannot be used: {0}; name another, or set `projector = \"none\"`")]
    Projector(LlamaError),
    #[error("it gives embeddings or ranks, {0}")]
    Encoder(&'static str),
    #[error("speculation cannot start, because {0}")]
    Draft(String),
    #[error("{0}")]
    Runtime(String),
    #[error("cannot set up the prompt cache: {0}")]
    Cache(std::io::Error),
}

/// Loads the model, prints a [`StartReport`], and serves until the process is killed.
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
        let reason = error.to_string();
        // llama.cpp's errors are only text.
        let permanent =
            !matches!(error, StartError::Socket(_) | StartError::Cache(_)) && !reason.contains("alloc");
        report(&Err(StartFailure { reason, permanent }));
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
    let projector = models.projector()?.map(Arc::new);
    let mut reader = PromptReader::new(Arc::clone(model), Arc::clone(&format), context);
    reader.projector.clone_from(&projector);
    let (jobs, next_job) = mpsc::channel();
    let steps = Box::new(numaserve_llama::steps_computed);
    api::start(&spec.socket, reader, Arc::clone(&catalog), steps, jobs).map_err(StartError::Socket)?;

    let (settings, kernels) =
        (context_settings(context, &spec.threads), model.kernels().map_or("off", Kernels::name).into());
    if model.purpose() != Purpose::Generate {
        let mut encoder =
            Encoder::new(model, settings).map_err(|error| StartError::Context(context, error))?;
        encoder.encode(&[0], 1, &AtomicBool::new(false)).map_err(StartError::FirstToken)?;
        report(&Ok(Loaded { kernels, context, tool_mode: "none".into(), reasons: false, sees: false }));
        next_job.into_iter().for_each(|job| encode::run(&mut encoder, job));
        return Ok(());
    }
    let (state, drafting) = models.contexts(settings)?;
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
        context,
        tool_mode: format.tool_mode().into(),
        reasons: format.reasons(),
        sees,
    }));
    next_job.into_iter().for_each(|job| generator.run(job));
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

pub(crate) fn context_settings(tokens: usize, threads: &Threads) -> ContextSettings {
    let decode_cpus = Some(threads.decode.clone());
    ContextSettings {
        decode_cpus,
        are_pinned: !threads.are_loose,
        ..ContextSettings::new(tokens, threads.prefill.clone())
    }
}

/// The name of the kernels that `auto` takes on this CPU.
pub fn fastest_kernels() -> Option<&'static str> {
    Kernels::available().first().map(|kernels| kernels.name())
}

pub(crate) fn choose_kernels(choice: KernelChoice) -> Result<Option<Kernels>, StartError> {
    let available = Kernels::available();
    let (Some(&fastest), Some(&avx2)) = (available.first(), available.last()) else {
        return Err(StartError::OldCpu);
    };
    Ok(match choice {
        KernelChoice::Auto => Some(fastest),
        KernelChoice::Avx2 => Some(avx2),
        KernelChoice::Off => None,
    })
}

pub(crate) fn report(report: &StartReport) {
    println!("{}", serde_json::json!(report));
}
