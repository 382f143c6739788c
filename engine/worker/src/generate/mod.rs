//! One request, from its prompt's tokens to its last chunk.

mod answer;
mod logprobs;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use numaserve_llama::{Context, DecodeError, Model, Projector};
use numaserve_protocol::{
    Chunk, CompletionDetails, ErrorDetail, Generation, Prompt, PromptDetails, Timings, TokenizedPrompt, Usage,
};
use tokio::sync::mpsc::UnboundedSender;

use crate::chat::ChatFormat;
use crate::grammar::Vocabulary;
use crate::sampler::{Sampler, SamplerDefaults};
use crate::{Sequence, image_file};
use answer::{Answer, Reading};

pub(crate) struct Job {
    pub request: Generation,
    pub prompt: TokenizedPrompt,
    /// Dropped before `output`, so the worker is free by the time that the stream ends.
    pub cancel: Arc<AtomicBool>,
    /// Bounded by the context: there is at most a chunk for each token.
    pub output: UnboundedSender<Chunk>,
}

impl Job {
    pub(crate) fn send(&self, chunk: Chunk) {
        if self.output.send(chunk).is_err() {
            self.cancel.store(true, Ordering::Relaxed);
        }
    }
}

enum Failure {
    Cancelled,
    Error(ErrorDetail),
}

impl From<DecodeError> for Failure {
    fn from(error: DecodeError) -> Self {
        match error {
            DecodeError::Cancelled => Self::Cancelled,
            error => Self::Error(ErrorDetail::server(error.to_string())),
        }
    }
}

impl From<ErrorDetail> for Failure {
    fn from(error: ErrorDetail) -> Self {
        Self::Error(error)
    }
}

pub(crate) struct Generator<'model> {
    model: &'model Model,
    format: &'model ChatFormat,
    vocabulary: Vocabulary<'model>,
    sequence: Sequence<'model>,
    defaults: SamplerDefaults,
    context: usize,
    pub projector: Option<Arc<Projector>>,
}

impl<'model> Generator<'model> {
    pub(crate) fn new(
        model: &'model Model,
        format: &'model ChatFormat,
        sequence: Sequence<'model>,
        context: usize,
    ) -> Self {
        let (vocabulary, defaults) = (Vocabulary::of(model), SamplerDefaults::of(model));
        Self { model, format, vocabulary, sequence, defaults, context, projector: None }
    }

    pub(crate) fn run(&mut self, job: Job) {
        if let Err(Failure::Error(error)) = self.generate(&job) {
            job.send(Chunk { error: Some(error), ..Chunk::default() });
        }
        job.send(Chunk { cache: Some(self.sequence.cache_report()), ..Chunk::default() });
    }

    fn generate(&mut self, job: &Job) -> Result<(), Failure> {
        let (Job { request, cancel, .. }, prompt) = (job, &job.prompt.tokens);
        let syntax = match &request.prompt {
            Prompt::Chat(messages) => Some(self.format.syntax(messages, &request.chat)?),
            _ => None,
        };
        let markers =
            syntax.as_ref().map_or_else(Vec::new, |syntax| self.vocabulary.controls_in(&syntax.markup));
        let reading = Reading {
            model: self.model,
            vocabulary: &self.vocabulary,
            syntax: syntax.as_ref(),
            markers: &markers,
        };
        let started = Instant::now();
        self.sequence.take_drafted();
        let limit = request.most_output(&job.prompt, self.context);

        let (mut first_prefill, mut generated, mut reasoning_tokens, mut invalid_calls) =
            (None::<(usize, Duration)>, 0, 0, 0);
        for index in 0..request.choices() {
            // After the first answer this goes back to the end of the prompt, which it has just computed.
            let (cached_tokens, logits) = if request.images.files.is_empty() {
                self.sequence.prefill(&job.prompt, &request.cache_scope, cancel)?
            } else {
                let show = |context: &mut Context, index: usize| -> Result<(), Failure> {
                    let projector = self.projector.as_ref().expect("the prompt was read with one");
                    let image = image_file::decode(index, &request.images.files[index])?;
                    let sides = projector.fitted(image.dimensions().into()).map_err(DecodeError::from)?;
                    Ok(context.decode_image(projector, sides, &image_file::scaled(image, sides), cancel)?)
                };
                (0, self.sequence.prefill_with_images(prompt, cancel, show)?)
            };
            first_prefill.get_or_insert((cached_tokens, started.elapsed()));
            let mut answer = Answer::new(
                reading,
                request,
                Sampler::new(&request.sampling, &self.defaults, prompt, index),
                index,
            );
            let draw = |answer: &mut Answer, logits: &mut [f32]| -> Result<_, Failure> {
                let (token, choice) = answer.next(logits, limit)?;
                if let Some(choice) = choice {
                    job.send(Chunk { choices: vec![choice], ..Chunk::default() });
                }
                Ok(token)
            };
            let mut next = draw(&mut answer, logits)?;
            while let Some(token) = next {
                let left = limit - answer.tokens;
                next = self.sequence.advance(token, left, cancel, |logits| draw(&mut answer, logits))?;
            }
            generated += answer.tokens;
            reasoning_tokens += answer.reasoning_tokens;
            invalid_calls += answer.invalid_calls;
        }

        let (cached_tokens, prefill_time) = first_prefill.unwrap_or_default();
        let usage = Usage {
            prompt_tokens: prompt.len(),
            completion_tokens: generated,
            total_tokens: prompt.len() + generated,
            prompt_tokens_details: PromptDetails { cached_tokens },
            completion_tokens_details: CompletionDetails { reasoning_tokens },
        };
        let drafted = self.sequence.take_drafted();
        let timings = Timings {
            prompt_n: prompt.len() - cached_tokens,
            prompt_ms: prefill_time.as_secs_f64() * 1e3,
            predicted_n: generated,
            predicted_ms: (started.elapsed() - prefill_time).as_secs_f64() * 1e3,
            draft_n: drafted.map(|drafted| drafted.checked),
            draft_n_accepted: drafted.map(|drafted| drafted.accepted),
        };
        job.send(Chunk {
            usage: Some(usage),
            timings: Some(timings),
            invalid_calls: Some(invalid_calls),
            ..Chunk::default()
        });
        self.sequence.finish();
        Ok(())
    }
}
