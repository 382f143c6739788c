//! A context set up as a worker's would be, and random tokens to give it.

use numaserve_llama::{Context, ContextSettings, Model, Token};
use numaserve_protocol::measure::Subject;

use super::MeasureError;
use crate::start::context_settings;

/// Tokens, and how many of them need logits.
pub(super) type Batch<'a> = (&'a [Token], usize);

/// The context is empty, and has room for the tokens.
pub(super) fn context_and_tokens<'model>(
    model: &'model Model,
    subject: &Subject,
    length: usize,
) -> Result<(Context<'model>, Vec<Token>), MeasureError> {
    let settings =
        ContextSettings { batch_tokens: subject.batch_tokens, ..context_settings(length, &subject.threads) };
    let mut context = Context::new(model, &settings)?;
    context.choose_streaming()?;
    let size = Token::try_from(model.vocabulary_size()).expect("a vocabulary's ids are tokens");
    let mut random = fastrand::Rng::with_seed(0);
    let tokens: Vec<Token> = (0..length).map(|_| random.i32(0..size)).collect();
    // The first batch pays for the first touch of every buffer.
    context.decode(&tokens[..length.min(subject.batch_tokens)], 1, &false.into())?;
    context.clear();
    Ok((context, tokens))
}

/// As in service, only the prompt's last token has logits, which spares most of the last layer.
pub(super) fn prompt_batches(prompt: &[Token], batch_tokens: usize) -> Vec<Batch<'_>> {
    let mut batches: Vec<Batch> = prompt.chunks(batch_tokens).map(|batch| (batch, 0)).collect();
    batches.last_mut().into_iter().for_each(|(_, outputs)| *outputs = 1);
    batches
}
