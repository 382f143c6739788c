//! The work in a prefill and in the tokens decoded after it, and where their time goes.

use std::sync::atomic::AtomicBool;

use numaserve_llama::{BATCH_TOKENS, Context, DecodeError, Model, Token};
use numaserve_protocol::measure::{Cost, Costs, Subject};

use super::MeasureError;
use crate::start::{choose_kernels, context_settings};

/// Tokens, and how many of them need logits.
type Batch<'a> = (&'a [Token], usize);

pub(super) fn costs(
    subject: &Subject,
    depths: &[usize],
    decoded_tokens: usize,
) -> Result<Vec<Costs>, MeasureError> {
    let model = Model::load(&subject.model, choose_kernels(subject.kernels)?)?;
    let length = depths.iter().max().unwrap_or(&0) + decoded_tokens;
    let mut context = Context::new(&model, &context_settings(length, &subject.threads))?;
    let size = Token::try_from(model.vocabulary_size()).expect("a vocabulary's ids are tokens");
    let mut random = fastrand::Rng::with_seed(0);
    let tokens: Vec<Token> = (0..length).map(|_| random.i32(0..size)).collect();

    // The first batch pays for the first touch of every buffer.
    mean_cost(&mut context, &[(&tokens[..length.min(BATCH_TOKENS)], 1)])?;
    let at_depth = |&depth: &usize| {
        context.clear();
        // As in service, only the prompt's last token has logits, which spares most of the last layer.
        let mut prompt: Vec<Batch> = tokens[..depth].chunks(BATCH_TOKENS).map(|batch| (batch, 0)).collect();
        prompt.last_mut().into_iter().for_each(|(_, outputs)| *outputs = 1);
        let answer: Vec<Batch> =
            tokens[depth..][..decoded_tokens].chunks(1).map(|token| (token, 1)).collect();
        Ok(Costs { prefill: mean_cost(&mut context, &prompt)?, decode: mean_cost(&mut context, &answer)? })
    };
    depths.iter().map(at_depth).collect()
}

fn mean_cost(context: &mut Context, batches: &[Batch]) -> Result<Cost, DecodeError> {
    let tokens = batches.iter().map(|(batch, _)| batch.len()).sum::<usize>() as f64;
    let (mut cost, never) = (Cost::default(), AtomicBool::new(false));
    for &(batch, outputs) in batches {
        // A profile holds the work of its last batch alone.
        let (times, work) = context.profile(|context| context.decode(batch, outputs, &never).map(drop))?;
        cost.weight_bytes += work.weight_bytes as f64 / tokens;
        cost.cache_bytes += work.cache_bytes as f64 / tokens;
        cost.integer_multiply_adds += work.integer_multiply_adds as f64 / tokens;
        for (operator, time) in times {
            *cost.seconds_by_operator.entry(operator).or_default() += time.as_secs_f64() / tokens;
        }
    }
    Ok(cost)
}
