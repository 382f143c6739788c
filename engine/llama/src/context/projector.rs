//! Images, through llama.cpp's `mtmd`. It is only ever given pixels, never a client's file.

use std::ffi::c_char;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::{Context, DecodeError};
use crate::log::{TextSink, explained};
use crate::{LlamaError, Model, c_path, sys};

unsafe extern "C" {
    fn numaserve_projector_new(
        path: *const c_char,
        model: *const sys::llama_model,
        batch: usize,
        scale_to_tokens: &mut usize,
    ) -> *mut sys::mtmd_context;
    fn numaserve_projector_bytes(path: *const c_char, batch: usize) -> u64;
    fn numaserve_image_tokens(
        projector: *const sys::mtmd_context,
        width: u32,
        height: u32,
        batch: usize,
        count: &mut usize,
        error: TextSink,
    ) -> bool;
    fn numaserve_decode_image(
        projector: *mut sys::mtmd_context,
        context: *mut sys::llama_context,
        width: u32,
        height: u32,
        pixels: *const u8,
        error: TextSink,
    ) -> bool;
}

pub struct Projector {
    raw: NonNull<sys::mtmd_context>,
    model: Arc<Model>,
    batch_tokens: usize,
    /// For a projector that does not scale an image to its planned size by itself.
    scale_to_tokens: usize,
    encoding: Mutex<()>,
}

// SAFETY: `mtmd` documents tokenizing as thread-safe, and `encoding` is held for the one call that is not.
unsafe impl Send for Projector {}
// SAFETY: as for `Send`.
unsafe impl Sync for Projector {}

impl Projector {
    pub fn load(path: &Path, model: Arc<Model>, batch_tokens: usize) -> Result<Self, LlamaError> {
        let path = c_path(path)?;
        let mut scale_to_tokens = usize::MAX;
        // SAFETY: the path is terminated, and the projector keeps the model that it points at.
        let mut new = || unsafe {
            numaserve_projector_new(path.as_ptr(), model.as_ptr(), batch_tokens, &mut scale_to_tokens)
        };
        let load = || NonNull::new(new());
        let raw = explained("llama.cpp could not load it", load)?;
        let projector = Self { raw, model, batch_tokens, scale_to_tokens, encoding: Mutex::default() };
        // SAFETY: the projector is live.
        let sees = unsafe { sys::mtmd_support_vision(raw.as_ptr()) };
        if sees { Ok(projector) } else { Err(LlamaError("it is not made for images".into())) }
    }

    /// Of its weights and its buffers, from the header alone. An image that would need more is scaled down.
    pub fn bytes(path: &Path, batch_tokens: usize) -> Result<u64, LlamaError> {
        let path = c_path(path)?;
        // SAFETY: the path is terminated.
        let bytes = || unsafe { numaserve_projector_bytes(path.as_ptr(), batch_tokens) };
        let size = || Some(bytes()).filter(|&bytes| bytes > 0);
        explained("llama.cpp cannot read it as a projector", size)
    }

    /// The sides that an image must be scaled to before it is given.
    pub fn fitted(&self, mut sides: [u32; 2]) -> Result<[u32; 2], LlamaError> {
        while sides != [1, 1] && self.tokens(sides)? > self.scale_to_tokens {
            sides = sides.map(|side| (side * 15 / 16).max(1));
        }
        Ok(sides)
    }

    /// How much of a context an image takes.
    pub fn tokens(&self, [width, height]: [u32; 2]) -> Result<usize, LlamaError> {
        let (mut count, mut thrown) = (0, String::new());
        let sink = TextSink::new(&mut thrown);
        // SAFETY: the projector is live.
        let known = unsafe {
            numaserve_image_tokens(self.raw.as_ptr(), width, height, self.batch_tokens, &mut count, sink)
        };
        if known { Ok(count) } else { Err(LlamaError(thrown)) }
    }
}

impl Drop for Projector {
    fn drop(&mut self) {
        // SAFETY: nothing borrows it any more.
        unsafe { sys::mtmd_free(self.raw.as_ptr()) }
    }
}

impl Context<'_> {
    /// Appends an image, whose `pixels` are rows of red, green and blue.
    pub fn decode_image(
        &mut self,
        projector: &Projector,
        [width, height]: [u32; 2],
        pixels: &[u8],
        cancel: &AtomicBool,
    ) -> Result<(), DecodeError> {
        assert!(std::ptr::eq(&*projector.model, self.model) && self.batch_tokens >= projector.batch_tokens);
        assert_eq!(pixels.len(), 3 * width as usize * height as usize);
        let _alone = projector.encoding.lock().unwrap_or_else(PoisonError::into_inner);
        let (raw, mut thrown) = (self.raw.as_ptr(), String::new());
        (self.executor.tokens, self.outputs, self.hidden.1) = (self.batch_tokens, 0, 0);
        // SAFETY: both are live and made for one model, and there are as many pixels as the sides say.
        let decode = || unsafe {
            numaserve_decode_image(
                projector.raw.as_ptr(),
                raw,
                width,
                height,
                pixels.as_ptr(),
                TextSink::new(&mut thrown),
            )
        };
        match self.executor.lend(cancel, decode) {
            true => Ok(()),
            false if cancel.load(Ordering::Relaxed) => Err(DecodeError::Cancelled),
            false => Err(LlamaError(thrown).into()),
        }
    }
}
