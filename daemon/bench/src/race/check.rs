//! Whether our kernels agree with llama.cpp's own code well enough for their speed to mean anything.

use numaserve_protocol::measure::Divergence;
use serde::{Deserialize, Serialize};

use crate::BenchError;

/// Rounding alone costs a trained model up to a few hundredths, most where it tips the choice of an expert.
/// A wrong prediction costs several nats.
const MOST_DIVERGENCE: f64 = 0.1;
/// A model with flat predictions, such as one of random weights, stays below that even when it is wrong.
const MOST_SHARE_OF_UNRELATED: f64 = 0.05;

/// A check that was passed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Check {
    pub prefill_divergence: f64,
    pub decode_divergence: f64,
    pub limit: f64,
}

impl Check {
    pub(crate) fn pass(Divergence { prefill, decode, unrelated }: Divergence) -> Result<Self, BenchError> {
        let limit = MOST_DIVERGENCE.min(MOST_SHARE_OF_UNRELATED * unrelated);
        match [("prefill", prefill), ("decode", decode)].into_iter().find(|&(_, found)| found > limit) {
            Some((phase, divergence)) => Err(BenchError::Incorrect { phase, divergence, limit }),
            None => Ok(Self { prefill_divergence: prefill, decode_divergence: decode, limit }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_holds_in_both_phases_and_tightens_for_flat_predictions() {
        let passes =
            |prefill, decode, unrelated| Check::pass(Divergence { prefill, decode, unrelated }).is_ok();
        assert!(passes(0.03, 0.03, 10.0));
        assert!(!passes(0.2, 0.03, 10.0));
        assert!(!passes(0.03, 0.2, 10.0));
        assert!(!passes(0.03, 0.03, 0.04));
    }
}
