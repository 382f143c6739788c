//! Runs a job that generates: each prompt, and then each of its answers.

mod answer;
mod logprobs;
mod start;

use std::time::{Duration, Instant};

use numaserve_chat::{PromptReader, Vocabulary};
use numaserve_llama::Projector;
use numaserve_protocol::{End, Help, Summary, Timings, Usage};

use crate::job::{Failure, Running, outcome};
use crate::prepare::{GenerationJob, Preparer, Vision};
use crate::sampler::{Sampler, SamplerDefaults};
use crate::sequence::Sequence;
use answer::{Answer, Shared};
use start::Start;

pub(crate) struct Generator<'model> {
    reader: &'model PromptReader,
    projector: Option<&'model Projector>,
    vocabulary: Vocabulary<'model>,
    sequence: Sequence<'model>,
    defaults: SamplerDefaults,
}

impl<'model> Generator<'model> {
    pub(crate) fn new(Preparer { reader, vision, .. }: &'model Preparer, sequence: Sequence<'model>) -> Self {
        let (vocabulary, defaults) = (Vocabulary::of(&reader.model), SamplerDefaults::of(&reader.model));
        Self {
            reader,
            projector: vision.as_ref().ok().and_then(Vision::projector),
            vocabulary,
            sequence,
            defaults,
        }
    }

    pub(crate) fn run(&mut self, job: &GenerationJob, running: &Running) -> End {
        End { outcome: outcome(self.generate(job, running)), cache: Some(self.sequence.cache_report()) }
    }

    fn generate(&mut self, job: &GenerationJob, running: &Running) -> Result<Summary, Failure> {
        let (GenerationJob { prompts, generation, .. }, cancel) = (job, &running.cancel);
        let syntax = job.reply.as_ref().map(|reply| self.reader.format.syntax(reply)).transpose()?;
        let markers =
            syntax.as_ref().map_or_else(Vec::new, |syntax| self.vocabulary.controls_in(&syntax.markup));
        let shared = Shared {
            model: &self.reader.model,
            vocabulary: &self.vocabulary,
            syntax: syntax.as_deref(),
            markers: &markers,
            generation,
            running,
        };
        let started = Instant::now();
        self.sequence.take_drafted();
        self.sequence.take_help();

        let mut usage = Usage {
            prompt_tokens: prompts.iter().map(|prompt| prompt.tokens.len()).sum(),
            ..Usage::default()
        };
        let (mut prefill_time, mut help, mut invalid_calls) = (Duration::ZERO, Help::default(), 0);
        let mut tokens_before = 0;
        for index in 0..prompts.len() * generation.answers {
            let (place, choice, begun) =
                (index / generation.answers, index % generation.answers, Instant::now());
            let (prompt, echo) = (&prompts[place], job.echoes.get(place).map(String::as_str));
            // After the first answer this goes back to the end of the prompt, which it has just computed.
            let start =
                Start { shared, index, scope: &job.cache_scope, projector: self.projector, tokens_before };
            let (cached_tokens, logits) = start.prefill(&mut self.sequence, prompt, echo)?;
            if choice + 1 == generation.answers {
                tokens_before += prompt.tokens.len();
            }
            if choice == 0 {
                usage.cached_tokens += cached_tokens;
                prefill_time += begun.elapsed();
            }
            // The replica that prepared the job may have had a longer context.
            let limit = job.most_output.min(self.reader.context.saturating_sub(prompt.tokens.len()));
            let sampler = Sampler::new(&generation.sampling, &self.defaults, prompt.ending(), choice);
            let mut answer = Answer::new(shared, sampler, index, limit);
            let mut next = answer.next(logits)?;
            *(if choice == 0 { &mut help.prefill } else { &mut help.decode }) += self.sequence.take_help();
            while let Some(token) = next {
                let left = limit - answer.tokens;
                let forced = if self.sequence.wants_forced_tokens() { answer.forced() } else { Vec::new() };
                next = self.sequence.advance((token, &forced), left, cancel, |logits| answer.next(logits))?;
            }
            help.decode += self.sequence.take_help();
            usage.completion_tokens += answer.tokens;
            usage.reasoning_tokens += answer.reasoning_tokens;
            invalid_calls += answer.invalid_calls;
        }

        let drafted = self.sequence.take_drafted();
        let timings = Timings {
            prompt_n: usage.prompt_tokens - usage.cached_tokens,
            prompt_ms: prefill_time.as_secs_f64() * 1e3,
            predicted_n: usage.completion_tokens,
            predicted_ms: (started.elapsed() - prefill_time).as_secs_f64() * 1e3,
            draft_n: drafted.map(|drafted| drafted.checked),
            draft_n_accepted: drafted.map(|drafted| drafted.accepted),
        };
        self.sequence.finish();
        Ok(Summary { usage, timings: Some(timings), help, invalid_calls })
    }
}
