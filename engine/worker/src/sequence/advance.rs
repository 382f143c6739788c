//! Goes on from a generated token: by that one, and by as much of a draft as proves right.

use std::sync::atomic::AtomicBool;
use std::time::Instant;

use numaserve_llama::{DecodeError, Token};

use super::Sequence;
use crate::speculation::{Drafter, Drafting, Rewinder};

/// Beyond this, they leave a batch too little room for a draft, and get one of their own.
const MOST_REPLAYED_TOKENS: usize = 8;

pub(super) struct Speculation<'model> {
    pub drafter: Drafter<'model>,
    pub rewinder: Rewinder,
    /// Accepted tokens that were lost when the state was restored from its copy. The next batch starts with them.
    pub replayed: Vec<Token>,
    drafted: Drafted,
}

/// Counts of tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Drafted {
    pub checked: usize,
    pub accepted: usize,
}

impl<'model> Sequence<'model> {
    /// The context must have room for the logits of `most_tokens` and one more.
    pub fn speculating(
        mut self,
        drafting: Drafting<'model>,
        most_tokens: usize,
    ) -> Result<Self, DecodeError> {
        self.speculation = Some(Speculation {
            drafter: Drafter::new(self.model, drafting, most_tokens, !self.cache.is_off())?,
            rewinder: Rewinder::new(self.model, &self.context),
            replayed: Vec::new(),
            drafted: Drafted::default(),
        });
        Ok(self)
    }

    /// For tests, whose drafts must not depend on the clock: each is as long as `schedule` says for the text's length.
    pub fn schedule_drafts(&mut self, schedule: fn(usize) -> usize) {
        if let Some(speculation) = &mut self.speculation {
            speculation.drafter.schedule = Some(schedule);
        }
    }

    /// Whether [`Self::advance`] has a use for the tokens that a grammar forces.
    pub(crate) fn wants_forced_tokens(&self) -> bool {
        self.speculation.as_ref().is_some_and(|speculation| speculation.drafter.reads_text())
            && self.first_image.is_none()
    }

    /// Computes the accepted tokens that the context has lost, in a batch that is short enough to be exact.
    pub(super) fn replay(&mut self, cancel: &AtomicBool) -> Result<(), DecodeError> {
        let replayed = self.speculation.as_mut().map(|speculation| std::mem::take(&mut speculation.replayed));
        self.append(&replayed.unwrap_or_default(), 0, cancel)
    }

    /// Since the last call. `None` without speculation.
    pub fn take_drafted(&mut self) -> Option<Drafted> {
        self.speculation.as_mut().map(|speculation| std::mem::take(&mut speculation.drafted))
    }

    /// Adds `token`, and calls `draw` with logits from one to `most_draws` times, each time for the token after the
    /// last that it gave. Gives that last one, which is not yet added. `None` ends the answer.
    /// `forced` is what a grammar says will probably follow `token`.
    pub fn advance<E: From<DecodeError>>(
        &mut self,
        (token, forced): (Token, &[Token]),
        most_draws: usize,
        cancel: &AtomicBool,
        mut draw: impl FnMut(&mut [f32]) -> Result<Option<Token>, E>,
    ) -> Result<Option<Token>, E> {
        if self
            .speculation
            .as_ref()
            .is_some_and(|speculation| speculation.replayed.len() > MOST_REPLAYED_TOKENS)
        {
            self.replay(cancel)?;
        }
        let Some(mut speculation) = self.speculation.take_if(|_| self.first_image.is_none()) else {
            return draw(self.push(token, cancel)?);
        };
        let next = self.check_draft(&mut speculation, (token, forced), most_draws - 1, cancel, draw);
        self.speculation = Some(speculation);
        next
    }

    fn check_draft<E: From<DecodeError>>(
        &mut self,
        Speculation { drafter, rewinder, replayed, drafted }: &mut Speculation<'model>,
        (token, forced): (Token, &[Token]),
        room: usize,
        cancel: &AtomicBool,
        mut draw: impl FnMut(&mut [f32]) -> Result<Option<Token>, E>,
    ) -> Result<Option<Token>, E> {
        assert!(self.intact, "a prefill must follow a failed batch");
        let room = room.min(self.context.room_for_draft().saturating_sub(1 + replayed.len()));
        let draft = drafter.draft((token, forced), room, cancel)?;
        let (started, held, first, guessed) =
            (Instant::now(), self.tokens.len(), replayed.len(), draft.tokens.len());
        let batch = Vec::from_iter(replayed.drain(..).chain([token]).chain(draft.tokens.iter().copied()));
        self.intact = false;
        rewinder.decode(&mut self.context, (held, &batch, guessed), cancel)?;
        let mut took = started.elapsed();

        let (mut accepted, mut next) = (0, None);
        for row in self.context.logits().chunks_exact_mut(self.model.vocabulary_size()) {
            next = draw(row)?;
            if next.is_none() || next.as_ref() != batch.get(first + 1 + accepted) {
                break;
            }
            accepted += 1;
        }

        let (right, started) = (&batch[..first + 1 + accepted], Instant::now());
        drafter.observe(held + first, &right[first..], (&self.context, first), cancel)?;
        let kept = if accepted == guessed {
            right.len()
        } else {
            rewinder.go_back(&mut self.context, held + right.len()).ok_or(DecodeError::CannotRewind)? - held
        };
        took += started.elapsed();
        self.record_batch(&right[..kept]);
        replayed.extend(&right[kept..]);
        drafter.learn(&draft, accepted, next, (guessed > 0 || first == 0).then_some(took));
        drafted.checked += guessed;
        drafted.accepted += accepted;
        Ok(next)
    }
}
