//! Drafts from a model's own prediction heads, which read each token with the hidden state before it.

use std::sync::atomic::AtomicBool;

use numaserve_llama::{DecodeError, Heads, Token};

use super::likeliest;

pub(super) struct Predictor<'model> {
    heads: Heads<'model>,
    width: usize,
    /// What the heads hold before this position is right.
    start: usize,
    /// The tokens from there on.
    unread: Vec<Token>,
    /// The state before each of them, and the one after the last. Zeros stand for one that was never seen.
    hidden: Vec<f32>,
}

impl<'model> Predictor<'model> {
    pub(super) fn new(heads: Heads<'model>, width: usize) -> Self {
        Self { heads, width, start: 0, unread: Vec::new(), hidden: vec![0.0; width] }
    }

    /// A new text begins, which shares `length` tokens with the last.
    pub(super) fn begin(&mut self, length: usize) {
        match length.checked_sub(self.start).filter(|_| length > 0) {
            Some(kept) => {
                self.unread.truncate(kept);
                self.hidden.truncate((self.unread.len() + 1) * self.width);
            }
            None => self.restart_at(length),
        }
    }

    /// The model has computed `tokens` from `position` on, and left these states.
    pub(super) fn observe(
        &mut self,
        position: usize,
        tokens: &[Token],
        hidden: &[f32],
        cancel: &AtomicBool,
    ) -> Result<(), DecodeError> {
        self.begin(position);
        if position > self.start + self.unread.len() {
            // The tokens between came from the prompt cache, which keeps no hidden states.
            self.heads.forget();
            self.restart_at(position);
        }
        self.unread.extend(tokens);
        self.hidden.extend(&hidden[..tokens.len() * self.width]);
        let batch = self.heads.batch_tokens();
        if self.heads.borrow_memory {
            self.pass(self.unread.len());
        } else if self.unread.len() >= batch {
            self.heads.follow(
                self.start,
                &self.unread[..batch],
                &self.hidden[..batch * self.width],
                cancel,
            )?;
            self.pass(batch);
        }
        Ok(())
    }

    /// `token` comes after all that was observed.
    pub(super) fn draft(
        &mut self,
        token: Token,
        length: usize,
        cancel: &AtomicBool,
    ) -> Result<Vec<Token>, DecodeError> {
        let tokens = [&self.unread[..], &[token]].concat();
        let (logits, mut hidden) = self.heads.follow(self.start, &tokens, &self.hidden, cancel)?;
        let mut draft = vec![likeliest(logits)];
        self.pass(self.unread.len());
        while draft.len() < length {
            let position = self.start + if self.heads.borrow_memory { 0 } else { draft.len() };
            let (logits, next) = self.heads.follow(position, &draft[draft.len() - 1..], &hidden, cancel)?;
            draft.push(likeliest(logits));
            hidden = next;
        }
        Ok(draft)
    }

    /// After a batch of the heads' own that did not finish.
    pub(super) fn forget(&mut self) {
        self.heads.forget();
        self.restart_at(0);
    }

    fn pass(&mut self, count: usize) {
        self.start += count;
        self.unread.drain(..count);
        self.hidden.drain(..count * self.width);
    }

    fn restart_at(&mut self, position: usize) {
        (self.start, self.unread, self.hidden) = (position, Vec::new(), vec![0.0; self.width]);
    }
}
