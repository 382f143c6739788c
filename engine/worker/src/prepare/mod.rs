//! Turns a request into a job, or says what is wrong with it. It runs beside the computing, on threads of its own.

mod convert;
mod foreign_ids;
mod inputs;

use std::sync::{Arc, Mutex};

use numaserve_chat::{FittedImage, Prompt, PromptReader, ReplySpec, image_refused};
use numaserve_llama::{Projector, Purpose};
use numaserve_protocol::{
    ErrorDetail, Generation, Job, MOST_INPUT_TOKENS, Prepared, Request, RequestDefaults, Text,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::cache::{Catalog, Identity};
use crate::image_file;
use foreign_ids::IdReader;
pub(crate) use inputs::EncoderJob;

#[derive(Serialize, Deserialize)]
pub(crate) struct GenerationJob {
    /// At least one.
    pub prompts: Vec<Prompt>,
    /// The text of each prompt, if the answers begin with it.
    pub echoes: Vec<String>,
    /// A raw completion has none.
    pub reply: Option<ReplySpec>,
    pub generation: Generation,
    pub most_output: usize,
    pub cache_scope: String,
}

pub(crate) enum Vision {
    /// `identity` is of its file and its settings.
    Projected { projector: Projector, identity: Identity },
    /// A reader has no projector, and counts an image as one token.
    Presumed,
}

impl Vision {
    pub(crate) fn projector(&self) -> Option<&Projector> {
        if let Self::Projected { projector, .. } = self { Some(projector) } else { None }
    }
}

pub(crate) struct Preparer {
    pub reader: PromptReader,
    pub catalog: Arc<Catalog>,
    defaults: RequestDefaults,
    /// The error says why there is none.
    pub vision: Result<Vision, &'static str>,
    /// An embedding model has one.
    ids: Option<IdReader>,
    /// The plan has room for one image that is being read.
    decoding_image: Mutex<()>,
}

impl Preparer {
    pub(crate) fn new(
        reader: PromptReader,
        catalog: Catalog,
        defaults: RequestDefaults,
        vision: Result<Vision, &'static str>,
    ) -> Arc<Self> {
        let ids = (reader.model.purpose() == Purpose::Embed).then(|| IdReader::new(&reader.model));
        Arc::new(Self {
            reader,
            catalog: catalog.into(),
            defaults,
            vision,
            ids,
            decoding_image: Mutex::default(),
        })
    }

    /// For the built-in engine.
    pub(crate) fn prepare(&self, request: &Request, cache_scope: &str) -> Result<Prepared, ErrorDetail> {
        let truncates = |asked: &Option<bool>| asked.unwrap_or(self.defaults.truncates);
        match (self.reader.model.purpose(), request) {
            (Purpose::Embed, Request::Embed { inputs, dimensions, truncates: asked }) => {
                self.embedding(inputs, *dimensions, truncates(asked)).map_err(default_param("input"))
            }
            (
                Purpose::Rerank,
                Request::Rerank { query, documents, most_document_tokens, truncates: asked },
            ) => {
                let most_tokens = most_document_tokens.or(truncates(asked).then_some(usize::MAX));
                self.reranking(query, documents, most_tokens).map_err(default_param("documents"))
            }
            _ => Ok(self.generation(request, cache_scope)?.map(Job::new)),
        }
    }

    pub(crate) fn generation(
        &self,
        request: &Request,
        scope: &str,
    ) -> Result<Prepared<GenerationJob>, ErrorDetail> {
        let purpose = self.reader.model.purpose();
        let generation = request.generation().filter(|_| purpose == Purpose::Generate);
        let generation = generation.ok_or_else(|| wrong_kind_of_model(purpose))?;
        self.check_biases(generation)?;
        let max_tokens = generation
            .max_tokens
            .unwrap_or(self.defaults.max_tokens)
            .min(generation.allowed_tokens.unwrap_or(usize::MAX));
        let (prompts, reply, echoes) = match request {
            Request::Chat(chat, _) => {
                let fit = |index| self.fit_image(index, &chat.images.files[index]);
                let (prompt, reply) =
                    self.reader.read_chat(chat, scope, fit).map_err(default_param("messages"))?;
                (vec![prompt], reply, Vec::new())
            }
            Request::Complete(texts, _) => {
                let prompts = self.raw_prompts(texts).map_err(default_param("prompt"))?;
                let echoed = texts.iter().filter(|_| generation.echoes);
                (prompts, None, echoed.map(|text| self.spelled(text)).collect())
            }
            Request::Infill(infill, _) => {
                let prompt = self.reader.read_infill(infill, max_tokens).map_err(default_param("prompt"))?;
                (vec![prompt], None, Vec::new())
            }
            Request::Embed { .. } | Request::Rerank { .. } => unreachable!("they generate nothing"),
        };
        let (prefixes, tokens_on_disk) = if generation.scores_prompt() {
            Default::default()
        } else {
            self.catalog.look_up(&prompts[0], scope)
        };
        let lengths = || prompts.iter().map(|prompt| prompt.tokens.len());
        let most_output = max_tokens.min(self.reader.context - lengths().min().unwrap_or(0));
        let (prompt_tokens, mut generation, cache_scope) =
            (lengths().sum(), generation.clone(), scope.into());
        generation.sampling = generation.sampling.or(&self.defaults.sampling);
        let job = GenerationJob { prompts, echoes, reply, generation, most_output, cache_scope };
        Ok(Prepared { job, prompt_tokens, prefixes, tokens_on_disk, most_output })
    }

    fn raw_prompts(&self, texts: &[Text]) -> Result<Vec<Prompt>, ErrorDetail> {
        let (mut prompts, mut tokens) = (Vec::new(), 0);
        for text in texts {
            let prompt = self.reader.read_raw(text)?;
            tokens += prompt.tokens.len();
            if texts.len() > 1 && tokens > MOST_INPUT_TOKENS {
                return Err(inputs::too_many_tokens("prompt"));
            }
            prompts.push(prompt);
        }
        Ok(prompts)
    }

    /// Its tokens must be the model's.
    fn spelled(&self, text: &Text) -> String {
        match text {
            Text::String(text) => text.clone(),
            Text::Tokens(tokens) => {
                let bytes =
                    Vec::from_iter(tokens.iter().flat_map(|&token| self.reader.model.piece(token, true)));
                String::from_utf8_lossy(&bytes).into()
            }
        }
    }

    pub(crate) fn check_biases(&self, generation: &Generation) -> Result<(), ErrorDetail> {
        let mut ids = generation.sampling.logit_bias.keys();
        let unknown = ids.find(|id| !id.parse().is_ok_and(|id| self.reader.model.has_token(id)));
        unknown.map_or(Ok(()), |id| Err(self.reader.unknown_token(id).with_param("logit_bias")))
    }

    /// Decodes it too, so that a broken one is refused before it waits.
    fn fit_image(&self, index: usize, file: &str) -> Result<FittedImage, ErrorDetail> {
        let unseen = |problem: &&str| image_refused(index, format_args!("cannot be seen: {problem}"));
        let vision = self.vision.as_ref().map_err(unseen)?;
        let _alone = self.decoding_image.lock().expect("a panic ends the process");
        let pixels = image_file::decode(index, file)?;
        let Vision::Projected { projector, identity } = vision else {
            return Ok(FittedImage { sides: pixels.dimensions().into(), tokens: 1, hash: [0; 32] });
        };
        let fitted = projector.fitted(pixels.dimensions().into()).and_then(|sides| {
            let shape = [pixels.width(), sides[0], sides[1]].map(u32::to_le_bytes);
            let hash = Sha256::new_with_prefix(identity.bytes())
                .chain_update(shape.as_flattened())
                .chain_update(&*pixels);
            Ok(FittedImage { sides, tokens: projector.tokens(sides)?, hash: hash.finalize().into() })
        });
        fitted.map_err(|error| image_refused(index, format_args!("cannot be used: {error}")))
    }
}

/// Names `param` in an error that names no field.
fn default_param(param: &str) -> impl Fn(ErrorDetail) -> ErrorDetail {
    move |error| if error.param.is_some() { error } else { error.with_param(param) }
}

fn wrong_kind_of_model(purpose: Purpose) -> ErrorDetail {
    let work = match purpose {
        Purpose::Generate => "generates text",
        Purpose::Embed => "gives embeddings, at /v1/embeddings",
        Purpose::Rerank => "ranks documents, at /v1/rerank",
    };
    let message = format!("this model only {work}; name another in `model` (/v1/models lists them)");
    ErrorDetail::invalid(message).with_param("model").with_code("wrong_kind_of_model")
}
