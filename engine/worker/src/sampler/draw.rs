//! Draws one index from logits in a few passes over them, without sorting.

use fastrand::Rng;
use numaserve_kernels::Kernels;

/// A search for the largest keeps this many running values, so that the compiler can use vectors.
const LANES: usize = 16;
/// Logits are summed, or skipped, a stretch at a time.
const STRETCH: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    pub temperature: f32,
    /// Zero keeps every token.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
}

pub(super) struct Drawer {
    rules: Rules,
    rng: Rng,
    kernels: Kernels,
}

impl Drawer {
    pub(super) fn new(rules: Rules, seed: u64) -> Self {
        Self { rules, rng: Rng::with_seed(seed), kernels: Kernels::available()[0] }
    }

    pub(super) fn draw(&mut self, logits: &[f32]) -> usize {
        let top_k = if self.rules.temperature <= 0.0 { 1 } else { self.rules.top_k };
        if top_k == 0 || top_k >= logits.len() {
            return self.draw_from_all(logits);
        }
        let (kept, indexes): (Vec<f32>, Vec<usize>) = largest(logits, top_k).into_iter().unzip();
        // Nothing is kept only if a broken model left no finite logit.
        indexes.get(self.draw_from_all(&kept)).copied().unwrap_or(0)
    }

    /// `top_p` is applied by rejection. A drawn token is outside the nucleus if the tokens above it already
    /// hold enough mass; then so is every token below it, and the next draw is from those above.
    fn draw_from_all(&mut self, logits: &[f32]) -> usize {
        let Rules { temperature, top_p, min_p, .. } = self.rules;
        let peaks: Vec<f32> = logits.chunks(STRETCH).map(peak).collect();
        let top = peak(&peaks);
        // Only logits above the floor can be drawn.
        let mut floor = (top + min_p.ln()).next_down();
        let mut nucleus = None;
        let kernels = self.kernels;
        let odds_above = |floor: f32, temperature| {
            let of_stretch = move |(stretch, &peak)| {
                if peak > floor { kernels.total_odds(stretch, floor, top, temperature) } else { 0.0 }
            };
            logits.chunks(STRETCH).zip(&peaks).map(of_stretch)
        };
        loop {
            let Some(stretch) = pick(&odds_above(floor, temperature).collect::<Vec<_>>(), &mut self.rng)
            else {
                return logits.iter().position(|&logit| logit == top).unwrap_or(0);
            };
            let weight = |&logit: &f32| if logit > floor { ((logit - top) / temperature).exp() } else { 0.0 };
            let weights: Vec<f32> = logits[stretch * STRETCH..].iter().take(STRETCH).map(weight).collect();
            let index = stretch * STRETCH + pick(&weights, &mut self.rng).expect("the stretch has weight");
            let drawn = logits[index];
            if top_p >= 1.0 || drawn == top {
                return index;
            }
            let nucleus =
                *nucleus.get_or_insert_with(|| top_p * odds_above(f32::NEG_INFINITY, 1.0).sum::<f32>());
            if odds_above(drawn, 1.0).sum::<f32>() < nucleus {
                return index;
            }
            floor = drawn;
        }
    }
}

/// The `count` largest logits with their indexes. Of equal ones, the first are kept.
pub(crate) fn largest(logits: &[f32], count: usize) -> Vec<(f32, usize)> {
    let (mut kept, mut floor) = (Vec::new(), f32::NEG_INFINITY);
    let prune = |kept: &mut Vec<(f32, usize)>| {
        let order = |a: &(f32, usize), b: &(f32, usize)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        let smallest = kept.select_nth_unstable_by(count - 1, order).1.0;
        kept.truncate(count);
        smallest
    };
    for (start, stretch) in (0..).step_by(STRETCH).zip(logits.chunks(STRETCH)) {
        if peak(stretch) > floor {
            kept.extend(stretch.iter().copied().zip(start..).filter(|(logit, _)| *logit > floor));
            if kept.len() >= 2 * count {
                floor = prune(&mut kept);
            }
        }
    }
    if kept.len() > count {
        prune(&mut kept);
    }
    kept
}

/// An index, with a chance in proportion to its weight. `None` if none has any.
fn pick(weights: &[f32], rng: &mut Rng) -> Option<usize> {
    let mut left = rng.f64() * weights.iter().map(|&weight| f64::from(weight)).sum::<f64>();
    let passed = weights.iter().position(|&weight| {
        left -= f64::from(weight);
        left < 0.0
    });
    passed.or_else(|| weights.iter().rposition(|&weight| weight > 0.0))
}

fn peak(values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    let (whole, rest) = values.as_chunks::<LANES>();
    let lanes = whole
        .iter()
        .fold([f32::NEG_INFINITY; LANES], |lanes, next| std::array::from_fn(|i| larger(lanes[i], next[i])));
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, larger)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The chain as llama.cpp defines it, by sorting.
    fn probabilities(logits: &[f32], rules: Rules) -> Vec<f64> {
        let logit = |index: usize| f64::from(logits[index]);
        let mut order: Vec<usize> = (0..logits.len()).collect();
        order.sort_by(|&a, &b| logit(b).total_cmp(&logit(a)));
        if rules.top_k > 0 {
            order.truncate(rules.top_k);
        }
        let (top, total) = (order[0], order.iter().map(|&index| logit(index).exp()).sum::<f64>());
        let mut above = 0.0;
        order.retain(|&index| {
            let inside = index == top || above < f64::from(rules.top_p) * total;
            above += logit(index).exp();
            inside && (logit(index) - logit(top)).exp() >= f64::from(rules.min_p)
        });
        let weight = |index: usize| ((logit(index) - logit(top)) / f64::from(rules.temperature)).exp();
        let total: f64 = order.iter().map(|&index| weight(index)).sum();
        (0..logits.len())
            .map(|index| if order.contains(&index) { weight(index) / total } else { 0.0 })
            .collect()
    }

    #[test]
    fn draws_follow_the_distribution_of_the_sorting_chain() {
        const DRAWS: u32 = 30_000;
        let mut rng = Rng::with_seed(1);
        let mut logits: Vec<f32> = (0..600).map(|_| rng.f32().powi(8) * 8.0).collect();
        logits[300] = f32::NEG_INFINITY;
        for (temperature, top_k, top_p, min_p) in [
            (1.0, 0, 1.0, 0.0),
            (0.8, 40, 0.95, 0.05),
            (2.0, 0, 0.5, 0.0),
            (1.5, 7, 0.6, 0.0),
            (0.3, 0, 1.0, 0.3),
            (1.0, 0, 0.0, 0.0),
            (1.0, 5000, 0.9, 1.0),
        ] {
            let rules = Rules { temperature, top_k, top_p, min_p };
            let (mut drawer, mut counts) = (Drawer::new(rules, 2), vec![0u32; logits.len()]);
            (0..DRAWS).for_each(|_| counts[drawer.draw(&logits)] += 1);
            for (index, (count, chance)) in counts.iter().zip(probabilities(&logits, rules)).enumerate() {
                let expected = chance * f64::from(DRAWS);
                let allowed = if chance == 0.0 { 0.0 } else { 5.0 * expected.sqrt() + 2.0 };
                assert!(
                    (f64::from(*count) - expected).abs() <= allowed,
                    "{rules:?}: {index} came {count}, not {expected}"
                );
            }
        }
    }

    #[test]
    fn greedy_takes_the_first_of_the_largest_and_a_broken_model_still_gets_a_token() {
        let mut logits = vec![0.0; 1000];
        (logits[3], logits[700], logits[900]) = (f32::NAN, 2.0, 2.0);
        for temperature in [0.0, 1e-30] {
            let mut drawer = Drawer::new(Rules { temperature, top_k: 0, top_p: 0.9, min_p: 0.0 }, 1);
            let drawn = drawer.draw(&logits);
            assert!(drawn == 700 || (temperature > 0.0 && drawn == 900));
            assert_eq!(drawer.draw(&[f32::NAN; 300]), 0);
        }
    }
}
