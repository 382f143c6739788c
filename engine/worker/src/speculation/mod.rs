//! Speculative decoding: guesses at the next few tokens, which the model then checks in one batch.
//!
//! Every token is still drawn from the model's own logits, by the request's sampler and grammar. A guess only
//! decides whether the next row of logits is there already, so drafts cannot change what is sampled.

mod governor;
mod lookup;
mod predictor;
mod rewind;
mod small_model;

use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use numaserve_llama::{Context, DecodeError, Heads, Model, Token};

use crate::sampler::largest;
use governor::{Governor, Mean};
use lookup::Lookup;
use predictor::Predictor;
pub(crate) use rewind::Rewinder;
use small_model::SmallModel;

/// The shortest match of each kind of looked-up guess, and its odds until some have been seen.
const MATCHES: [(usize, f64); 7] =
    [(2, 0.3), (3, 0.4), (4, 0.5), (6, 0.6), (8, 0.75), (12, 0.85), (20, 0.93)];
/// Of a model's first guess, and of its later ones.
const MODEL_ODDS: [f64; 2] = [0.7, 0.6];

/// What a drafter is made of.
pub enum Drafting<'model> {
    Lookup,
    SmallModel(&'model Model, Context<'model>),
    Heads(Heads<'model>),
}

enum Source<'model> {
    Lookup(Lookup),
    SmallModel(SmallModel<'model>),
    Heads(Predictor<'model>),
}

pub(crate) struct Drafter<'model> {
    model: &'model Model,
    source: Source<'model>,
    governor: Governor,
    /// In place of the governor's lengths, by the length of the text.
    pub(crate) schedule: Option<fn(usize) -> usize>,
    most_tokens: usize,
    /// By kind of guess.
    odds: Vec<Mean>,
    /// The prompt, and the answer so far.
    text: Vec<Token>,
    prompt_tokens: usize,
}

pub(crate) struct Draft {
    /// With its kind. A lookup is free, so it has more than are checked, and learns from all.
    guesses: Vec<(Token, usize)>,
    length: usize,
    took: Duration,
}

impl Draft {
    pub(crate) fn tokens(&self) -> impl ExactSizeIterator<Item = Token> {
        self.guesses[..self.length].iter().map(|&(token, _)| token)
    }

    pub(crate) fn withdraw(&mut self) {
        self.length = 0;
    }
}

fn likeliest(logits: &[f32]) -> Token {
    largest(logits, 1).first().and_then(|&(_, index)| index.try_into().ok()).unwrap_or(0)
}

impl<'model> Drafter<'model> {
    pub(crate) fn new(
        model: &'model Model,
        drafting: Drafting<'model>,
        most_tokens: usize,
    ) -> Result<Self, DecodeError> {
        let source = match drafting {
            Drafting::Lookup => Source::Lookup(Lookup::default()),
            Drafting::SmallModel(small, context) => Source::SmallModel(SmallModel::new(small, context)?),
            Drafting::Heads(heads) => Source::Heads(Predictor::new(heads, model.output_width())),
        };
        let odds = match source {
            Source::Lookup(_) => MATCHES.map(|(_, odds)| Mean::guessed(odds)).into(),
            _ => MODEL_ODDS.map(Mean::guessed).into(),
        };
        let governor = Governor::new(most_tokens);
        Ok(Self {
            model,
            source,
            governor,
            schedule: None,
            most_tokens,
            odds,
            text: Vec::new(),
            prompt_tokens: 0,
        })
    }

    /// Nothing that was read for one scope is reused for another.
    pub(crate) fn begin(&mut self, prompt: &[Token], is_same_scope: bool) {
        if self.text.len() > self.prompt_tokens {
            self.governor.answered(self.text.len() - self.prompt_tokens);
        }
        let reusable = if is_same_scope { prompt } else { &[] };
        match &mut self.source {
            Source::Lookup(lookup) => lookup.clear(),
            Source::SmallModel(small) => small.begin(reusable),
            Source::Heads(predictor) => {
                predictor.begin(self.text.iter().zip(reusable).take_while(|(old, new)| old == new).count());
            }
        }
        (self.text, self.prompt_tokens) = (prompt.into(), prompt.len());
    }

    /// The model has computed `tokens` from `position` on. They were its last batch from the row `first` on.
    pub(crate) fn observe(
        &mut self,
        position: usize,
        tokens: &[Token],
        (context, first): (&Context, usize),
        cancel: &AtomicBool,
    ) -> Result<(), DecodeError> {
        let Source::Heads(predictor) = &mut self.source else { return Ok(()) };
        let hidden = &context.hidden_states()[first * self.model.output_width()..];
        predictor.observe(position, tokens, hidden, cancel).inspect_err(|_| predictor.forget())
    }

    /// What is worth checking after `token`: at most `room` guesses, and often none.
    pub(crate) fn draft(
        &mut self,
        token: Token,
        room: usize,
        cancel: &AtomicBool,
    ) -> Result<Draft, DecodeError> {
        self.text.push(token);
        let (text, most, mut started) = (&self.text, room.min(self.most_tokens), Instant::now());
        let length_for = |kinds: &[usize], catch_up_seconds| {
            let odds = Vec::from_iter(kinds.iter().take(most).map(|&kind| self.odds[kind].value));
            match self.schedule {
                None => self.governor.length(&odds, catch_up_seconds),
                Some(schedule) => schedule(text.len()).min(odds.len()),
            }
        };
        let mut kinds = Vec::from_iter((0..most).map(|index| usize::from(index > 0)));
        let (tokens, length) = match &mut self.source {
            Source::Lookup(lookup) => {
                let (matched, tokens) = lookup.guess(text, most + 1).unwrap_or_default();
                let kind = |index| MATCHES.partition_point(|&(least, _)| least <= matched + index) - 1;
                kinds = (0..tokens.len()).map(kind).collect();
                (tokens, length_for(&kinds, 0.0))
            }
            Source::SmallModel(small) => match length_for(&kinds, small.catch_up_seconds(text)) {
                0 => (Vec::new(), 0),
                length => {
                    small.catch_up(text, cancel)?;
                    started = Instant::now();
                    (small.draft(text, length, cancel)?, length)
                }
            },
            Source::Heads(predictor) => match length_for(&kinds, 0.0) {
                0 => (Vec::new(), 0),
                length => {
                    (predictor.draft(token, length, cancel).inspect_err(|_| predictor.forget())?, length)
                }
            },
        };
        let known = tokens.into_iter().take_while(|&token| self.model.has_token(token));
        let guesses = Vec::from_iter(known.zip(kinds));
        Ok(Draft { length: length.min(guesses.len()), guesses, took: started.elapsed() })
    }

    /// `accepted` of the guesses were drawn and then `next`, unless the answer ended. Checking them `took` that long,
    /// if the step was a fair sample.
    pub(crate) fn learn(
        &mut self,
        draft: &Draft,
        accepted: usize,
        next: Option<Token>,
        took: Option<Duration>,
    ) {
        self.text.extend(draft.tokens().take(accepted));
        for (&(guess, kind), drawn) in draft.guesses.iter().zip(draft.tokens().take(accepted).chain(next)) {
            self.odds[kind].observe(f64::from(guess == drawn));
        }
        took.into_iter()
            .for_each(|took| self.governor.stepped(draft.length, (draft.took + took).as_secs_f64()));
    }
}
