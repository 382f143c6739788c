//! One short text on llama.cpp's own code and on our kernels: their agreement, and their barriers.

use std::num::NonZeroUsize;
use std::sync::atomic::AtomicBool;

use numaserve_kernels::Kernels;
use numaserve_llama::{Context, ContextSettings, Model, Token};
use numaserve_protocol::measure::{Barriers, Divergence, Inspection, Subject, Vocabulary};

use super::{MeasureError, divergence};
use crate::start::{choose_kernels, context_settings};

const PASSAGE: &str = include_str!("passage.txt");
const PROMPT_TOKENS: usize = 192;
const PREFILL_OUTPUTS: NonZeroUsize = NonZeroUsize::new(64).unwrap();
const DECODED_TOKENS: usize = 24;

struct PassageRun {
    prefill_logits: Vec<f32>,
    decode_logits: Vec<f32>,
    last_token_barriers: u32,
}

pub(super) fn inspect(subject: &Subject) -> Result<Inspection, MeasureError> {
    let kernels = choose_kernels(subject.kernels)?;
    let model = Model::load(&subject.model, None)?;
    let (trained_context, vocabulary) = (model.trained_context(), vocabulary(&model));
    let reference = read_passage(&model, subject)?;
    // A node may not hold two copies.
    drop(model);
    let ours = kernels.map(|_| read_passage(&Model::load(&subject.model, kernels)?, subject)).transpose()?;
    let barriers = Barriers {
        depth: PROMPT_TOKENS + DECODED_TOKENS - 1,
        ours: ours.as_ref().unwrap_or(&reference).last_token_barriers,
        llama_cpp: reference.last_token_barriers,
    };
    Ok(Inspection {
        kernels: kernels.map_or("off", Kernels::name).into(),
        trained_context,
        divergence: ours.map(|ours| compare(&reference, &ours, vocabulary.size)),
        vocabulary,
        barriers: (subject.threads.decode.len() > 1).then_some(barriers),
    })
}

pub(super) fn vocabulary(model: &Model) -> Vocabulary {
    let tokens = || (0..).take(model.vocabulary_size());
    Vocabulary {
        size: model.vocabulary_size(),
        controls: tokens().filter(|&token| model.is_control(token)).collect(),
        endings: tokens().filter(|&token| model.ends_generation(token)).collect(),
        fragments: tokens().filter(|&token| String::from_utf8(model.piece(token, true)).is_err()).collect(),
    }
}

fn read_passage(model: &Model, subject: &Subject) -> Result<PassageRun, MeasureError> {
    let (length, never) = (PROMPT_TOKENS + DECODED_TOKENS, AtomicBool::new(false));
    let tokens: Vec<Token> = model.tokenize(PASSAGE, true, false)?.into_iter().cycle().take(length).collect();
    let mut context = Context::new(
        model,
        &ContextSettings { most_outputs: PREFILL_OUTPUTS, ..context_settings(length, &subject.threads) },
    )?;

    let prefill_logits = context.decode(&tokens[..PROMPT_TOKENS], PREFILL_OUTPUTS.get(), &never)?.to_vec();
    let (mut decode_logits, mut last_token_barriers) = (Vec::new(), 0);
    for &token in &tokens[PROMPT_TOKENS..] {
        let before = context.barriers();
        decode_logits.extend_from_slice(context.decode(&[token], 1, &never)?);
        last_token_barriers = context.barriers().wrapping_sub(before);
    }
    if !prefill_logits.iter().chain(&decode_logits).all(|logit| logit.is_finite()) {
        return Err(MeasureError::NotFinite(
            model.kernels().map_or("llama.cpp's own code", |_| "our kernels"),
        ));
    }
    Ok(PassageRun { prefill_logits, decode_logits, last_token_barriers })
}

fn compare(reference: &PassageRun, ours: &PassageRun, vocabulary: usize) -> Divergence {
    let rows = &reference.prefill_logits;
    Divergence {
        prefill: divergence(rows, &ours.prefill_logits, vocabulary),
        decode: divergence(&reference.decode_logits, &ours.decode_logits, vocabulary),
        unrelated: divergence(&rows[..rows.len() - vocabulary], &rows[vocabulary..], vocabulary),
    }
}
