//! Whether a candidate beats another: faster beyond the noise, and worse in no category.

use crate::client::Pass;
use crate::results::mean_and_deviation;
use crate::serving::tallies;

/// A smaller gain is not worth a change, however steady it is.
const LEAST_SPEED_UP: f64 = 1.03;
/// Student's t, one-sided at 99.5%, for 3, 4 and 5 rounds: a search tries many candidates.
const T_BY_ROUNDS: [f64; 3] = [9.925, 5.841, 4.604];
pub(super) const FEWEST_ROUNDS: usize = 3;
pub(super) const ROUNDS: usize = FEWEST_ROUNDS + T_BY_ROUNDS.len() - 1;

/// The geometric mean of the rounds' ratios, and the least and the most that it could truly be.
#[derive(Clone, Copy, Debug)]
pub(super) struct SpeedUp {
    pub mean: f64,
    pub deviation: f64,
    least: f64,
    most: f64,
}

impl SpeedUp {
    /// Each round gave both the same cases. `None` with too few rounds.
    pub(super) fn of(candidate: &[&Pass], other: &[&Pass]) -> Option<Self> {
        let busy = |pass: &Pass| pass.samples.iter().map(|sample| sample.total).sum::<f64>();
        let logs =
            Vec::from_iter(candidate.iter().zip(other).map(|(own, other)| (busy(other) / busy(own)).ln()));
        let t = T_BY_ROUNDS.get(logs.len().checked_sub(FEWEST_ROUNDS)?)?;
        let (log, deviation) = mean_and_deviation(&logs);
        let (mean, margin) = (log.exp(), (t * deviation? / (logs.len() as f64).sqrt()).exp());
        Some(Self { mean, deviation: mean * deviation?, least: mean / margin, most: mean * margin })
    }

    pub(super) fn is_real(self) -> bool {
        self.least > 1.0 && self.mean >= LEAST_SPEED_UP
    }

    pub(super) fn describe(self, other: &str) -> String {
        let Self { mean, least, most, .. } = self;
        let finding = match () {
            () if self.is_real() => "faster",
            () if most < 1.0 => "slower",
            () if least > 1.0 => "too small a gain",
            () => "within the noise",
        };
        format!("{finding}: {mean:.2} times the speed of {other} ({least:.2} to {most:.2})")
    }
}

/// The categories in which `candidate` does worse, in words.
pub(super) fn regressions(candidate: &[&Pass], other: &[&Pass]) -> Option<String> {
    let rounds = candidate.len().min(other.len());
    let [own, others] =
        [candidate, other].map(|passes| tallies(passes[..rounds].iter().flat_map(|pass| &pass.samples)));
    let worse = own.iter().zip(others.values()).filter_map(|((category, own), other)| {
        if own.errors > other.errors {
            Some(format!("{category} has {} errors, not {}", own.errors, other.errors))
        } else {
            (own.right < other.right)
                .then(|| format!("{category} falls from {} to {} of {}", other.right, own.right, own.scored))
        }
    });
    Some(Vec::from_iter(worse).join(", ")).filter(|words| !words.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::Sample;

    fn pass(total: f64, right: [bool; 2]) -> Pass {
        let sample = |(category, is_right): (&str, bool)| Sample {
            category: category.into(),
            total,
            is_right: Some(is_right),
            ..Sample::default()
        };
        Pass { seconds: total, samples: ["parallel", "single"].into_iter().zip(right).map(sample).collect() }
    }

    #[test]
    fn noise_seldom_wins_and_a_large_gain_nearly_always_does() {
        let mut random = fastrand::Rng::with_seed(0);
        let mut wins = |speed: f64| {
            let mut noisy =
                |seconds: f64| [(); ROUNDS].map(|()| pass(seconds * (0.9 + 0.2 * random.f64()), [true; 2]));
            (0..1000)
                .filter(|_| {
                    SpeedUp::of(&noisy(1.0 / speed).each_ref(), &noisy(1.0).each_ref()).unwrap().is_real()
                })
                .count()
        };
        assert!(wins(1.0) <= 10 && wins(1.4) >= 990);
    }

    #[test]
    fn a_gain_in_one_category_does_not_excuse_a_loss_in_another() {
        let (before, after) = (pass(2.0, [true, false]), pass(1.0, [false, true]));
        assert_eq!(regressions(&[&after], &[&before]).unwrap(), "parallel falls from 1 to 0 of 1");
        assert_eq!(regressions(&[&before], &[&before]), None);
    }
}
