//! A model's chat template, and llama.cpp's parser of its replies. Both speak JSON, as the shim lays it out.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::time::Duration;

use crate::log::TextSink;
use crate::{LlamaError, Model, sys};

unsafe extern "C" {
    fn numaserve_templates_new(
        model: *const sys::llama_model,
        source: *const u8,
        length: usize,
        sink: TextSink,
    ) -> *mut c_void;
    fn numaserve_templates_free(templates: *mut c_void);
    fn numaserve_templates_apply(
        templates: *const c_void,
        text: *const u8,
        length: usize,
        most_milliseconds: u32,
        sink: TextSink,
    ) -> bool;
    safe fn numaserve_rendering_steps() -> u64;
    fn numaserve_parser_new(mapper: i32, parser: *const u8, length: usize, sink: TextSink) -> *mut c_void;
    fn numaserve_parser_free(parser: *mut c_void);
    fn numaserve_parser_parse(
        parser: *const c_void,
        text: *const u8,
        length: usize,
        is_partial: bool,
        sink: TextSink,
    ) -> bool;
}

fn text_from(call: impl FnOnce(TextSink) -> bool) -> Result<String, LlamaError> {
    let mut text = String::new();
    if call(TextSink::new(&mut text)) { Ok(text) } else { Err(LlamaError(text)) }
}

/// Rises for as long as any template of this process is being rendered.
pub fn steps_rendered() -> u64 {
    numaserve_rendering_steps()
}

pub struct ChatTemplate {
    raw: NonNull<c_void>,
    source: String,
}

// SAFETY: the templates own their data and are tied to no thread.
unsafe impl Send for ChatTemplate {}
// SAFETY: applying them changes nothing of theirs; llama.cpp's server does so from many threads at once.
unsafe impl Sync for ChatTemplate {}

impl ChatTemplate {
    /// Without a `source`, the template in the model's file, or ChatML if it has none.
    pub fn of(model: &Model, source: Option<&str>) -> Result<Self, LlamaError> {
        let (source, mut text) = (source.unwrap_or_default(), String::new());
        // SAFETY: the model is live, `source` is valid for its length, and the templates copy from both.
        let raw = unsafe {
            numaserve_templates_new(model.as_ptr(), source.as_ptr(), source.len(), TextSink::new(&mut text))
        };
        match NonNull::new(raw) {
            Some(raw) => Ok(Self { raw, source: text }),
            None => Err(LlamaError(text)),
        }
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Fails once it has taken longer than `limit`.
    pub fn apply(&self, inputs: &str, limit: Duration) -> Result<String, LlamaError> {
        let limit = limit.as_millis().try_into().unwrap_or(u32::MAX);
        // SAFETY: the templates are live, and `inputs` is valid for its length.
        text_from(|sink| unsafe {
            numaserve_templates_apply(self.raw.as_ptr(), inputs.as_ptr(), inputs.len(), limit, sink)
        })
    }
}

impl Drop for ChatTemplate {
    fn drop(&mut self) {
        // SAFETY: the shim made the templates, and they are not used again.
        unsafe { numaserve_templates_free(self.raw.as_ptr()) }
    }
}

pub struct ReplyParser(NonNull<c_void>);

// SAFETY: the parser owns its data and is tied to no thread.
unsafe impl Send for ReplyParser {}
// SAFETY: parsing takes it as `const`, and keeps its state in a context of its own.
unsafe impl Sync for ReplyParser {}

impl ReplyParser {
    /// `mapper` says how a parse tree becomes a message, and comes from [`ChatTemplate::apply`].
    pub fn new(mapper: i32, parser: &str) -> Result<Self, LlamaError> {
        let mut error = String::new();
        // SAFETY: `parser` is valid for its length, and is copied.
        let raw =
            unsafe { numaserve_parser_new(mapper, parser.as_ptr(), parser.len(), TextSink::new(&mut error)) };
        NonNull::new(raw).map(Self).ok_or(LlamaError(error))
    }

    /// Gives an OpenAI message. With `is_partial`, a text that goes wrong gives what came before that.
    pub fn parse(&self, text: &str, is_partial: bool) -> Result<String, LlamaError> {
        // SAFETY: the parser is live, and `text` is valid for its length.
        text_from(|sink| unsafe {
            numaserve_parser_parse(self.0.as_ptr(), text.as_ptr(), text.len(), is_partial, sink)
        })
    }
}

impl Drop for ReplyParser {
    fn drop(&mut self) {
        // SAFETY: the shim made the parser, and it is not used again.
        unsafe { numaserve_parser_free(self.0.as_ptr()) }
    }
}
