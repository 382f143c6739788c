//! One request, from its prompt's tokens to its last chunk.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use numaserve_llama::{DecodeError, Model};
use numaserve_protocol::{
    Chunk, ChunkChoice, Delta, ErrorDetail, FinishReason, Generation, Prompt, PromptDetails, Timings,
    TokenizedPrompt, Usage,
};
use tokio::sync::mpsc::UnboundedSender;

use crate::Sequence;
use crate::sampler::{Sampler, SamplerDefaults};
use crate::text::TextStream;

pub(crate) struct Job {
    pub request: Generation,
    pub prompt: TokenizedPrompt,
    /// Dropped before `output`, so the worker is free by the time that the stream ends.
    pub cancel: Arc<AtomicBool>,
    /// Bounded by the context: there is at most a chunk for each token.
    pub output: UnboundedSender<Chunk>,
}

impl Job {
    fn send(&self, chunk: Chunk) {
        if self.output.send(chunk).is_err() {
            self.cancel.store(true, Ordering::Relaxed);
        }
    }

    fn chunk(&self, text: String, finish_reason: Option<FinishReason>) -> Chunk {
        let choice = match self.request.prompt {
            Prompt::Chat(_) => {
                ChunkChoice { delta: Some(Delta { content: Some(text) }), text: None, finish_reason }
            }
            Prompt::Raw(_) => ChunkChoice { delta: None, text: Some(text), finish_reason },
        };
        Chunk { choices: vec![choice], ..Chunk::default() }
    }
}

pub(crate) struct Generator<'model> {
    model: &'model Model,
    sequence: Sequence<'model>,
    defaults: SamplerDefaults,
    context: usize,
}

impl<'model> Generator<'model> {
    pub(crate) fn new(model: &'model Model, sequence: Sequence<'model>, context: usize) -> Self {
        Self { model, sequence, defaults: SamplerDefaults::of(model), context }
    }

    pub(crate) fn run(&mut self, job: Job) {
        if let Err(DecodeError::Failed(error)) = self.generate(&job) {
            job.send(Chunk { error: Some(ErrorDetail::server(error.to_string())), ..Chunk::default() });
        }
        job.send(Chunk { cache: Some(self.sequence.cache_report()), ..Chunk::default() });
    }

    fn generate(&mut self, job: &Job) -> Result<(), DecodeError> {
        let (Job { request, cancel, .. }, prompt) = (job, &job.prompt.tokens);
        let limit = request.most_output(&job.prompt, self.context);
        let mut sampler = Sampler::new(&request.sampling, &self.defaults, prompt);
        let mut text = TextStream::new(&request.stop);

        let started = Instant::now();
        let (cached_tokens, mut logits) = self.sequence.prefill(&job.prompt, &request.cache_scope, cancel)?;
        let prefilled = Instant::now();
        let mut generated = 0;
        let last_chunk = loop {
            let token = sampler.next(logits);
            generated += 1;
            let ended = self.model.ends_generation(token);
            let piece = if ended { Vec::new() } else { self.model.piece(token, false) };
            let released = text.push(&piece, ended || generated >= limit);
            if ended || released.stopped {
                break job.chunk(released.text, Some(FinishReason::Stop));
            } else if generated >= limit {
                break job.chunk(released.text, Some(FinishReason::Length));
            } else if !released.text.is_empty() {
                job.send(job.chunk(released.text, None));
            }
            logits = self.sequence.push(token, cancel)?;
        };

        let usage = Usage {
            prompt_tokens: prompt.len(),
            completion_tokens: generated,
            total_tokens: prompt.len() + generated,
            prompt_tokens_details: PromptDetails { cached_tokens },
        };
        let timings = Timings {
            prompt_n: prompt.len() - cached_tokens,
            prompt_ms: (prefilled - started).as_secs_f64() * 1e3,
            predicted_n: generated,
            predicted_ms: prefilled.elapsed().as_secs_f64() * 1e3,
        };
        job.send(Chunk { usage: Some(usage), timings: Some(timings), ..last_chunk });
        self.sequence.finish();
        Ok(())
    }
}
