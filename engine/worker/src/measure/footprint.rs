//! What a worker would take in memory, from a model's header.

use std::path::Path;
use std::sync::Arc;

use numaserve_chat::{ChatFormat, KEPT_SYNTAX_BYTES, PromptReader};
use numaserve_llama::{ContextSettings, Encoder, Extent, MemoryUse, Projector, Purpose, Split};
use numaserve_protocol::measure::{Footprint, LargerBatch};
use numaserve_protocol::{
    BLOCK_TOKENS, ChatSpec, EngineSpec, IMAGE_DECODING_BYTES, KernelChoice, Speculation,
};

use super::MeasureError;
use crate::cache::{Catalog, Identity};
use crate::external;
use crate::models::Models;
use crate::prepare::Preparer;
use crate::speculation::{DraftingModel, SHELVED_CONTEXTS};
use crate::start::StartError;

/// A context that nobody chose is at least this long, or as long as the model's own.
const SHORTEST_CONTEXT: usize = 4096;
/// An encoder's buffers grow with the square of its context, so one that nobody chose is at most this long.
const LONGEST_ENCODER_CONTEXT: usize = 2048;
/// An expert sees a small part of a batch, and so repays the reading of its weights better in a large one.
const BATCH_FOR_EXPERTS: usize = 2048;
/// Our operators' rounded copies of their inputs take at most one part in this many of llama.cpp's buffers.
const WORKSPACE_PART: u64 = 5;
/// Code that has not run yet, graphs and their plans, attention's partial results, and each thread's scratch.
const LATER_BYTES: u64 = 28 << 20;
/// A token in the list by spelling that a grammar makes.
const BYTES_PER_SPELLING: u64 = 56;
/// A cell's record in the cache, and the token as text, as JSON and in the tokenizer.
const BYTES_PER_TOKEN: u64 = 512;

pub(super) fn footprints(
    path: &Path,
    engine: &EngineSpec,
    context: Option<usize>,
) -> Result<Vec<Footprint>, MeasureError> {
    let kernels = match engine.kernels {
        _ if engine.runtime.is_some() => KernelChoice::Off,
        // AMX changes no size, so it need not be tried.
        KernelChoice::Auto => KernelChoice::WithoutAmx,
        other => other,
    };
    let engine = &EngineSpec { kernels, ..engine.clone() };
    let models = &Models::open(path, engine, Extent::Outline, &Split::default(), &mut |_| {})?;
    let (model, least_batch) = (&models.main, engine.least_batch());
    let (trained, generates) = (model.trained_context(), model.purpose() == Purpose::Generate);
    let contexts: Vec<_> = match context {
        Some(context) if context > trained => return Err(MeasureError::BeyondTraining(trained)),
        Some(context) => vec![context],
        None if !generates => vec![trained.min(LONGEST_ENCODER_CONTEXT)],
        None => {
            let doubling = std::iter::successors(Some(SHORTEST_CONTEXT), |context| context.checked_mul(2));
            doubling.take_while(|&context| context < trained).chain([trained]).collect()
        }
    };
    let resident = {
        // With these, this process holds all that a worker does but its buffers.
        let format = ChatFormat::new(model, &ChatSpec::default()).map_err(StartError::Chat)?;
        let reader = PromptReader::new(Arc::clone(model), format, trained);
        let catalog = Catalog::new(Identity::named(""), None).map_err(StartError::Cache)?;
        let _preparer = Preparer::new(reader, catalog, Default::default(), Err("it is only measured"));
        let settings = outline_settings(contexts[0].min(SHORTEST_CONTEXT), least_batch);
        let _contexts = generates.then(|| models.contexts(settings)).transpose()?;
        procfs::process::Process::myself()?.status()?.vmrss.unwrap_or(0) << 10
    };

    let checkpoint = if generates { checkpoint_bytes(models, least_batch)? } else { 0 };
    let images = models
        .with_projector(|path| Projector::bytes(path, least_batch))?
        .and_then(Result::ok)
        .map_or(0, |bytes| bytes + IMAGE_DECODING_BYTES);
    let (processes, checkpoints) = match engine.runtime {
        Some(_) => (2, external::CHECKPOINTS),
        // A draft takes a copy of a recurrent state, or logs of its updates that are smaller.
        None => (
            1,
            u64::from(
                engine.speculation.is_some()
                    && (model.is_recurrent() || engine.speculation != Some(Speculation::Auto)),
            ),
        ),
    };
    let footprint = |context, batch_tokens: usize| {
        let MemoryUse { weights, packed, state, compute, .. } = memory_use(models, context, batch_tokens)?;
        // llama.cpp keeps room for an encoder's logits too.
        let rows = if generates { engine.most_drafted() } else { context };
        let outputs = (rows * (model.vocabulary_size() + model.output_width()) * size_of::<f32>()) as u64;
        // Prediction heads read a batch's hidden states, of which llama.cpp holds one copy and we two.
        let hidden_rows = if engine.uses_heads() { 3 * batch_tokens } else { 0 };
        let hidden = (hidden_rows * model.output_width() * size_of::<f32>()) as u64;
        let own = LATER_BYTES
            + if generates { KEPT_SYNTAX_BYTES as u64 } else { 0 }
            + BYTES_PER_SPELLING * model.vocabulary_size() as u64
            + BYTES_PER_TOKEN * context as u64;
        Ok::<_, MeasureError>(Footprint {
            context,
            batch_tokens: if generates { batch_tokens } else { context },
            with_heads: engine.with_heads,
            larger_batch: None,
            weights,
            packed_weights: packed,
            declined_weights: if kernels == KernelChoice::Off { 0 } else { model.declined_bytes() },
            state,
            compute: compute
                + compute / WORKSPACE_PART
                + outputs
                + hidden
                + images
                + checkpoints * checkpoint.min(state),
            prompt_cache: least_cache(checkpoint.min(state), state / context as u64),
            process: processes * resident + own,
            reader: resident + own + images.min(IMAGE_DECODING_BYTES / 2),
            is_encoder: !generates,
        })
    };
    // Without our kernels a cancel, or a sign of life, waits for the end of an operator.
    let may_grow =
        generates && engine.batch_tokens.is_none() && kernels != KernelChoice::Off && model.has_experts();
    let with_choice = |context: usize| {
        let tokens = BATCH_FOR_EXPERTS.min(context);
        let larger = (may_grow && tokens > least_batch).then(|| footprint(context, tokens)).transpose()?;
        let larger_batch =
            larger.map(|Footprint { state, compute, .. }| LargerBatch { tokens, state, compute });
        Ok(Footprint { larger_batch, ..footprint(context, least_batch)? })
    };
    contexts.into_iter().map(with_choice).collect()
}

/// A checkpoint, with its last rows and its cells' records, and a block on its way from the disk.
fn least_cache(checkpoint: u64, bytes_per_token: u64) -> u64 {
    if checkpoint == 0 { 0 } else { checkpoint + 2 * BLOCK_TOKENS as u64 * bytes_per_token + (1 << 20) }
}

fn outline_settings(tokens: usize, batch_tokens: usize) -> ContextSettings {
    // Its one thread never runs, and so is never pinned.
    ContextSettings { batch_tokens, ..ContextSettings::new(tokens, vec![0]) }
}

fn memory_use(models: &Models, tokens: usize, batch_tokens: usize) -> Result<MemoryUse, MeasureError> {
    if models.main.purpose() != Purpose::Generate {
        return Ok(Encoder::new(&models.main, outline_settings(tokens, batch_tokens))?.memory_use()?);
    }
    let (context, drafting) = models.contexts(outline_settings(tokens, batch_tokens))?;
    let main = context.memory_use()?;
    // One more is saved before the oldest leaves the shelf.
    let (draft, shelved) = match drafting.and_then(|drafting| drafting.model) {
        None => return Ok(main),
        Some(DraftingModel::Small(_, context)) => (context.memory_use()?, 0),
        Some(DraftingModel::Heads(heads)) => {
            (heads.memory_use()?, if heads.borrow_memory { 0 } else { SHELVED_CONTEXTS + 1 })
        }
    };
    Ok(MemoryUse {
        weights: main.weights + if models.draft.is_some() { draft.weights } else { 0 },
        packed: main.packed + if models.draft.is_some() { draft.packed } else { 0 },
        state: main.state + draft.state,
        compute: main.compute + draft.compute + shelved * draft.state,
        ..main
    })
}

/// The state that cannot be rewound is the part that does not grow with the context.
fn checkpoint_bytes(models: &Models, batch_tokens: usize) -> Result<u64, MeasureError> {
    let model = &models.main;
    if !model.is_recurrent() && model.sliding_window().is_none() {
        return Ok(0);
    }
    let past_window = (2 * model.sliding_window().unwrap_or(0)).max(SHORTEST_CONTEXT).next_power_of_two();
    let [short, long] =
        [past_window, 2 * past_window].map(|context| memory_use(models, context, batch_tokens));
    Ok((2 * short?.state).saturating_sub(long?.state))
}
