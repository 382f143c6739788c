//! The model's own probabilities, before any bias, penalty, temperature or grammar.

use numaserve_llama::{Model, Token};
use numaserve_protocol::Logprobs;

use crate::sampler::largest;

/// What OpenAI gives for a token that has no chance. JSON has no infinity.
const LEAST: f64 = -9999.0;

pub(super) struct Distribution {
    logits: Vec<f32>,
    log_total: f64,
    likeliest: Vec<usize>,
}

impl Distribution {
    pub(super) fn of(logits: &[f32], count: usize) -> Self {
        let mut ranked = largest(logits, count.max(1));
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        let top = ranked.first().map_or(0.0, |&(logit, _)| logit);
        let total: f64 = logits.iter().map(|&logit| f64::from((logit - top).exp())).sum();
        let likeliest = ranked.into_iter().take(count).map(|(_, index)| index).collect();
        Self { logits: logits.to_vec(), log_total: f64::from(top) + total.ln(), likeliest }
    }

    pub(super) fn describe(&self, token: Token, model: &Model) -> Logprobs {
        let logprob = |index: usize| {
            let bytes = model.piece(Token::try_from(index).expect("a vocabulary's ids are tokens"), true);
            #[expect(clippy::cast_possible_truncation, reason = "the logits had no more digits")]
            (bytes, (f64::from(self.logits[index]) - self.log_total).max(LEAST) as f32)
        };
        let tokens = std::iter::once(token.cast_unsigned() as usize).chain(self.likeliest.iter().copied());
        Logprobs::new(&Vec::from_iter(tokens.map(logprob)))
    }
}
