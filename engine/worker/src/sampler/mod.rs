//! Picks each token, with llama.cpp's rules in llama.cpp's order: bias, penalties, `top_k`, `top_p`, `min_p`
//! and temperature. llama.cpp's own chain sorts the vocabulary when `top_k` is off, and this never does.

mod draw;

use std::collections::{HashMap, VecDeque};

use numaserve_llama::{Model, Token};
use numaserve_protocol::Sampling;

pub(crate) use draw::largest;
use draw::{Drawer, Rules};

/// How far back `repeat_penalty` looks.
const RECENT_TOKENS: usize = 64;

pub(crate) struct SamplerDefaults {
    rules: Rules,
    repeat_penalty: f32,
    suppressed: Vec<Token>,
    endings: Vec<Token>,
}

impl SamplerDefaults {
    /// What the model's file asks for, and else what stock llama.cpp uses.
    pub(crate) fn of(model: &Model) -> Self {
        Self {
            rules: Rules {
                temperature: model.metadata(c"general.sampling.temp").unwrap_or(0.8),
                top_k: model.metadata::<i64>(c"general.sampling.top_k").unwrap_or(40).try_into().unwrap_or(0),
                top_p: model.metadata(c"general.sampling.top_p").unwrap_or(0.95),
                min_p: model.metadata(c"general.sampling.min_p").unwrap_or(0.05),
            },
            repeat_penalty: model.metadata(c"general.sampling.penalty_repeat").unwrap_or(1.0),
            suppressed: model.suppressed_tokens().to_vec(),
            endings: (0..)
                .take(model.vocabulary_size())
                .filter(|&token| model.ends_generation(token))
                .collect(),
        }
    }
}

pub(crate) struct Sampler<'a> {
    request: &'a Sampling,
    drawer: Drawer,
    biases: Vec<(Token, f32)>,
    repeat_penalty: f32,
    recent: VecDeque<Token>,
    /// How often each token is in the answer so far.
    counts: HashMap<Token, f32>,
}

impl<'a> Sampler<'a> {
    /// Each `choice` of a request draws differently.
    pub(crate) fn new(
        request: &'a Sampling,
        defaults: &SamplerDefaults,
        prompt: &[Token],
        choice: usize,
    ) -> Self {
        let rules = Rules {
            temperature: request.temperature.unwrap_or(defaults.rules.temperature),
            top_k: request.top_k.unwrap_or(defaults.rules.top_k),
            top_p: request.top_p.unwrap_or(defaults.rules.top_p),
            min_p: request.min_p.unwrap_or(defaults.rules.min_p),
        };
        let banned = defaults.suppressed.iter().chain(defaults.endings.iter().filter(|_| request.ignore_eos));
        let asked = request.logit_bias.iter().filter_map(|(id, &bias)| Some((id.parse().ok()?, bias)));
        // llama.cpp's clients ask for a random seed with -1.
        let seed =
            request.seed.filter(|&seed| seed != -1).map_or_else(|| fastrand::u64(..), i64::cast_unsigned);
        Self {
            request,
            drawer: Drawer::new(rules, seed.wrapping_add((choice as u64) << 32)),
            biases: asked.chain(banned.map(|&token| (token, f32::NEG_INFINITY))).collect(),
            repeat_penalty: request.repeat_penalty.unwrap_or(defaults.repeat_penalty),
            recent: prompt[prompt.len().saturating_sub(RECENT_TOKENS)..].iter().copied().collect(),
            counts: HashMap::new(),
        }
    }

    /// From logits that were [adjusted](Self::adjust).
    pub(crate) fn draw(&mut self, logits: &[f32]) -> Token {
        Token::try_from(self.drawer.draw(logits)).expect("a vocabulary's ids are tokens")
    }

    pub(crate) fn accept(&mut self, token: Token) {
        if self.recent.len() == RECENT_TOKENS {
            self.recent.pop_front();
        }
        self.recent.push_back(token);
        if self.penalties() != [0.0; 2] {
            *self.counts.entry(token).or_default() += 1.0;
        }
    }

    fn penalties(&self) -> [f32; 2] {
        [self.request.frequency_penalty, self.request.presence_penalty].map(Option::unwrap_or_default)
    }

    pub(crate) fn adjust(&self, logits: &mut [f32]) {
        let mut change = |token: Token, to: &dyn Fn(f32) -> f32| {
            if let Some(logit) = usize::try_from(token).ok().and_then(|index| logits.get_mut(index)) {
                *logit = to(*logit);
            }
        };
        self.biases.iter().for_each(|&(token, bias)| change(token, &|logit| logit + bias));
        let mut recent = Vec::from(self.recent.clone());
        recent.sort_unstable();
        recent.dedup();
        let penalty = self.repeat_penalty;
        recent
            .into_iter()
            .for_each(|token| change(token, &|l| if l > 0.0 { l / penalty } else { l * penalty }));
        let [frequency_penalty, presence_penalty] = self.penalties();
        for (&token, count) in &self.counts {
            change(token, &|logit| logit - count * frequency_penalty - presence_penalty);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn greedy_answer(request: Sampling, prompt: &[Token]) -> Vec<Token> {
        let rules = Rules { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0 };
        let defaults = SamplerDefaults { rules, repeat_penalty: 1.0, suppressed: vec![4], endings: vec![0] };
        let mut sampler = Sampler::new(&request, &defaults, prompt, 0);
        let next = |mut logits: [f32; 5]| {
            sampler.adjust(&mut logits);
            let token = sampler.draw(&logits);
            sampler.accept(token);
            token
        };
        [[3.0, 2.5, 1.2, -1.0, 9.0]; 5].map(next).into()
    }

    #[test]
    fn biases_and_penalties_move_the_choice() {
        let plain = Sampling::default;
        assert_eq!(greedy_answer(plain(), &[]), [0; 5]);
        assert_eq!(greedy_answer(Sampling { ignore_eos: true, ..plain() }, &[]), [1; 5]);
        assert_eq!(
            greedy_answer(Sampling { logit_bias: [("3".into(), 5.0)].into(), ..plain() }, &[]),
            [3; 5]
        );
        assert_eq!(greedy_answer(Sampling { presence_penalty: Some(1.0), ..plain() }, &[0]), [0, 1, 0, 0, 0]);
        assert_eq!(
            greedy_answer(Sampling { frequency_penalty: Some(1.0), ..plain() }, &[0]),
            [0, 1, 0, 1, 2]
        );
        assert_eq!(
            greedy_answer(Sampling { repeat_penalty: Some(2.0), ..plain() }, &[0, 0]),
            [1, 0, 0, 0, 0]
        );
    }
}
