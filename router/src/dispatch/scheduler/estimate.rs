//! How long a request will take, by what a replica has lately done.

use std::ops::Range;

use numaserve_protocol::{Help, Timings, Usage};

/// A token at this depth takes about twice as long as the first.
const DOUBLING_DEPTH: f64 = 8192.0;
/// A batch reads the weights once however small it is, which costs about this many tokens of a large one.
const BATCH_OVERHEAD_TOKENS: f64 = 16.0;
/// Reading a state from disk takes about this share of the time that computing it does.
const DISK_SHARE: f64 = 0.02;
/// A measurement counts half after this many more seconds of its kind of work.
const HALF_LIFE_SECONDS: f64 = 30.0;

/// What is known of a request before it runs.
#[derive(Clone, Debug, Default)]
pub(crate) struct Work {
    pub prompt_tokens: usize,
    /// A hash of the prompt up to the end of each whole block.
    pub prefixes: Vec<u64>,
    pub tokens_on_disk: usize,
    /// Of each answer.
    pub most_output: usize,
    pub extra_answers: usize,
    /// The model may not end the answer.
    pub runs_to_limit: bool,
    /// The prompt is many short inputs to an encoder, so none of its tokens is deep.
    pub is_batch: bool,
}

/// In units of one token at the start of the context.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Effort {
    prefill: f64,
    decode: f64,
}

impl Effort {
    pub(super) fn of(work: &Work, cached_tokens: usize, output_tokens: usize) -> Self {
        let length = work.prompt_tokens;
        if work.is_batch {
            return Self { prefill: BATCH_OVERHEAD_TOKENS + length as f64, decode: 0.0 };
        }
        let (cached, restored) =
            (cached_tokens.min(length), cached_tokens.max(work.tokens_on_disk).min(length));
        Self {
            prefill: BATCH_OVERHEAD_TOKENS + units(restored..length) + DISK_SHARE * units(cached..restored),
            // The first token comes from the prefill.
            decode: (1 + work.extra_answers) as f64 * units(length..length + output_tokens.saturating_sub(1)),
        }
    }
}

fn units(tokens: Range<usize>) -> f64 {
    tokens.len() as f64 * (1.0 + (tokens.start + tokens.end) as f64 / 2.0 / DOUBLING_DEPTH)
}

#[derive(Clone, Copy, Default)]
pub(super) struct Rate {
    units: f64,
    seconds: f64,
}

impl Rate {
    pub(super) fn learn(&mut self, units: f64, seconds: f64) {
        if units > 0.0 {
            let kept = 0.5_f64.powf(seconds / HALF_LIFE_SECONDS);
            *self = Self { units: self.units * kept + units, seconds: self.seconds * kept + seconds };
        }
    }

    pub(super) fn seconds_a_unit(self) -> Option<f64> {
        (self.units > 0.0).then(|| self.seconds / self.units)
    }
}

/// What a replica, or all of them, has shown of its speed.
#[derive(Clone, Copy, Default)]
pub(super) struct Record {
    prefill: Rate,
    decode: Rate,
}

impl Record {
    /// It learns the speed without help, since requests wait only while no replica is free to give any.
    pub(super) fn learn(&mut self, usage: Usage, timings: Timings, help: Help) {
        let is_batch = usage.completion_tokens == 0;
        let work = Work { prompt_tokens: usage.prompt_tokens, is_batch, ..Work::default() };
        let effort = Effort::of(&work, usage.cached_tokens, usage.completion_tokens);
        self.prefill.learn(effort.prefill, timings.prompt_ms / 1e3 + help.prefill.as_secs_f64());
        self.decode.learn(effort.decode, timings.predicted_ms / 1e3 + help.decode.as_secs_f64());
    }

    /// `otherwise` stands in for what it has not shown yet.
    pub(super) fn pace(&self, otherwise: Pace) -> Pace {
        Pace {
            prefill: self.prefill.seconds_a_unit().unwrap_or(otherwise.prefill),
            decode: self.decode.seconds_a_unit().unwrap_or(otherwise.decode),
        }
    }
}

/// Seconds for each unit.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    prefill: f64,
    decode: f64,
}

impl Pace {
    pub(super) const GUESS: Self = Self { prefill: 0.01, decode: 0.05 };
    pub(super) const INSTANT: Self = Self { prefill: 0.0, decode: 0.0 };

    pub(super) fn seconds(self, effort: Effort) -> f64 {
        effort.prefill * self.prefill + effort.decode * self.decode
    }
}

/// How long answers have lately been.
#[derive(Default)]
pub(super) struct UsualOutput(Option<usize>);

impl UsualOutput {
    const GUESS: usize = 128;

    pub(super) fn of(&self, work: &Work) -> usize {
        if work.runs_to_limit {
            work.most_output
        } else {
            work.most_output.min(self.0.unwrap_or(Self::GUESS))
        }
    }

    pub(super) fn learn(&mut self, work: &Work, tokens: usize) {
        let tokens = tokens / (1 + work.extra_answers);
        // An answer that was cut short says only that it would have been longer.
        let was_cut = tokens >= work.most_output && tokens <= self.0.unwrap_or(Self::GUESS);
        if !work.runs_to_limit && !was_cut {
            self.0 = Some(self.0.map_or(tokens, |usual| (usual * 7 + tokens).div_ceil(8)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_batch_of_inputs_takes_time_in_proportion() {
        let mut record = Record::default();
        let usage = Usage { prompt_tokens: 2_000, ..Usage::default() };
        record.learn(usage, Timings { prompt_ms: 1e3, ..Timings::default() }, Help::default());
        let batch = Work { prompt_tokens: 200_000, is_batch: true, ..Work::default() };
        let seconds = record.pace(Pace::GUESS).seconds(Effort::of(&batch, 0, 0));
        assert!((99.0..101.0).contains(&seconds), "{seconds}");
    }
}
