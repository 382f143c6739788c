//! The tokens that a context holds, and the reuse of their prefix by the next prompt.

use std::sync::atomic::AtomicBool;

use numaserve_llama::{BATCH_TOKENS, Context, ContextSettings, DecodeError, LlamaError, Model, Token};

/// The next turn often changes a prompt's last few tokens, such as an opened thinking block.
const TOKENS_AFTER_CHECKPOINT: usize = 8;

pub struct Sequence<'model> {
    model: &'model Model,
    context: Context<'model>,
    tokens: Vec<Token>,
    /// False after a batch that did not finish, which leaves its tokens in a recurrent state.
    intact: bool,
    /// For models that cannot rewind: the state after the first `checkpoint_length` tokens, if that is not zero.
    checkpoint: Vec<u8>,
    checkpoint_length: usize,
}

impl<'model> Sequence<'model> {
    pub fn new(model: &'model Model, settings: &ContextSettings) -> Result<Self, LlamaError> {
        let context = Context::new(model, settings)?;
        Ok(Self {
            model,
            context,
            tokens: Vec::new(),
            intact: true,
            checkpoint: Vec::new(),
            checkpoint_length: 0,
        })
    }

    /// Makes the sequence equal to `prompt`. Gives how many tokens were reused, and the next token's logits.
    pub fn prefill(
        &mut self,
        prompt: &[Token],
        cancel: &AtomicBool,
    ) -> Result<(usize, &mut [f32]), DecodeError> {
        let common = self.tokens.iter().zip(prompt).take_while(|(held, wanted)| held == wanted).count();
        // The last token is always computed, for its logits.
        self.rewind(common.min(prompt.len() - 1));
        let reused = self.tokens.len();

        let needs_checkpoint = self.model.is_recurrent() || self.model.sliding_window().is_some();
        let checkpoint_length = prompt.len().saturating_sub(TOKENS_AFTER_CHECKPOINT);
        if needs_checkpoint && checkpoint_length > reused {
            self.append_all(&prompt[reused..checkpoint_length], cancel)?;
            self.context.save_partial_state(&mut self.checkpoint);
            self.checkpoint_length = checkpoint_length;
        }
        let rest = &prompt[self.tokens.len()..];
        let (body, tail) = rest.split_at((rest.len() - 1) / BATCH_TOKENS * BATCH_TOKENS);
        self.append_all(body, cancel)?;
        Ok((reused, self.append(tail, 1, cancel)?))
    }

    /// Adds one generated token, and gives the next one's logits.
    pub fn push(&mut self, token: Token, cancel: &AtomicBool) -> Result<&mut [f32], DecodeError> {
        assert!(self.intact, "a prefill must follow a failed batch");
        self.append(&[token], 1, cancel)
    }

    pub fn clear(&mut self) {
        self.context.clear();
        self.tokens.clear();
        (self.intact, self.checkpoint_length) = (true, 0);
    }

    fn append_all(&mut self, tokens: &[Token], cancel: &AtomicBool) -> Result<(), DecodeError> {
        tokens.chunks(BATCH_TOKENS).try_for_each(|batch| self.append(batch, 0, cancel).map(drop))
    }

    fn append(
        &mut self,
        batch: &[Token],
        outputs: usize,
        cancel: &AtomicBool,
    ) -> Result<&mut [f32], DecodeError> {
        self.intact = false;
        let logits = self.context.decode(batch, outputs, cancel)?;
        self.intact = true;
        self.tokens.extend(batch);
        Ok(logits)
    }

    /// Goes back to `length` tokens, or to the nearest earlier point that this model can reach.
    fn rewind(&mut self, length: usize) {
        if self.intact && length == self.tokens.len() {
            return;
        }
        if self.checkpoint_length > length {
            self.checkpoint_length = 0;
        }
        let reached = if self.can_truncate(length) {
            Some(length)
        } else {
            Some(self.checkpoint_length)
                .filter(|&at| at > 0 && self.context.restore_partial_state(&self.checkpoint))
        };
        match reached.filter(|&length| self.context.truncate(length)) {
            Some(length) => {
                self.tokens.truncate(length);
                self.intact = true;
            }
            None => self.clear(),
        }
    }

    /// Whether every layer still holds all that the token at `length` looks back at.
    fn can_truncate(&self, length: usize) -> bool {
        let needed = self.model.sliding_window().map_or(0, |window| length.saturating_sub(window));
        !self.model.is_recurrent() && self.context.oldest_position().is_some_and(|oldest| oldest <= needed)
    }
}
