//! A model's chat template.

use std::ffi::c_void;
use std::ptr::NonNull;

use crate::log::TextSink;
use crate::{LlamaError, Model, sys};

unsafe extern "C" {
    fn numaserve_templates_new(model: *const sys::llama_model, sink: TextSink) -> *mut c_void;
    fn numaserve_templates_free(templates: *mut c_void);
    fn numaserve_templates_render(
        templates: *const c_void,
        messages: *const u8,
        length: usize,
        sink: TextSink,
    ) -> bool;
}

/// The template in the model's file, or ChatML if it has none.
pub struct ChatTemplate {
    raw: NonNull<c_void>,
}

// SAFETY: the templates own their data and are tied to no thread.
unsafe impl Send for ChatTemplate {}

impl ChatTemplate {
    pub fn of(model: &Model) -> Result<Self, LlamaError> {
        let mut error = String::new();
        // SAFETY: the model is live, and the templates copy what they need from it.
        let raw = unsafe { numaserve_templates_new(model.as_ptr(), TextSink::new(&mut error)) };
        NonNull::new(raw).map(|raw| Self { raw }).ok_or(LlamaError(error))
    }

    /// Renders a JSON array of OpenAI messages, up to where the assistant's answer begins.
    pub fn render(&self, messages: &str) -> Result<String, LlamaError> {
        let mut text = String::new();
        // SAFETY: the templates are live, and `messages` is valid for its length.
        let rendered = unsafe {
            numaserve_templates_render(
                self.raw.as_ptr(),
                messages.as_ptr(),
                messages.len(),
                TextSink::new(&mut text),
            )
        };
        if rendered { Ok(text) } else { Err(LlamaError(text)) }
    }
}

impl Drop for ChatTemplate {
    fn drop(&mut self) {
        // SAFETY: the shim made the templates, and they are not used again.
        unsafe { numaserve_templates_free(self.raw.as_ptr()) }
    }
}
