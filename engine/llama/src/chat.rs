//! A model's chat template, and llama.cpp's parser of its replies. Both speak JSON, as the shim lays it out.

use std::time::Duration;

use crate::error::caught;
use crate::{LlamaError, Model, shim};

/// Rises for as long as any template of this process is being rendered.
pub fn steps_rendered() -> u64 {
    // SAFETY: it only reads an atomic counter.
    unsafe { shim::numaserve_rendering_steps() }
}

pub struct ChatTemplate {
    raw: *mut shim::common_chat_templates,
    source: String,
}

// SAFETY: the templates own their data and are tied to no thread.
unsafe impl Send for ChatTemplate {}
// SAFETY: applying them changes nothing of theirs; llama.cpp's server does so from many threads at once.
unsafe impl Sync for ChatTemplate {}

impl ChatTemplate {
    /// Without a `source`, the template in the model's file, or ChatML if it has none.
    pub fn of(model: &Model, source: Option<&str>) -> Result<Self, LlamaError> {
        let (source, mut raw) = (source.unwrap_or_default(), std::ptr::null_mut());
        // SAFETY: the model is live, `source` is valid for its length, and the templates copy from both.
        let source = caught(|sink| unsafe {
            shim::numaserve_templates_new(
                model.as_ptr(),
                source.as_ptr().cast(),
                source.len(),
                &mut raw,
                sink,
            )
        })?;
        Ok(Self { raw, source })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Fails once it has taken longer than `limit`.
    pub fn apply(&self, inputs: &str, limit: Duration) -> Result<String, LlamaError> {
        let limit = limit.as_millis().try_into().unwrap_or(u32::MAX);
        // SAFETY: the templates are live, and `inputs` is valid for its length.
        caught(|sink| unsafe {
            shim::numaserve_templates_apply(self.raw, inputs.as_ptr().cast(), inputs.len(), limit, sink)
        })
    }
}

impl Drop for ChatTemplate {
    fn drop(&mut self) {
        // SAFETY: the shim made the templates, and they are not used again.
        unsafe { shim::numaserve_templates_free(self.raw) }
    }
}

pub struct ReplyParser(*mut shim::common_chat_parser_params);

// SAFETY: the parser owns its data and is tied to no thread.
unsafe impl Send for ReplyParser {}
// SAFETY: parsing takes it as `const`, and keeps its state in a context of its own.
unsafe impl Sync for ReplyParser {}

impl ReplyParser {
    /// `mapper` says how a parse tree becomes a message, and comes from [`ChatTemplate::apply`].
    pub fn new(mapper: i32, parser: &str) -> Result<Self, LlamaError> {
        let mut raw = std::ptr::null_mut();
        // SAFETY: `parser` is valid for its length, and is copied.
        caught(|sink| unsafe {
            shim::numaserve_parser_new(mapper, parser.as_ptr().cast(), parser.len(), &mut raw, sink)
        })?;
        Ok(Self(raw))
    }

    /// Gives an OpenAI message. With `is_partial`, a text that goes wrong gives what came before that.
    pub fn parse(&self, text: &str, is_partial: bool) -> Result<String, LlamaError> {
        // SAFETY: the parser is live, and `text` is valid for its length.
        caught(|sink| unsafe {
            shim::numaserve_parser_parse(self.0, text.as_ptr().cast(), text.len(), is_partial, sink)
        })
    }
}

impl Drop for ReplyParser {
    fn drop(&mut self) {
        // SAFETY: the shim made the parser, and it is not used again.
        unsafe { shim::numaserve_parser_free(self.0) }
    }
}
