//! What one thread has learnt of dividing a few tokens' products: whether it gains, and how much each lender takes.

use std::time::Duration;

/// One in this many products is done the way that seems slower, in case that has changed.
const TURNS_BETWEEN_TRIALS: u32 = 32;
const LEARNING_RATE: f64 = 0.1;
/// One time counts as at most this many times the mean, since it may hold a pause that will not come again.
const MOST_SURPRISE: f64 = 2.0;
/// How far one product moves a lender's weight.
const NUDGE: f64 = 1.01;

/// By the power of two of the thread's bytes, since an exchange weighs more in a small product.
#[derive(Default)]
pub(crate) struct Shares(Vec<Record>);

impl Shares {
    pub(super) fn of_size(&mut self, bytes: usize) -> &mut Record {
        let class = bytes.max(1).ilog2() as usize;
        self.0.resize_with(self.0.len().max(class + 1), Record::default);
        &mut self.0[class]
    }
}

#[derive(Default)]
pub(super) struct Record {
    /// Seconds for a byte, alone and with lenders.
    costs: [Option<f64>; 2],
    turns: u32,
    /// By lender, its tiles for each of the owner's.
    weights: Vec<f64>,
}

impl Record {
    pub(super) fn should_lend(&self) -> bool {
        match self.costs {
            [Some(alone), Some(lent)] => (lent < alone) != self.turns.is_multiple_of(TURNS_BETWEEN_TRIALS),
            [alone, _] => alone.is_some(),
        }
    }

    pub(super) fn learn_cost(&mut self, was_lent: bool, took: Duration, bytes: usize) {
        let (cost, mean) = (took.as_secs_f64() / bytes as f64, &mut self.costs[usize::from(was_lent)]);
        *mean =
            Some(mean.map_or(cost, |mean| mean + LEARNING_RATE * (cost.min(MOST_SURPRISE * mean) - mean)));
        self.turns = self.turns.wrapping_add(1);
    }

    pub(super) fn weight(&self, lender: usize) -> f64 {
        self.weights.get(lender).copied().unwrap_or(1.0)
    }

    /// The weight settles where the lender finishes first half of the time.
    pub(super) fn learn_order(&mut self, lender: usize, was_first: bool) {
        self.weights.resize(self.weights.len().max(lender + 1), 1.0);
        let weight = &mut self.weights[lender];
        *weight = (*weight * if was_first { NUDGE } else { NUDGE.recip() }).clamp(0.25, 2.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 320 products are lent, when they take these times alone and with lenders.
    fn lent_of_320(record: &mut Record, microseconds: [u64; 2]) -> usize {
        let one = |_: &i32| {
            let is_lent = record.should_lend();
            record.learn_cost(is_lent, Duration::from_micros(microseconds[usize::from(is_lent)]), 1000);
            is_lent
        };
        (0..320).filter(one).count()
    }

    #[test]
    fn it_stays_home_where_lending_loses_and_notices_when_that_changes() {
        let record = &mut Record::default();
        assert!(lent_of_320(record, [100, 60]) >= 300);
        assert!(lent_of_320(record, [100, 130]) <= 25);
        lent_of_320(record, [100, 60]);
        assert!(lent_of_320(record, [100, 60]) >= 300);
    }

    #[test]
    fn a_lender_of_half_the_speed_comes_to_take_half_as_much() {
        let record = &mut Record::default();
        (0..200).for_each(|_| record.learn_order(1, record.weight(1) / 0.5 < 1.0));
        assert!((record.weight(1) - 0.5).abs() < 0.02 && record.weight(0) == 1.0);
    }
}
