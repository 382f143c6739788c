//! The models and contexts that a replica's settings call for, whole or only outlined.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use numaserve_llama::{
    CacheType, Context, ContextSettings, Extent, Heads, LlamaError, Model, Purpose, Split,
};
use numaserve_protocol::{Adapter, EngineSpec, KvCache, Speculation};

use crate::speculation::{Drafting, DraftingModel};
use crate::start::{StartError, choose_kernels};

/// Models of one family may pad their vocabularies differently.
const MOST_PADDING_TOKENS: usize = 512;

pub struct Models<'spec> {
    spec: &'spec EngineSpec,
    pub main: Arc<Model>,
    pub(crate) draft: Option<Model>,
}

impl<'spec> Models<'spec> {
    /// `progress` hears of the main model alone.
    pub fn open(
        path: &Path,
        spec: &'spec EngineSpec,
        extent: Extent,
        split: &Split,
        progress: &mut dyn FnMut(f32),
    ) -> Result<Self, StartError> {
        let kernels = choose_kernels(spec.kernels)?;
        let wants_heads = spec.uses_heads();
        let needs_own_heads = wants_heads && spec.draft_model.is_none();
        let main =
            Model::open(path, kernels, extent, needs_own_heads, split, progress).map_err(StartError::Load)?;
        let main = match &spec.adapter {
            Some(Adapter { file, scale }) => main.with_adapter(file, *scale).map_err(StartError::Adapter)?,
            None => main,
        };
        if main.purpose() != Purpose::Generate {
            check_encoder(&main, spec)?;
        }
        if spec.with_heads && main.declined_bytes() > 0 {
            return Err(StartError::Draft(
                "our kernels lack a format of its weights, so drafts could change its answers",
            ));
        }
        let open_draft = |path| Model::open(path, kernels, extent, wants_heads, split, &mut |_| {});
        let draft = spec.draft_model.as_deref().map(open_draft).transpose();
        let draft = draft.map_err(|error| StartError::DraftFailed("its `draft_model` failed", error))?;
        if wants_heads && !draft.as_ref().unwrap_or(&main).has_prediction_heads() {
            return Err(StartError::Draft(
                "it has no prediction heads; use a GGUF that keeps them, or give their file as `draft_model`",
            ));
        }
        if draft.as_ref().is_some_and(|draft| !has_same_tokens(&main, draft)) {
            return Err(StartError::Draft(
                "its `draft_model` has other tokens; choose a smaller model of the same family",
            ));
        }
        Ok(Self { spec, main: main.into(), draft })
    }

    /// Opens the projector, if there is one. A failure is fatal only if the config named it.
    pub(crate) fn with_projector<T>(
        &self,
        open: impl FnOnce(&Path) -> Result<T, LlamaError>,
    ) -> Result<Option<Result<T, LlamaError>>, StartError> {
        match self.spec.projector.as_deref().filter(|_| self.main.purpose() == Purpose::Generate).map(open) {
            Some(Err(error)) if !self.spec.is_projector_a_guess => Err(StartError::Projector(error)),
            opened => Ok(opened),
        }
    }

    /// Of `settings`, only the length, the batch and the threads count.
    pub fn contexts(
        &self,
        settings: ContextSettings,
    ) -> Result<(Context<'_>, Option<Drafting<'_>>), StartError> {
        let one_output = ContextSettings { cache_type: cache_type(self.spec.kv_cache), ..settings };
        let most_outputs = NonZeroUsize::MIN.saturating_add(self.spec.most_drafted());
        let failed = |error| StartError::Context(one_output.tokens, error);
        let settings = ContextSettings { most_outputs, ..one_output.clone() };
        let mut context = Context::new(&self.main, &settings).map_err(failed)?;
        if !context.has_memory() {
            return Err(StartError::Encoder(
                "but its GGUF names no `pooling_type`; convert it again, or import its checkpoint",
            ));
        }
        let draft_model = self.draft.as_ref().unwrap_or(&self.main);
        let is_on = match self.spec.speculation {
            Some(Speculation::Auto) if self.main.has_weights() => {
                context.has_exact_drafts().map_err(StartError::FirstToken)?
            }
            speculation => speculation.is_some(),
        };
        if !is_on {
            return Ok((context, None));
        }
        let model = if self.spec.uses_heads() {
            let unusable = |error| StartError::DraftFailed("its prediction heads cannot be used", error);
            Some(DraftingModel::Heads(Heads::new(&mut context, draft_model, &one_output).map_err(unusable)?))
        } else {
            let beside =
                |small| Ok(DraftingModel::Small(small, context.beside(small, &one_output).map_err(failed)?));
            self.draft.as_ref().map(beside).transpose()?
        };
        let reads_text = matches!(self.spec.speculation, Some(Speculation::Auto | Speculation::Ngram));
        Ok((context, Some(Drafting { reads_text, model })))
    }
}

fn check_encoder(model: &Model, spec: &EngineSpec) -> Result<(), StartError> {
    let allowed = EngineSpec {
        kernels: spec.kernels,
        adapter: spec.adapter.clone(),
        speculation: spec.speculation.filter(|&chosen| chosen == Speculation::Auto),
        batch_tokens: spec.batch_tokens.filter(|&tokens| tokens == EngineSpec::default().least_batch()),
        projector: spec.projector.clone().filter(|_| spec.is_projector_a_guess),
        is_projector_a_guess: spec.is_projector_a_guess,
        ..EngineSpec::default()
    };
    if *spec != allowed {
        Err(StartError::Encoder(
            "so `runtime`, `speculation`, `kv_cache`, `batch_tokens` and `projector` do not apply; take them out",
        ))
    } else if model.metadata::<String>(c"tokenizer.chat_template.rerank").is_some() {
        Err(StartError::Encoder(
            "but through a prompt of its own, which is not supported; choose a cross-encoder",
        ))
    } else {
        Ok(())
    }
}

fn cache_type(cache: KvCache) -> CacheType {
    match cache {
        KvCache::F16 => CacheType::F16,
        KvCache::Q8_0 => CacheType::Q8_0,
        // The turbo types are only ever sized here, and none takes more than this.
        KvCache::Q4_0 | KvCache::Turbo2 | KvCache::Turbo3 | KvCache::Turbo4 => CacheType::Q4_0,
    }
}

fn has_same_tokens(main: &Model, draft: &Model) -> bool {
    let (ours, theirs) = (main.vocabulary_size(), draft.vocabulary_size());
    let mut ordinary =
        (0..).take(ours.min(theirs)).filter(|&token| !main.is_special(token) && !draft.is_special(token));
    ours.abs_diff(theirs) <= MOST_PADDING_TOKENS
        && ordinary.all(|token| main.piece(token, true) == draft.piece(token, true))
}
