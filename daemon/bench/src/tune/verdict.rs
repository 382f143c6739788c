//! Whether a candidate beats another: faster beyond the noise, and worse in no category.

use crate::cases::client::Pass;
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
        let logs =
            Vec::from_iter(candidate.iter().zip(other).filter_map(|(own, other)| log_ratio(own, other)));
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

/// Of the cases that both answered. Each request's own time counts, for a share is too short to keep all clients busy.
fn log_ratio(own: &Pass, other: &Pass) -> Option<f64> {
    let pairs = own.samples.iter().zip(&other.samples);
    let answered = pairs.filter(|(own, other)| own.error.is_none() && other.error.is_none());
    let (own_seconds, other_seconds) =
        answered.map(|(own, other)| (own.total, other.total)).reduce(|a, b| (a.0 + b.0, a.1 + b.1))?;
    Some((other_seconds * own.clients as f64 / (own_seconds * other.clients as f64)).ln())
}

/// The categories in which `candidate` does worse, in words.
pub(super) fn regressions(candidate: &[&Pass], other: &[&Pass]) -> Option<String> {
    let rounds = candidate.len().min(other.len());
    let [own, others] =
        [candidate, other].map(|passes| tallies(passes[..rounds].iter().flat_map(|pass| &pass.samples)));
    let worse = own.iter().zip(others.values()).filter_map(|((category, own), other)| {
        if own.errors > other.errors {
            Some(format!("{category} has {} errors, not {}", own.errors, other.errors))
        } else if own.unscored_tokens * 2 < other.unscored_tokens {
            Some(format!("{category} has answers of under half the length"))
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
    use crate::cases::client::Sample;

    fn pass(total: f64, right: [bool; 2]) -> Pass {
        let sample = |(category, is_right): (&str, bool)| Sample {
            category: category.into(),
            total,
            is_right: Some(is_right),
            ..Sample::default()
        };
        Pass {
            seconds: total,
            clients: 1,
            samples: ["parallel", "single"].into_iter().zip(right).map(sample).collect(),
        }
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

    #[test]
    fn speed_is_throughput_on_the_cases_that_both_answered() {
        let (two_replicas, mut one) = (Pass { clients: 2, ..pass(3.0, [true; 2]) }, pass(2.0, [true; 2]));
        one.samples[0] = Sample { error: Some("refused".into()), ..Sample::default() };
        let speed_up = SpeedUp::of(&[&two_replicas; 3], &[&one; 3]).unwrap().mean;
        assert!((speed_up - 4.0 / 3.0).abs() < 1e-9, "{speed_up}");
    }

    #[test]
    fn stopping_early_is_no_gain() {
        let [long, short] = [100, 3]
            .map(|tokens| Pass { samples: vec![Sample { tokens, ..Sample::default() }], ..Pass::default() });
        assert!(regressions(&[&short], &[&long]).unwrap().contains("half the length"));
        assert_eq!(regressions(&[&long], &[&short]), None);
    }
}
