//! A loaded model and its vocabulary.
//!
//! It may use `graph`, to claim weights, and `log`. It knows nothing of contexts.

mod loader;
mod wordpiece;

use std::ffi::{CStr, CString, c_void};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::OnceLock;

use nix::libc;
use numaserve_kernels::Kernels;

use self::wordpiece::WordPiece;
use crate::error::{c_path, caught};
use crate::graph::weights::{PackedWeights, claiming};
use crate::log::explained;
use crate::{LlamaError, Split, c_int, count, shim, sys};

pub type Token = sys::llama_token;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    /// The tokenizer and the metadata alone.
    Vocabulary,
    /// The header alone, which is enough to size a context.
    Outline,
    Whole,
}

pub struct Model {
    raw: NonNull<sys::llama_model>,
    vocabulary: *const sys::llama_vocab,
    kernels: Option<Kernels>,
    extent: Extent,
    packed: PackedWeights,
    /// With its scale. llama.cpp frees it with the model.
    adapter: Option<(NonNull<sys::llama_adapter_lora>, f32)>,
    /// Made when first needed.
    wordpiece: OnceLock<Result<WordPiece, LlamaError>>,
}

// SAFETY: llama.cpp does not change a model after loading it, and documents tokenizing as thread-safe.
unsafe impl Send for Model {}
// SAFETY: as for `Send`.
unsafe impl Sync for Model {}

impl AsRef<PackedWeights> for Model {
    fn as_ref(&self) -> &PackedWeights {
        &self.packed
    }
}

/// Once the loader has freed a staging buffer, glibc would serve blocks of its size from the heap, where their
/// pages stay resident.
fn keep_large_blocks_off_the_heap() {
    const LARGE: i32 = 2 << 20;
    // SAFETY: neither setting has a precondition.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, LARGE);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * LARGE);
    }
}

impl Model {
    /// Reads the weights into anonymous memory. A mapped file would be one copy shared by all nodes.
    /// Without `kernels`, llama.cpp does all the arithmetic.
    pub fn load(path: &Path, kernels: Option<Kernels>) -> Result<Self, LlamaError> {
        Self::open(path, kernels, Extent::Whole, false, &Split::default(), &mut |_| {})
    }

    pub fn load_vocabulary(path: &Path) -> Result<Self, LlamaError> {
        Self::open(path, None, Extent::Vocabulary, false, &Split::default(), &mut |_| {})
    }

    /// Calls `progress` now and then, with the share that is loaded.
    pub fn open(
        path: &Path,
        kernels: Option<Kernels>,
        extent: Extent,
        with_prediction_heads: bool,
        split: &Split,
        mut progress: &mut dyn FnMut(f32),
    ) -> Result<Self, LlamaError> {
        unsafe extern "C" fn report(share: f32, progress: *mut c_void) -> bool {
            // SAFETY: the loader passes back the pointer below, during the call that it was given to.
            unsafe { (*progress.cast::<&mut dyn FnMut(f32)>())(share) };
            true
        }
        keep_large_blocks_off_the_heap();
        // Without our kernels the model is the reference, and is loaded as llama.cpp would load it.
        let loads_itself = extent == Extent::Whole && kernels.is_some();
        let path = c_path(path)?;
        // SAFETY: `path` is terminated and outlives the call; the loader catches its own exceptions.
        let load = || unsafe {
            let params = sys::llama_model_params {
                vocab_only: extent == Extent::Vocabulary,
                no_alloc: extent == Extent::Outline || loads_itself,
                load_mtp: with_prediction_heads,
                load_mode: sys::LLAMA_LOAD_MODE_NONE,
                lazy_mode: sys::LLAMA_LAZY_MODE_OFF,
                progress_callback: Some(report),
                progress_callback_user_data: (&raw mut progress).cast(),
                ..sys::llama_model_default_params()
            };
            NonNull::new(sys::llama_model_load_from_file(path.as_ptr(), params))
        };
        let (raw, packed) =
            claiming(kernels.is_some(), split, || explained("llama.cpp could not load the model", load));
        let raw = raw?;
        // SAFETY: the model is live, and owns the vocabulary for as long as it lives.
        let vocabulary = unsafe { sys::llama_model_get_vocab(raw.as_ptr()) };
        let mut model =
            Self { raw, kernels, extent, packed, vocabulary, adapter: None, wordpiece: OnceLock::new() };
        if loads_itself {
            // SAFETY: it is an outline of that file, and is not yet shared.
            unsafe { loader::load_weights(raw.as_ptr(), &path, &mut model.packed, progress) }?;
        }
        // SAFETY: the model is live and not yet shared. This lists tensors twice, and so comes after the load.
        unsafe { shim::numaserve_widen_graphs(raw.as_ptr()) };
        Ok(model)
    }

    /// Every context of the model then applies this LoRA adapter.
    pub fn with_adapter(mut self, path: &Path, scale: f32) -> Result<Self, LlamaError> {
        let path = c_path(path)?;
        // SAFETY: the model is live and not yet shared, and the loader catches its own exceptions.
        let load = || NonNull::new(unsafe { sys::llama_adapter_lora_init(self.as_ptr(), path.as_ptr()) });
        let adapter = explained("llama.cpp could not load it", load)?;
        self.adapter = Some((adapter, scale));
        // SAFETY: the adapter is live.
        match unsafe { sys::llama_adapter_get_alora_n_invocation_tokens(adapter.as_ptr()) } {
            0 => Ok(self),
            _ => Err(LlamaError::new("it is an activated LoRA, which is for only a part of a prompt")),
        }
    }

    pub(crate) fn adapter(&self) -> Option<(*mut sys::llama_adapter_lora, f32)> {
        self.adapter.map(|(adapter, scale)| (adapter.as_ptr(), scale))
    }

    pub(crate) fn split(&self) -> &Split {
        &self.packed.split
    }

    /// Of the weights that llama.cpp's code must multiply, because our kernels lack their format.
    pub fn declined_bytes(&self) -> u64 {
        self.packed.declined_bytes
    }

    pub fn has_weights(&self) -> bool {
        self.extent == Extent::Whole
    }

    pub(crate) fn as_ptr(&self) -> *mut sys::llama_model {
        self.raw.as_ptr()
    }

    pub fn kernels(&self) -> Option<Kernels> {
        self.kernels
    }

    pub fn trained_context(&self) -> usize {
        // SAFETY: the model is live.
        count(unsafe { sys::llama_model_n_ctx_train(self.as_ptr()) })
    }

    pub fn has_prediction_heads(&self) -> bool {
        // SAFETY: the model is live.
        unsafe { sys::llama_model_n_layer_nextn(self.as_ptr()) > 0 }
    }

    /// The length of the hidden state that it gives for a token.
    pub fn output_width(&self) -> usize {
        // SAFETY: the model is live.
        count(unsafe { sys::llama_model_n_embd_out(self.as_ptr()) })
    }

    /// Whether some layers keep a running state, which cannot be rewound as a KV cache can.
    pub fn is_recurrent(&self) -> bool {
        // SAFETY: the model is live.
        unsafe { sys::llama_model_is_recurrent(self.as_ptr()) || sys::llama_model_is_hybrid(self.as_ptr()) }
    }

    /// How many tokens back the sliding-window layers look, if there are any.
    pub fn sliding_window(&self) -> Option<usize> {
        // SAFETY: the model is live.
        Some(count(unsafe { sys::llama_model_n_swa(self.as_ptr()) })).filter(|&window| window > 0)
    }

    pub fn has_experts(&self) -> bool {
        self.architecture_metadata::<usize>("expert_count").is_some_and(|experts| experts > 1)
    }

    /// The [metadata](Self::metadata) that is filed under the model's architecture, such as `llama.expert_count`.
    pub fn architecture_metadata<T: std::str::FromStr>(&self, key: &str) -> Option<T> {
        let architecture: String = self.metadata(c"general.architecture").unwrap_or_default();
        self.metadata(&CString::new(format!("{architecture}.{key}")).ok()?)
    }

    /// A number or a short word from the GGUF's metadata.
    pub fn metadata<T: std::str::FromStr>(&self, key: &CStr) -> Option<T> {
        let mut text = [0u8; 64];
        // SAFETY: the model is live, and llama.cpp writes a terminated string within the given length.
        let length = unsafe {
            sys::llama_model_meta_val_str(self.as_ptr(), key.as_ptr(), text.as_mut_ptr().cast(), text.len())
        };
        CStr::from_bytes_until_nul(&text).ok().filter(|_| length >= 0)?.to_str().ok()?.parse().ok()
    }

    pub fn vocabulary_size(&self) -> usize {
        // SAFETY: the vocabulary lives as long as the model.
        count(unsafe { sys::llama_vocab_n_tokens(self.vocabulary) })
    }

    pub fn has_token(&self, token: Token) -> bool {
        usize::try_from(token).is_ok_and(|index| index < self.vocabulary_size())
    }

    /// Whether `token` ends an answer.
    pub fn ends_generation(&self, token: Token) -> bool {
        // SAFETY: the vocabulary is live, and this call only looks `token` up in a set.
        unsafe { sys::llama_vocab_is_eog(self.vocabulary, token) }
    }

    /// `None` unless the model was trained to fill a gap in code.
    pub fn infill_tokens(&self) -> Option<InfillTokens> {
        let lookups = [
            sys::llama_vocab_fim_pre,
            sys::llama_vocab_fim_suf,
            sys::llama_vocab_fim_mid,
            sys::llama_vocab_fim_rep,
            sys::llama_vocab_fim_sep,
        ];
        // SAFETY: the vocabulary is live, and each call only reads a field of it.
        let found = lookups.map(|look_up| unsafe { look_up(self.vocabulary) });
        let [prefix, suffix, middle, project, file] =
            found.map(|token| self.has_token(token).then_some(token));
        Some(InfillTokens { prefix: prefix?, suffix: suffix?, middle: middle?, project, file })
    }

    /// The tokens that the model's file says must never be generated.
    pub fn suppressed_tokens(&self) -> &[Token] {
        let mut length = 0;
        // SAFETY: the vocabulary owns that many tokens for as long as the model lives.
        unsafe {
            let tokens = sys::llama_vocab_get_suppress_tokens(self.vocabulary, &mut length);
            if length == 0 { &[] } else { std::slice::from_raw_parts(tokens, count(length)) }
        }
    }

    /// Whether `token` is one that [`Self::tokenize`] reads only with `parse_control`.
    pub fn is_control(&self, token: Token) -> bool {
        self.has_attribute(token, sys::LLAMA_TOKEN_ATTR_CONTROL | sys::LLAMA_TOKEN_ATTR_UNKNOWN)
    }

    /// Whether `token` is matched by its spelling before the rest of a text is tokenized.
    pub fn is_special(&self, token: Token) -> bool {
        self.is_control(token) || self.has_attribute(token, sys::LLAMA_TOKEN_ATTR_USER_DEFINED)
    }

    fn has_attribute(&self, token: Token, any_of: sys::llama_token_attr) -> bool {
        assert!(self.has_token(token));
        // SAFETY: the vocabulary is live and holds `token`, so nothing throws.
        let attributes = unsafe { sys::llama_vocab_get_attr(self.vocabulary, token) };
        attributes & any_of != 0
    }

    /// `add_start` adds what the model expects at the edges of a text, such as its BOS token.
    /// `parse_control` reads the spelling of a control token as that token, and not as text.
    pub fn tokenize(
        &self,
        text: &str,
        add_start: bool,
        parse_control: bool,
    ) -> Result<Vec<Token>, LlamaError> {
        // SAFETY: the vocabulary is live.
        if unsafe { sys::llama_vocab_type(self.vocabulary) } != sys::LLAMA_VOCAB_TYPE_WPM {
            return self.tokenize_in_llama_cpp(text, add_start, parse_control);
        }
        let wordpiece = self.wordpiece.get_or_init(|| WordPiece::of(self).map_err(LlamaError::new));
        let wordpiece = wordpiece.as_ref().map_err(LlamaError::clone)?;
        let tokens = wordpiece.tokenize(text, parse_control).map_err(LlamaError::new)?;
        let edges = self.tokenize_in_llama_cpp("", add_start, false)?;
        let (start, end) = edges.split_at(edges.len() / 2);
        Ok([start, &tokens, end].concat())
    }

    fn tokenize_in_llama_cpp(
        &self,
        text: &str,
        add_start: bool,
        parse_control: bool,
    ) -> Result<Vec<Token>, LlamaError> {
        let (vocabulary, start, bytes) = (self.vocabulary, text.as_ptr().cast(), c_int(text.len()));
        let mut outcome = Ok(String::new());
        let tokens = filled(text.len() / 2 + 8, |tokens: &mut [Token]| {
            let (mut length, tokens) = (c_int(tokens.len()), tokens.as_mut_ptr());
            // SAFETY: `text` and the buffer are valid for the lengths passed with them.
            outcome = caught(|sink| unsafe {
                shim::numaserve_tokenize(
                    vocabulary,
                    start,
                    bytes,
                    tokens,
                    &mut length,
                    add_start,
                    parse_control,
                    sink,
                )
            });
            length
        });
        outcome.map(|_| tokens)
    }

    /// As the GGUF spells it.
    pub(crate) fn stored_text(&self, token: Token) -> String {
        assert!(self.has_token(token));
        // SAFETY: the vocabulary holds `token`, and owns its terminated text.
        unsafe { CStr::from_ptr(sys::llama_vocab_get_text(self.vocabulary, token)) }.to_string_lossy().into()
    }

    /// The bytes of a token, which may end inside a character. A control token has none unless `spell_control`.
    pub fn piece(&self, token: Token, spell_control: bool) -> Vec<u8> {
        assert!(self.has_token(token));
        // SAFETY: the vocabulary holds `token`, and the buffer is valid for the length passed with it.
        filled(32, |bytes: &mut [u8]| unsafe {
            let room = c_int(bytes.len());
            sys::llama_token_to_piece(
                self.vocabulary,
                token,
                bytes.as_mut_ptr().cast(),
                room,
                0,
                spell_control,
            )
        })
    }
}

/// Each begins its part of a prompt that has a gap.
pub struct InfillTokens {
    pub prefix: Token,
    pub suffix: Token,
    pub middle: Token,
    pub project: Option<Token>,
    pub file: Option<Token>,
}

impl Drop for Model {
    fn drop(&mut self) {
        // SAFETY: contexts borrow the model, so none is left.
        unsafe { sys::llama_model_free(self.as_ptr()) }
    }
}

/// Calls a llama.cpp function that returns the length it wrote, or minus the length it needs.
fn filled<T: Copy + Default>(guess: usize, mut fill: impl FnMut(&mut [T]) -> i32) -> Vec<T> {
    let mut buffer = vec![T::default(); guess];
    let mut written = fill(&mut buffer);
    if written < 0 {
        buffer.resize(count(-written), T::default());
        written = fill(&mut buffer);
    }
    buffer.truncate(count(written));
    buffer
}
