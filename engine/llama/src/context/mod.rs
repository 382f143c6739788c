//! One sequence's state in a model, and the calls that advance or rewind it.
//!
//! It may use `model`, `executor` and all that they use. Nothing else in the crate uses it.

mod drafts;
mod encoder;
mod heads;
mod projector;
mod state;
mod timing;

use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;

use numaserve_kernels::MOST_EXACT_TOKENS;

use crate::error::caught;
use crate::executor::Executor;
use crate::lending::{Borrowed, Lenders, Siblings};
use crate::log::explained;
use crate::{ContextSettings, LlamaError, MemoryUse, Model, Token, c_int, count, shim, sys};
use drafts::KeptGraphs;
pub use encoder::{Encoder, Purpose};
pub use heads::Heads;
pub use projector::Projector;
use state::Layout;
pub use state::{StatePart, StateShape};
pub use timing::PartTimes;

const SEQUENCE: sys::llama_seq_id = 0;

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    /// The batch may have left traces: only a rewind or [`Context::clear`] makes the state right again.
    #[error("cancelled")]
    Cancelled,
    #[error("the model's state could not be taken back after a draft; turn `speculation` off")]
    CannotRewind,
    #[error("the model gave numbers that are not finite; try a finer quantization")]
    NotFinite,
    #[error(transparent)]
    Failed(#[from] LlamaError),
}

pub struct Context<'model> {
    /// It comes before the executor, and so is dropped before the thread pools that it points at.
    raw: Rc<Raw>,
    /// A context that this one reads.
    target: Option<Rc<Raw>>,
    model: &'model Model,
    executor: Executor,
    /// For a context that drafts or checks drafts, whose batches keep changing their length.
    graphs: Option<KeptGraphs>,
    /// How many rows of logits the last batch left.
    outputs: usize,
    /// How many rows of hidden states a batch leaves, and how many the last one did.
    hidden: (heads::Hidden, usize),
    batch_tokens: usize,
    most_outputs: usize,
    layout: Layout,
}

impl<'model> Context<'model> {
    pub fn new(model: &'model Model, settings: &ContextSettings) -> Result<Self, LlamaError> {
        Self::create(model, settings, None, |params| params)?.finishing_outputs_alone()
    }

    /// A context that takes turns with this one, on its threads.
    pub fn beside(&self, model: &'model Model, settings: &ContextSettings) -> Result<Self, LlamaError> {
        Self::create(model, settings, Some(self), |params| params)?.finishing_outputs_alone()
    }

    /// Without our kernels the model is the reference, and runs as llama.cpp would run it.
    fn finishing_outputs_alone(mut self) -> Result<Self, LlamaError> {
        if self.model.kernels().is_some() {
            self.set_hidden_states(heads::Hidden::None)?;
        }
        Ok(self)
    }

    fn create(
        model: &'model Model,
        settings: &ContextSettings,
        beside: Option<&Self>,
        adjust: impl FnOnce(sys::llama_context_params) -> sys::llama_context_params,
    ) -> Result<Self, LlamaError> {
        let size = |value: usize| {
            u32::try_from(value).map_err(|_| LlamaError::new(format!("{value} tokens are too many")))
        };
        let batch_tokens = settings.batch_tokens;
        let (n_ctx, n_batch) = (size(settings.tokens.max(batch_tokens))?, size(batch_tokens)?);
        let n_outputs_max = size(settings.most_outputs.get())?;
        let cache_type = settings.cache_type.code();
        assert!(beside.is_none_or(|other| other.model.split() == model.split()), "they share their threads");
        let mut executor =
            Executor::new(settings, model.kernels(), model.split(), beside.map(|other| &other.executor))?;
        let [(decode_pool, decode_threads), (batch_pool, batch_threads)] =
            [1, batch_tokens].map(|tokens| executor.pool(tokens));
        // SAFETY: the model outlives the context, and the constructor catches its own exceptions.
        let create = || unsafe {
            let params = sys::llama_context_params {
                n_ctx,
                n_batch,
                n_ubatch: n_batch,
                n_seq_max: 1,
                n_outputs_max,
                n_threads: c_int(decode_threads),
                n_threads_batch: c_int(batch_threads),
                type_k: cache_type,
                type_v: cache_type,
                swa_full: false,
                ..sys::llama_context_default_params()
            };
            NonNull::new(sys::llama_init_from_model(model.as_ptr(), adjust(params)))
        };
        let raw = executor
            .lend(&AtomicBool::new(false), || explained("llama.cpp could not make a context", create))?;
        // Told of no pool, llama.cpp would put ours to sleep before every graph.
        // SAFETY: the context is live, and is dropped before the pools.
        unsafe { sys::llama_attach_threadpool(raw.as_ptr(), decode_pool, batch_pool) };
        if let Some((mut adapter, mut scale)) = model.adapter() {
            // SAFETY: the adapter is the model's, and the call copies the one pointer and the one scale.
            unsafe { sys::llama_set_adapters_lora(raw.as_ptr(), &mut adapter, 1, &mut scale) };
        }
        let hidden = (heads::Hidden::None, 0);
        let has_drafts = beside.is_some() || n_outputs_max > 1 && model.purpose() == Purpose::Generate;
        Ok(Self {
            raw: Rc::new(Raw(raw)),
            target: None,
            model,
            graphs: (has_drafts && executor.planner.is_some()).then(KeptGraphs::new).transpose()?,
            executor,
            outputs: 0,
            hidden,
            batch_tokens,
            most_outputs: settings.most_outputs.get().min(batch_tokens),
            layout: Layout::WHOLE,
        })
    }

    /// From now on, siblings that are idle compute parts of its products and its attention.
    pub fn borrow_from(&mut self, siblings: &Siblings) -> std::io::Result<()> {
        if let Some(planner) = &mut self.executor.planner {
            planner.borrow_from(Lenders::start(siblings, self.model.as_ref())?);
        }
        Ok(())
    }

    /// What they have done for it since the last call.
    pub fn take_borrowed(&mut self) -> Borrowed {
        self.lenders().map(|lenders| std::mem::take(&mut lenders.borrowed)).unwrap_or_default()
    }

    fn lenders(&mut self) -> Option<&mut Lenders> {
        self.executor.planner.as_mut()?.workspace.lenders.as_mut()
    }

    /// An encoder's has none, and cannot generate.
    pub fn has_memory(&self) -> bool {
        !self.memory().is_null()
    }

    /// The most tokens that one [`Self::decode`] takes.
    pub fn batch_tokens(&self) -> usize {
        self.batch_tokens
    }

    /// How many rows of logits a batch has room for.
    pub fn most_outputs(&self) -> usize {
        self.most_outputs
    }

    /// Appends `tokens`, and returns the logits of the last `outputs` of them, row after row.
    /// Setting `cancel` ends the call early.
    pub fn decode(
        &mut self,
        tokens: &[Token],
        outputs: usize,
        cancel: &AtomicBool,
    ) -> Result<&mut [f32], DecodeError> {
        self.compute_batch(tokens, outputs, cancel, |batch| batch)?;
        Ok(self.logits())
    }

    /// What `adjust` adds to the batch must have an entry for each token, and outlive the call.
    fn compute_batch(
        &mut self,
        tokens: &[Token],
        outputs: usize,
        cancel: &AtomicBool,
        adjust: impl FnOnce(sys::llama_batch) -> sys::llama_batch,
    ) -> Result<(), DecodeError> {
        assert!(self.model.has_weights());
        assert!(!tokens.is_empty() && tokens.len() <= self.batch_tokens && outputs <= tokens.len());
        let mut tokens = tokens.to_vec();
        let mut wanted: Vec<i8> =
            (0..tokens.len()).map(|index| (index + outputs >= tokens.len()).into()).collect();
        let raw = self.raw.as_ptr();
        (self.executor.tokens, self.outputs, self.hidden.1) = (tokens.len(), 0, 0);
        let graphs = self.graphs.as_ref().filter(|_| tokens.len() <= MOST_EXACT_TOKENS && outputs > 0);
        self.executor.plan_slot = graphs.map_or(0, |_| tokens.len());
        let graphs = graphs.map_or(std::ptr::null_mut(), KeptGraphs::as_ptr);
        // SAFETY: both arrays have an entry for each token and outlive the call; llama.cpp checks the ids.
        let decode = || unsafe {
            let batch = sys::llama_batch_get_one(tokens.as_mut_ptr(), c_int(tokens.len()));
            let batch = adjust(sys::llama_batch { logits: wanted.as_mut_ptr(), ..batch });
            let mut status = 0;
            match (caught(|sink| shim::numaserve_decode(raw, graphs, batch, &mut status, sink)), status) {
                (Err(error), _) => Some(Err(error.into())),
                (_, 0) => Some(Ok(())),
                (_, 2) => Some(Err(DecodeError::Cancelled)),
                _ => None,
            }
        };
        self.executor.lend(cancel, || explained("llama.cpp could not decode the batch", decode))??;
        (self.outputs, self.hidden.1) = (outputs, self.hidden.0.rows(tokens.len(), outputs));
        Ok(())
    }

    /// What the last [`Self::decode`] returned.
    pub fn logits(&mut self) -> &mut [f32] {
        if self.outputs == 0 {
            return &mut [];
        }
        let length = self.outputs * self.model.vocabulary_size();
        // SAFETY: the batch asked for that many rows. They stay until the next one, which `&mut self` holds off.
        unsafe { std::slice::from_raw_parts_mut(sys::llama_get_logits(self.raw.as_ptr()), length) }
    }

    pub fn clear(&mut self) {
        self.drop_guesses();
        // SAFETY: the context is live; a model with no memory gives a null that this call accepts.
        unsafe { sys::llama_memory_clear(self.memory(), false) }
    }

    /// The oldest position that every layer still holds.
    pub fn oldest_position(&self) -> Option<usize> {
        // SAFETY: as in `clear`.
        let position = unsafe { sys::llama_memory_seq_pos_min(self.memory(), SEQUENCE) };
        (position >= 0).then(|| count(position))
    }

    /// What it takes, or would take if its model was only [outlined](crate::Extent::Outline).
    pub fn memory_use(&self) -> Result<MemoryUse, LlamaError> {
        let mut total = MemoryUse::default();
        // SAFETY: the context is live.
        caught(|sink| unsafe { shim::numaserve_memory_use(self.raw.as_ptr(), &mut total, sink) })?;
        total.compute += self.graphs.as_ref().map_or(0, |_| KeptGraphs::most_bytes(total.graph_tensors));
        Ok(total)
    }

    fn memory(&self) -> sys::llama_memory_t {
        // SAFETY: the context is live.
        unsafe { sys::llama_get_memory(self.raw.as_ptr()) }
    }
}

struct Raw(NonNull<sys::llama_context>);

impl Raw {
    fn as_ptr(&self) -> *mut sys::llama_context {
        self.0.as_ptr()
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        // SAFETY: its last owner is going, and with it shares the model's lifetime and the thread pools.
        unsafe { sys::llama_free(self.as_ptr()) }
    }
}
