//! Decides how long each draft is, from how often guesses were right and what steps have cost. It has no clock.

/// A draft must promise this much speed, so that noise in the costs starts none.
const LEAST_SPEED_UP: f64 = 1.08;
/// While drafts lose, this share of the time goes to finding out whether they still do.
const PROBING_SHARE: f64 = 0.015;
/// The weight of the newest observation in a running mean.
const RECENCY: f64 = 0.1;
/// Every cost is a multiple of a plain step's, which changes with the context and so must be seen now and then.
const MOST_STEPS_BETWEEN_PLAIN: u32 = 32;
const FIRST_PLAIN_STEPS: u32 = 3;
/// What one more token is taken to cost before any has been timed. It is low, so that drafts get tried.
const FIRST_COST_OF_TOKEN: f64 = 0.1;

/// A running mean in which the first few observations count for more.
#[derive(Clone, Copy)]
pub(super) struct Mean {
    pub value: f64,
    weight: f64,
}

impl Mean {
    pub(super) const fn guessed(value: f64) -> Self {
        Self { value, weight: 2.0 }
    }

    pub(super) fn observe(&mut self, value: f64) {
        self.weight = (self.weight + 1.0).min(1.0 / RECENCY);
        self.value += (value - self.value) / self.weight;
    }

    /// A step that was interrupted says little.
    fn observe_time(&mut self, value: f64) {
        self.observe(value.min(1.5 * self.value));
    }
}

pub(super) struct Governor {
    plain_seconds: Mean,
    plain_steps: u32,
    steps_since_plain: u32,
    /// By the draft's length less one: the step's time, drafting included, in plain steps.
    costs: Vec<Option<Mean>>,
    seconds_since_draft: f64,
    answer_tokens: Mean,
}

impl Governor {
    pub(super) fn new(most_tokens: usize) -> Self {
        Self {
            plain_seconds: Mean::guessed(f64::INFINITY),
            plain_steps: 0,
            steps_since_plain: 0,
            costs: vec![None; most_tokens],
            seconds_since_draft: 0.0,
            answer_tokens: Mean::guessed(128.0),
        }
    }

    /// `odds` are each guess's, given that those before it are right. Any draft first takes `catch_up_seconds`.
    pub(super) fn length(&self, odds: &[f64], catch_up_seconds: f64) -> usize {
        if self.plain_steps < FIRST_PLAIN_STEPS || self.steps_since_plain >= MOST_STEPS_BETWEEN_PLAIN {
            return 0;
        }
        let (mut reached, mut tokens) = (1.0, 1.0);
        let speed_ups = (1..=self.costs.len()).zip(odds).map(|(length, odds)| {
            reached *= odds;
            tokens += reached;
            (tokens / self.cost(length), length)
        });
        let Some((speed_up, length)) = speed_ups.max_by(|a, b| a.0.total_cmp(&b.0)) else { return 0 };
        let plain = self.plain_seconds.value;
        let saved_in_answer = self.answer_tokens.value * plain * (1.0 - 1.0 / speed_up);
        let probe_seconds = catch_up_seconds + (self.cost(length) - 1.0).max(FIRST_COST_OF_TOKEN) * plain;
        let pays = speed_up >= LEAST_SPEED_UP && saved_in_answer > catch_up_seconds;
        if pays || self.seconds_since_draft * PROBING_SHARE >= probe_seconds { length } else { 0 }
    }

    pub(super) fn stepped(&mut self, length: usize, seconds: f64) {
        if length > 0 {
            let (cost, expected) = (seconds / self.plain_seconds.value, self.cost(length));
            self.costs[length - 1].get_or_insert(Mean { value: expected, weight: 0.0 }).observe_time(cost);
            (self.steps_since_plain, self.seconds_since_draft) = (self.steps_since_plain + 1, 0.0);
            return;
        }
        if self.plain_steps < FIRST_PLAIN_STEPS {
            self.plain_steps += 1;
            self.plain_seconds.value = self.plain_seconds.value.min(seconds);
        } else {
            self.plain_seconds.observe_time(seconds);
        }
        self.steps_since_plain = 0;
        self.seconds_since_draft += seconds;
    }

    pub(super) fn answered(&mut self, tokens: usize) {
        self.answer_tokens.observe(tokens as f64);
    }

    /// A length that was never timed is in proportion to the nearest that was, and none costs more than a longer.
    fn cost(&self, length: usize) -> f64 {
        let timed = || (1usize..).zip(&self.costs).filter_map(|(timed, cost)| Some((timed, (*cost)?.value)));
        let nearest = timed().min_by_key(|(timed, _)| timed.abs_diff(length));
        let each = nearest.map_or(FIRST_COST_OF_TOKEN, |(timed, cost)| (cost - 1.0).max(0.0) / timed as f64);
        let longer = timed().filter(|&(timed, _)| timed > length).map(|(_, cost)| cost);
        longer.fold(1.0 + each * length as f64, f64::min).max(1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Run {
        governor: Governor,
        odds: Mean,
        random: fastrand::Rng,
    }

    impl Run {
        fn new() -> Self {
            Self {
                governor: Governor::new(15),
                odds: Mean::guessed(0.7),
                random: fastrand::Rng::with_seed(1),
            }
        }

        /// On a noisy machine, where a plain step takes a second.
        fn speed_up(&mut self, acceptance: f64, cost_of_token: f64) -> f64 {
            let (mut tokens, mut seconds) = (0, 0.0);
            while tokens < 3000 {
                let length = self.governor.length(&[self.odds.value; 15], 0.0);
                let right = (0..length).take_while(|_| self.random.f64() < acceptance).count();
                (0..length.min(right + 1)).for_each(|guess| self.odds.observe(f64::from(guess < right)));
                let took = (1.0 + cost_of_token * length as f64) * (0.8 + 0.4 * self.random.f64());
                self.governor.stepped(length, took);
                (tokens, seconds) = (tokens + 1 + right, seconds + took);
            }
            tokens as f64 / seconds
        }
    }

    #[test]
    fn drafts_stop_while_they_lose_and_come_back() {
        let mut run = Run::new();
        assert!(run.speed_up(0.95, 0.15) > 2.8);
        assert!(run.speed_up(0.0, 0.15) > 0.96);
        assert!(run.speed_up(0.95, 0.15) > 2.5);
    }

    #[test]
    fn right_drafts_that_cost_more_than_they_save_stop_too() {
        assert!(Run::new().speed_up(0.9, 1.5) > 0.96);
        assert!(Run::new().speed_up(0.3, 0.4) > 0.96);
    }

    #[test]
    fn a_long_catch_up_waits_for_answers_that_repay_it() {
        let mut governor = Governor::new(4);
        (0..FIRST_PLAIN_STEPS).for_each(|_| governor.stepped(0, 1.0));
        assert_eq!((governor.length(&[0.9; 4], 10.0), governor.length(&[0.9; 4], 200.0)), (4, 0));
        (0..20).for_each(|_| governor.answered(2000));
        assert_eq!(governor.length(&[0.9; 4], 200.0), 4);
    }
}
