//! How far one set of predictions is from another.

/// The mean KL divergence of `tested` from `reference`, over their rows of logits.
pub fn divergence(reference: &[f32], tested: &[f32], vocabulary: usize) -> f64 {
    assert!(reference.len() == tested.len() && !reference.is_empty());
    let of_row = |(reference, tested)| -> f64 {
        log_probabilities(reference).zip(log_probabilities(tested)).map(|(p, q)| p.exp() * (p - q)).sum()
    };
    reference.chunks(vocabulary).zip(tested.chunks(vocabulary)).map(of_row).sum::<f64>()
        / (reference.len() / vocabulary) as f64
}

fn log_probabilities(logits: &[f32]) -> impl Iterator<Item = f64> {
    let top = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    let log_total = logits.iter().map(|&logit| (f64::from(logit) - top).exp()).sum::<f64>().ln();
    logits.iter().map(move |&logit| f64::from(logit) - top - log_total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_are_averaged_and_a_shift_of_the_logits_costs_nothing() {
        let halves_from_quarters = 0.5 * (0.5f64 / 0.25).ln() + 0.5 * (0.5f64 / 0.75).ln();
        let found = divergence(&[0.0, 0.0, 1.0, 2.0], &[0.0, 3f32.ln(), 101.0, 102.0], 2);
        assert!((found - halves_from_quarters / 2.0).abs() < 1e-6, "{found}");
    }
}
