//! Takes a wrong draft out of a context.

use numaserve_llama::{Context, Model};

/// A KV cache can be cut anywhere. Any other state is copied before a draft, and goes back to that copy.
pub(crate) struct Rewinder {
    needs_copy: bool,
    copy: Vec<u8>,
    marked: Option<usize>,
}

impl Rewinder {
    /// The context must know its layout.
    pub(crate) fn new(model: &Model, context: &Context) -> Self {
        let needs_copy = model.is_recurrent() || context.state_shape().row_bytes == 0;
        Self { needs_copy, copy: Vec::new(), marked: None }
    }

    pub(crate) fn forget(&mut self) {
        self.marked = None;
    }

    /// The context holds `length` tokens, all of them right. False if there would be no way back.
    #[must_use]
    pub(crate) fn mark(&mut self, context: &mut Context, length: usize) -> bool {
        if self.needs_copy && self.marked != Some(length) {
            self.copy.resize(context.checkpoint_bytes(), 0);
            self.marked = context.save_checkpoint(&mut self.copy).then_some(length);
        } else {
            self.marked = Some(length);
        }
        self.marked.is_some()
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
