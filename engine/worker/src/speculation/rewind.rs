//! Takes a wrong draft out of a context.

use std::sync::atomic::AtomicBool;

use numaserve_llama::{Context, DecodeError, Model, StatePart, Token};

/// A KV cache can be cut anywhere, and our recurrent operators hold back a guess's updates. Any other state is copied
/// before a draft, and goes back to that copy.
pub(crate) struct Rewinder {
    needs_copy: bool,
    /// It is worth asking the context to hold back its updates.
    may_defer: bool,
    copy: Vec<u8>,
    marked: Option<usize>,
}

impl Rewinder {
    /// The context must know its layout.
    pub(crate) fn new(model: &Model, context: &Context) -> Self {
        let needs_copy = model.is_recurrent() || context.state_shape().row_bytes == 0;
        Self { needs_copy, may_defer: needs_copy, copy: Vec::new(), marked: None }
    }

    pub(crate) fn forget(&mut self) {
        self.marked = None;
    }

    /// The context holds `length` tokens, all of them right. False if there would be no way back.
    #[must_use]
    pub(crate) fn mark(&mut self, context: &mut Context, length: usize) -> bool {
        if self.needs_copy && self.marked != Some(length) {
            self.copy.resize(context.state_bytes(StatePart::Checkpoint), 0);
            self.marked = context.save_state(StatePart::Checkpoint, &mut self.copy).then_some(length);
        } else {
            self.marked = Some(length);
        }
        self.marked.is_some()
    }

    /// Computes a batch after `length` tokens, with a way back from its last `guesses`. It has logits for those and the
    /// token before.
    pub(crate) fn decode(
        &mut self,
        context: &mut Context,
        (length, batch, guesses): (usize, &[Token], usize),
        cancel: &AtomicBool,
    ) -> Result<(), DecodeError> {
        if guesses > 0 && self.may_defer {
            self.may_defer = context.decode_guesses(batch, guesses, cancel)?;
            (self.needs_copy, self.marked) = (!self.may_defer, self.may_defer.then_some(length));
            if self.may_defer {
                return Ok(());
            }
        }
        if guesses > 0 && !self.mark(context, length) {
            return Err(DecodeError::CannotRewind);
        }
        context.decode(batch, 1 + guesses, cancel).map(drop)
    }

    /// Keeps at most `length` tokens, and says how many. After `None`, clear the context.
    pub(crate) fn go_back(&self, context: &mut Context, length: usize) -> Option<usize> {
        let marked = self.marked.filter(|&marked| marked <= length)?;
        if self.needs_copy {
            context.rewind(marked, &self.copy).then_some(marked)
        } else {
            context.truncate(length).then_some(length)
        }
    }
}
