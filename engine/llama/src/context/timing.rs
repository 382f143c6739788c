//! Times a context's work: to choose how it streams its weights, and for benchmarks.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use numaserve_kernels::Streaming;

use super::{Context, DecodeError};
use crate::executor::timing::{StepTime, even_out_threads, median};
use crate::executor::{Recording, Timing};
use crate::{Work, c_int};

/// No token of the trial begins if it would end later than this.
const LONGEST_TRIAL: Duration = Duration::from_millis(600);
const MOST_TRIAL_TOKENS: usize = 16;

/// Some batches' steps, with each part of each timed by itself.
pub struct PartTimes {
    steps: Vec<StepTime>,
    threads: usize,
    parts: usize,
    /// What llama.cpp and the planning take around the graphs, on one thread.
    pub outside: Duration,
}

impl PartTimes {
    /// From at least one round of like batches.
    pub fn median(rounds: &[Self]) -> Self {
        let step =
            |at| StepTime::median(&Vec::from_iter(rounds.iter().filter_map(|round| round.steps.get(at))));
        let mut steps: Vec<_> = (0..rounds[0].steps.len()).map(step).collect();
        even_out_threads(&mut steps, rounds[0].threads);
        Self { steps, outside: median(rounds.iter().map(|round| round.outside)), ..rounds[0] }
    }

    /// What one thread would take for the steps.
    pub fn work(&self) -> Duration {
        self.steps.iter().map(|step| step.work(self.threads)).sum()
    }

    /// What the steps would take with a thread for each part.
    pub fn critical_path(&self) -> Duration {
        self.steps.iter().map(|step| step.critical_path(self.threads, self.parts)).sum()
    }
}

impl Context<'_> {
    fn record<E>(
        &mut self,
        timing: Timing,
        batches: impl FnOnce(&mut Self) -> Result<(), E>,
    ) -> Result<Recording, E> {
        self.executor.recording = Some((timing, Recording::default()));
        let result = batches(self);
        let recording = self.executor.recording.take().map(|(_, recording)| recording).unwrap_or_default();
        result.map(|()| recording)
    }

    /// Decodes a few tokens to find the fastest way to read the weights, and leaves the context empty.
    /// The choice holds for the contexts [beside](Self::beside) it too. `None` with our kernels off.
    pub fn choose_streaming(&mut self) -> Result<Option<Streaming>, DecodeError> {
        if self.model.kernels().is_none() {
            return Ok(None);
        }
        let (started, never) = (Instant::now(), AtomicBool::new(false));
        let recording = self.record(Timing::Streaming, |context| {
            for done in 1..=MOST_TRIAL_TOKENS {
                // Different tokens go to different experts, which the caches do not hold.
                let token = c_int(done * 7919 % context.model.vocabulary_size());
                context.decode(&[token], 1, &never)?;
                if started.elapsed().mul_f64(1.0 + (done as f64).recip()) > LONGEST_TRIAL {
                    break;
                }
            }
            Ok::<_, DecodeError>(())
        });
        self.clear();
        Ok(Some(self.executor.keep_fastest_streaming(recording?)))
    }

    /// In place of [choosing](Self::choose_streaming).
    pub fn set_streaming(&mut self, streaming: Streaming) {
        self.executor.set_streaming(streaming);
    }

    /// Runs `batches` with a barrier after every operator, to time each. Gives the time by operator (none with
    /// our kernels off), and the work of the last batch.
    pub fn profile<E>(
        &mut self,
        batches: impl FnOnce(&mut Self) -> Result<(), E>,
    ) -> Result<(BTreeMap<String, Duration>, Work), E> {
        let (recording, mut totals) = (self.record(Timing::Operators, batches)?, BTreeMap::new());
        for step in recording.steps {
            *totals.entry(step.name).or_default() += step.elapsed;
        }
        Ok((totals, recording.work))
    }

    /// Runs `batches` divided into `parts`, or one for each thread if that is more, and times each by itself.
    pub fn time_parts<E>(
        &mut self,
        parts: usize,
        batches: impl FnOnce(&mut Self) -> Result<(), E>,
    ) -> Result<PartTimes, E> {
        let started = Instant::now();
        let Recording { steps, computing, threads, .. } = self.record(Timing::Parts(parts), batches)?;
        Ok(PartTimes { steps, threads, parts: parts.max(threads), outside: started.elapsed() - computing })
    }

    /// How many barriers the threads have passed, those inside llama.cpp's operators too.
    /// It wraps around, and one thread passes none.
    pub fn barriers(&self) -> u32 {
        self.executor.barriers()
    }

    /// How many graphs it has had to plan, each of which llama.cpp had to build.
    pub fn plans_made(&self) -> usize {
        self.executor.planner.as_ref().map_or(0, |planner| planner.plans_made)
    }

    /// How many steps of our own the last batch had.
    pub fn own_steps(&self) -> usize {
        self.executor.planner.as_ref().map_or(0, |planner| planner.last_steps())
    }
}
