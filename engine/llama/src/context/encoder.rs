//! Models that give one vector for a whole text: embeddings, and a reranker's score.

use std::num::NonZeroUsize;
use std::sync::atomic::AtomicBool;

use super::{Context, DecodeError, SEQUENCE};
use crate::error::caught;
use crate::{ContextSettings, LlamaError, MemoryUse, Model, Token, shim, sys};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Generate,
    Embed,
    Rerank,
}

impl Model {
    /// By the pooling that its file names.
    pub fn purpose(&self) -> Purpose {
        match self.architecture_metadata("pooling_type") {
            None | Some(sys::LLAMA_POOLING_TYPE_NONE) => Purpose::Generate,
            Some(sys::LLAMA_POOLING_TYPE_RANK) => Purpose::Rerank,
            Some(_) => Purpose::Embed,
        }
    }

    /// Whether it tells the two texts of a pair apart by an embedding, as BERT does.
    pub fn has_segments(&self) -> bool {
        // SAFETY: the model is live.
        unsafe { shim::numaserve_has_segments(self.as_ptr()) }
    }
}

pub struct Encoder<'model>(Context<'model>);

impl<'model> Encoder<'model> {
    /// Every token attends to every other, so an input is one batch, of at most `settings.tokens`.
    pub fn new(model: &'model Model, settings: ContextSettings) -> Result<Self, LlamaError> {
        assert_ne!(model.purpose(), Purpose::Generate);
        let most_outputs = NonZeroUsize::new(settings.tokens).unwrap_or(NonZeroUsize::MIN);
        let settings = ContextSettings { batch_tokens: settings.tokens, most_outputs, ..settings };
        Context::create(model, &settings, None, |params| sys::llama_context_params {
            embeddings: true,
            ..params
        })
        .map(Self)
    }

    /// The tokens from `in_first` on are the second text of a pair.
    pub fn encode(
        &mut self,
        tokens: &[Token],
        in_first: usize,
        cancel: &AtomicBool,
    ) -> Result<&[f32], DecodeError> {
        let model = self.0.model;
        let mut rows = (in_first < tokens.len() && model.has_segments())
            .then(|| self.pair(tokens, in_first))
            .transpose()?;
        let as_rows = |batch| match &mut rows {
            Some(rows) => sys::llama_batch { token: std::ptr::null_mut(), embd: rows.as_mut_ptr(), ..batch },
            None => batch,
        };
        self.0.clear();
        self.0.compute_batch(tokens, tokens.len(), cancel, as_rows)?;
        // SAFETY: the context is live.
        let vector = unsafe { sys::llama_get_embeddings_seq(self.0.raw.as_ptr(), SEQUENCE) };
        assert!(!vector.is_null(), "a model that pools leaves a vector");
        let length = if model.purpose() == Purpose::Rerank { 1 } else { model.output_width() };
        // SAFETY: pooling left at least that many. They stay until the next batch, which `&mut self` holds off.
        Ok(unsafe { std::slice::from_raw_parts(vector, length) })
    }

    fn pair(&self, tokens: &[Token], in_first: usize) -> Result<Vec<f32>, LlamaError> {
        let model = self.0.model;
        assert!(model.has_weights() && tokens.iter().all(|&token| model.has_token(token)));
        // SAFETY: the model is live.
        let width = crate::count(unsafe { sys::llama_model_n_embd(model.as_ptr()) });
        let mut rows = vec![0.0; tokens.len() * width];
        let (model, target) = (model.as_ptr(), rows.as_mut_ptr());
        // SAFETY: the model has both tables and these tokens, and there is a row for each.
        caught(|sink| unsafe {
            shim::numaserve_embed_pair(model, tokens.as_ptr(), tokens.len(), in_first, target, sink)
        })?;
        Ok(rows)
    }

    pub fn memory_use(&self) -> Result<MemoryUse, LlamaError> {
        self.0.memory_use()
    }
}
