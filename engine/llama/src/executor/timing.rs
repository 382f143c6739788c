//! What a step took, and what it would take on more threads than there are.

use std::time::Duration;

use numaserve_kernels::Streaming;

/// About what many cores take to meet.
const BARRIER: Duration = Duration::from_micros(2);

#[derive(Clone, Debug, Default)]
pub(crate) struct StepTime {
    /// Those of its operators.
    pub name: String,
    /// The weights that it streamed, and how.
    pub streamed: (usize, Streaming),
    /// From the barrier before it to the one after.
    pub elapsed: Duration,
    /// What every thread does for itself.
    pub warm_up: Duration,
    pub everywhere: Duration,
    /// By part: its shares, without the runs that it was dealt. Empty for operators on ggml's own barriers.
    pub shares: Vec<Duration>,
    /// Each dealt run, in the order of its operator and its ticket.
    pub runs: Vec<([usize; 2], Duration)>,
}

impl StepTime {
    /// Takes the median of each time over rounds of one step, which leaves out the pauses of a busy host.
    pub(crate) fn median(rounds: &[&Self]) -> Self {
        let median =
            |of: &dyn Fn(&Self) -> Option<Duration>| median(rounds.iter().filter_map(|round| of(round)));
        let run =
            |(at, &(ticket, _)): (usize, &(_, _))| (ticket, median(&|round| Some(round.runs.get(at)?.1)));
        Self {
            elapsed: median(&|round| Some(round.elapsed)),
            warm_up: median(&|round| Some(round.warm_up)),
            everywhere: median(&|round| Some(round.everywhere)),
            shares: (0..rounds[0].shares.len())
                .map(|at| median(&|round| round.shares.get(at).copied()))
                .collect(),
            runs: rounds[0].runs.iter().enumerate().map(run).collect(),
            ..rounds[0].clone()
        }
    }

    /// What one thread would take. The step ran on `threads`.
    pub(crate) fn work(&self, threads: usize) -> Duration {
        if self.shares.is_empty() {
            return self.elapsed.mul_f64(threads as f64);
        }
        self.warm_up
            + self.everywhere
            + self.shares.iter().chain(self.runs.iter().map(|(_, took)| took)).sum()
    }

    /// What it would take with a thread for each of its `parts`, each run going to the first that is free.
    pub(crate) fn critical_path(&self, threads: usize, parts: usize) -> Duration {
        let mut busy = self.shares.clone();
        for &(_, took) in &self.runs {
            *busy.iter_mut().min().expect("a part was dealt the run") += took;
        }
        let slowest = busy.into_iter().max().unwrap_or_else(|| self.work(threads).div_f64(parts as f64));
        self.warm_up + self.everywhere + slowest + BARRIER
    }
}

/// Scales the shares as if the `threads` that took them in turn were equally fast, since a real step would be
/// divided by their speeds.
pub(crate) fn even_out_threads(steps: &mut [StepTime], threads: usize) {
    let mean_of = |first: usize, stride: usize| {
        let shares = || steps.iter().flat_map(|step| step.shares.iter().skip(first).step_by(stride));
        shares().sum::<Duration>().as_secs_f64() / shares().count() as f64
    };
    let factors: Vec<_> = (0..threads).map(|thread| mean_of(0, 1) / mean_of(thread, threads)).collect();
    for step in steps {
        for (share, &factor) in step.shares.iter_mut().zip(factors.iter().cycle()) {
            *share = share.mul_f64(factor);
        }
    }
}

/// The lower of two middle ones.
pub(crate) fn median(times: impl IntoIterator<Item = Duration>) -> Duration {
    let mut times = Vec::from_iter(times);
    times.sort_unstable();
    times[(times.len() - 1) / 2]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_go_in_their_order_to_whichever_part_is_free() {
        let us = Duration::from_micros;
        let runs = vec![([0, 0], us(10)), ([0, 1], us(4)), ([1, 0], us(7))];
        let step = StepTime { everywhere: us(1), shares: vec![us(5), us(2)], runs, ..StepTime::default() };
        // The parts reach 5 + 4 + 7 and 2 + 10.
        assert_eq!((step.work(2), step.critical_path(2, 2)), (us(29), us(1 + 16 + 2)));
    }

    #[test]
    fn a_pause_in_each_round_does_not_lengthen_the_path() {
        let round = |shares: [u64; 3]| StepTime {
            shares: shares.map(Duration::from_micros).into(),
            ..StepTime::default()
        };
        let step = StepTime::median(&[&round([90, 5, 6]), &round([4, 90, 6]), &round([4, 5, 90])]);
        assert_eq!(step.critical_path(2, 3), Duration::from_micros(6) + BARRIER);
    }

    #[test]
    fn a_slow_thread_is_evened_out_and_an_uneven_step_is_not() {
        let step = |shares: [u64; 4]| StepTime {
            shares: shares.map(Duration::from_secs).into(),
            ..StepTime::default()
        };
        let mut steps = [step([2, 6, 2, 6]), step([4, 0, 0, 12])];
        even_out_threads(&mut steps, 2);
        let seconds =
            steps.map(|step| Vec::from_iter(step.shares.iter().map(|share| share.as_secs_f64().round())));
        assert_eq!(seconds, [[4.0, 4.0, 4.0, 4.0], [8.0, 0.0, 0.0, 8.0]]);
    }

    #[test]
    fn an_operator_that_we_cannot_look_into_counts_as_evenly_divided() {
        let step = StepTime { elapsed: Duration::from_secs(8), ..StepTime::default() };
        assert_eq!(step.critical_path(2, 16), Duration::from_secs(1) + BARRIER);
    }
}
