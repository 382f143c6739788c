//! What every way of starting a model shares: its settings, its errors and its report.

use std::sync::LazyLock;

use numaserve_chat::PromptReader;
use numaserve_kernels::{AmxDisagrees, Kernels};
use numaserve_llama::{ContextSettings, DecodeError, LlamaError, Purpose};
use numaserve_protocol::{KernelChoice, Loaded, ModelKind, StartReport, Threads, WorkerSpec};

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(
        "this CPU lacks the instructions that our kernels need: AVX2, FMA and F16C, or NEON's dot product"
    )]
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
    #[error("its `lora` cannot be used: {0}; it must be a GGUF adapter that was made for this model")]
    Adapter(LlamaError),
    #[error("it gives embeddings or ranks, {0}")]
    Encoder(&'static str),
    #[error("speculation cannot start, because {0}")]
    Draft(&'static str),
    #[error("speculation cannot start, because {0}: {1}")]
    DraftFailed(&'static str, LlamaError),
    #[error("{0}")]
    Runtime(String),
    #[error("cannot start a process: {0}")]
    Spawn(std::io::Error),
    #[error("cannot set up the prompt cache: {0}")]
    Cache(std::io::Error),
}

impl StartError {
    /// Whether another try would fail in the same way.
    pub(crate) fn is_permanent(&self) -> bool {
        match self {
            Self::Socket(_) | Self::Spawn(_) | Self::Cache(_) => false,
            Self::Load(error)
            | Self::Context(_, error)
            | Self::FirstToken(DecodeError::Failed(error))
            | Self::Projector(error)
            | Self::Adapter(error)
            | Self::DraftFailed(_, error) => !error.is_out_of_memory(),
            _ => true,
        }
    }
}

pub(crate) fn context_settings(tokens: usize, threads: &Threads) -> ContextSettings {
    let decode_cpus = Some(threads.decode.clone());
    ContextSettings {
        decode_cpus,
        are_pinned: !threads.are_loose,
        ..ContextSettings::new(tokens, threads.prefill.clone())
    }
}

/// The name of the kernels that `auto` takes on this CPU, unless AMX proves faster.
pub fn fastest_kernels() -> Option<&'static str> {
    Kernels::available().first().map(|kernels| kernels.name())
}

/// `None` without AMX.
static AMX_TRIAL: LazyLock<Option<Result<Kernels, AmxDisagrees>>> =
    LazyLock::new(|| Kernels::with_amx().map(Kernels::where_amx_wins));

pub(crate) fn choose_kernels(choice: KernelChoice) -> Result<Option<Kernels>, StartError> {
    let available = Kernels::available();
    let (Some(&fastest), Some(&baseline)) = (available.first(), available.last()) else {
        return Err(StartError::OldCpu);
    };
    Ok(match choice {
        KernelChoice::Auto => {
            Some(AMX_TRIAL.as_ref().and_then(|outcome| outcome.as_ref().ok()).copied().unwrap_or(fastest))
        }
        KernelChoice::WithoutAmx => Some(fastest),
        KernelChoice::Baseline => Some(baseline),
        KernelChoice::Off => None,
    })
}

/// What every kind of worker reports alike.
pub(crate) fn loaded(spec: &WorkerSpec, PromptReader { model, format, .. }: &PromptReader) -> Loaded {
    let generates = model.purpose() == Purpose::Generate;
    let has_tools = generates && (spec.engine.runtime.is_none() || format.tool_mode() == "native");
    Loaded {
        kernels: model.kernels().map_or("off", Kernels::name).into(),
        streaming: None,
        speculation: Vec::new(),
        context: spec.context,
        batch_tokens: spec.batch_tokens,
        tool_mode: if has_tools { format.tool_mode() } else { "none" }.into(),
        reasons: generates && format.reasons(),
        sees: false,
        fills_in: model.infill_tokens().is_some(),
        kind: match model.purpose() {
            Purpose::Generate => ModelKind::Chat,
            Purpose::Embed => ModelKind::Embedding,
            Purpose::Rerank => ModelKind::Rerank,
        },
        architecture: model.metadata(c"general.architecture").unwrap_or_default(),
        width: model.output_width(),
        file_bytes: spec.model_files.iter().filter_map(|file| Some(file.metadata().ok()?.len())).sum(),
        warnings: Vec::from_iter(model.kernels().and_then(|_| amx_warning(spec.engine.kernels))),
    }
}

fn amx_warning(choice: KernelChoice) -> Option<String> {
    let AmxDisagrees(format) = (choice == KernelChoice::Auto).then(|| AMX_TRIAL.as_ref())??.as_ref().err()?;
    Some(format!("goes without AMX, which gave other results than VNNI in {format:?}"))
}

pub(crate) fn report(report: &StartReport) {
    println!("{}", serde_json::json!(report));
}
