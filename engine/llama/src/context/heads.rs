//! Multi-token prediction heads: from a token and the hidden state before it, they guess the next token.

use std::sync::atomic::AtomicBool;

use super::drafts::KeptGraphs;
use super::{Context, DecodeError, StatePart};
use crate::error::caught;
use crate::operators::Shortlist;
use crate::{ContextSettings, LlamaError, MemoryUse, Model, Token, c_int, shim, sys};

/// Which of a batch's tokens leave a hidden state.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Hidden {
    None,
    Outputs,
    All,
}

impl Hidden {
    pub(super) fn rows(self, tokens: usize, outputs: usize) -> usize {
        match self {
            Self::None => 0,
            Self::Outputs => outputs,
            Self::All => tokens,
        }
    }
}

impl Context<'_> {
    /// Short of [`Hidden::All`], the last layer's feed-forward is skipped for tokens whose logits nobody reads.
    pub(super) fn set_hidden_states(&mut self, hidden: Hidden) -> Result<(), LlamaError> {
        let raw = self.raw.as_ptr();
        let (given, of_outputs_alone) = (hidden != Hidden::None, hidden != Hidden::All);
        // SAFETY: the context is live.
        let set = |sink| unsafe { shim::numaserve_set_hidden_states(raw, given, of_outputs_alone, sink) };
        self.hidden = (hidden, 0);
        // They lie in a buffer that is about to go.
        self.graphs = self.graphs.take().map(|_| KeptGraphs::new()).transpose()?;
        self.executor.lend(&AtomicBool::new(false), || caught(set)).map(drop)
    }

    /// Once it has [`Heads`], a row for each token of the last batch.
    pub fn hidden_states(&self) -> &[f32] {
        let length = self.hidden.1 * self.model.output_width();
        // SAFETY: the context is live.
        let start = unsafe { shim::numaserve_hidden_states(self.raw.as_ptr()) };
        if length == 0 || start.is_null() {
            return &[];
        }
        // SAFETY: the batch left that many rows. They stay until the next one, which `&self` holds off.
        unsafe { std::slice::from_raw_parts(start, length) }
    }
}

pub struct Heads<'model> {
    context: Context<'model>,
    /// They attend to the model's own cache, and keep none.
    pub borrow_memory: bool,
    /// While they compute, their operators have it.
    shortlist: Option<Shortlist>,
}

impl<'model> Heads<'model> {
    /// `model` holds the heads, and may be the target's own. The target's llama.cpp context is kept until they go.
    pub fn new(
        target: &mut Context<'model>,
        model: &'model Model,
        settings: &ContextSettings,
    ) -> Result<Self, LlamaError> {
        if model.output_width() != target.model.output_width() {
            return Err(LlamaError::new("they were made for a model of another width"));
        }
        let (ctx_other, ctx_type) = (target.raw.as_ptr(), sys::LLAMA_CONTEXT_TYPE_MTP);
        let adjust = |params| sys::llama_context_params { ctx_other, ctx_type, ..params };
        let mut context = Context::create(model, settings, Some(target), adjust)?;
        context.target = Some(target.raw.clone());
        context.set_hidden_states(Hidden::Outputs)?;
        // For an architecture whose heads it does not know, llama.cpp builds the whole model again.
        if std::ptr::eq(model, target.model)
            && context.memory_use()?.graph_tensors >= target.memory_use()?.graph_tensors
        {
            return Err(LlamaError::new("llama.cpp cannot compute this architecture's"));
        }
        target.set_hidden_states(Hidden::All)?;
        // SAFETY: the context is live.
        let borrow_memory = unsafe { shim::numaserve_borrows_memory(context.raw.as_ptr()) };
        let mut heads = Self { context, borrow_memory, shortlist: None };
        heads.begin_text(&[]);
        Ok(heads)
    }

    /// They guess among the common tokens, and those that they have seen since this call.
    pub fn begin_text(&mut self, prompt: &[Token]) {
        self.shortlist.insert(Shortlist::of_common_tokens(self.context.model.vocabulary_size())).add(prompt);
    }

    fn swap_shortlist(&mut self) {
        if let Some(planner) = &mut self.context.executor.planner {
            std::mem::swap(&mut planner.workspace.shortlist, &mut self.shortlist);
        }
    }

    /// Takes tokens from `position` on, each with the hidden state before it, in place of any that it has there.
    /// Gives the likeliest token and the hidden state after the last.
    pub fn follow(
        &mut self,
        position: usize,
        tokens: &[Token],
        hidden: &[f32],
        cancel: &AtomicBool,
    ) -> Result<(Token, Vec<f32>), DecodeError> {
        assert_eq!(hidden.len(), tokens.len() * self.context.model.output_width());
        if !self.borrow_memory && !self.context.truncate(position) {
            self.context.clear();
        }
        let mut positions = Vec::from_iter((position..position + tokens.len()).map(c_int));
        // llama.cpp only reads the rows.
        let (embd, pos) = (hidden.as_ptr().cast_mut(), positions.as_mut_ptr());
        self.shortlist.iter_mut().for_each(|shortlist| shortlist.add(tokens));
        self.swap_shortlist();
        let computed =
            self.context.compute_batch(tokens, 1, cancel, |batch| sys::llama_batch { embd, pos, ..batch });
        self.swap_shortlist();
        computed?;
        let guess = self.shortlist.as_ref().expect("it was given back").likeliest(self.context.logits());
        Ok((guess, self.context.hidden_states().to_vec()))
    }

    /// All that they have read.
    pub fn save(&mut self) -> Option<Vec<u8>> {
        let mut saved = vec![0; self.context.state_bytes(StatePart::Checkpoint)];
        self.context.save_state(StatePart::Checkpoint, &mut saved).then_some(saved)
    }

    /// After a failure, [forget](Self::forget).
    #[must_use]
    pub fn restore(&mut self, saved: &[u8]) -> bool {
        self.context.restore_state(StatePart::Checkpoint, saved)
    }

    /// Needed before a `position` that leaves a gap.
    pub fn forget(&mut self) {
        if !self.borrow_memory {
            self.context.clear();
        }
    }

    pub fn batch_tokens(&self) -> usize {
        self.context.batch_tokens
    }

    pub fn memory_use(&self) -> Result<MemoryUse, LlamaError> {
        self.context.memory_use()
    }
}
