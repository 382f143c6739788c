//! The work in a prefill and in the tokens decoded after it, and where their time goes.

use std::sync::atomic::AtomicBool;

use numaserve_llama::{Context, DecodeError, Model};
use numaserve_protocol::measure::{Cost, Costs, Subject};

use super::MeasureError;
use super::dummy::{Batch, context_and_tokens, prompt_batches};
use crate::start::choose_kernels;

pub(super) fn costs(
    subject: &Subject,
    depths: &[usize],
    decoded_tokens: usize,
) -> Result<Vec<Costs>, MeasureError> {
    let model = Model::load(&subject.model, choose_kernels(subject.kernels)?)?;
    let length = depths.iter().max().unwrap_or(&0) + decoded_tokens;
    let (mut context, tokens) = context_and_tokens(&model, subject, length)?;
    let at_depth = |&depth: &usize| {
        context.clear();
        let prompt = prompt_batches(&tokens[..depth], subject.batch_tokens);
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
