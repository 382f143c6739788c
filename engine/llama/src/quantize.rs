//! llama.cpp's quantizer, and the sizes of its formats.

use std::path::Path;

use crate::error::c_path;
use crate::log::explained;
use crate::{LlamaError, sys};

/// A mix of tensor formats, by the name that GGUF files carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantization {
    pub name: &'static str,
    file_type: sys::llama_ftype,
}

impl Quantization {
    pub const Q8_0: Self = Self::new("Q8_0", sys::LLAMA_FTYPE_MOSTLY_Q8_0);

    /// The mixes that can be made without an importance matrix.
    pub const ALL: &[Self] = &[
        Self::new("F32", sys::LLAMA_FTYPE_ALL_F32),
        Self::new("F16", sys::LLAMA_FTYPE_MOSTLY_F16),
        Self::new("BF16", sys::LLAMA_FTYPE_MOSTLY_BF16),
        Self::Q8_0,
        Self::new("Q6_K", sys::LLAMA_FTYPE_MOSTLY_Q6_K),
        Self::new("Q5_K_M", sys::LLAMA_FTYPE_MOSTLY_Q5_K_M),
        Self::new("Q5_K_S", sys::LLAMA_FTYPE_MOSTLY_Q5_K_S),
        Self::new("Q5_0", sys::LLAMA_FTYPE_MOSTLY_Q5_0),
        Self::new("Q4_K_M", sys::LLAMA_FTYPE_MOSTLY_Q4_K_M),
        Self::new("Q4_K_S", sys::LLAMA_FTYPE_MOSTLY_Q4_K_S),
        Self::new("Q4_0", sys::LLAMA_FTYPE_MOSTLY_Q4_0),
        Self::new("IQ4_XS", sys::LLAMA_FTYPE_MOSTLY_IQ4_XS),
        Self::new("IQ4_NL", sys::LLAMA_FTYPE_MOSTLY_IQ4_NL),
        Self::new("Q3_K_M", sys::LLAMA_FTYPE_MOSTLY_Q3_K_M),
        Self::new("Q2_K", sys::LLAMA_FTYPE_MOSTLY_Q2_K),
    ];

    const fn new(name: &'static str, file_type: sys::llama_ftype) -> Self {
        Self { name, file_type }
    }

    /// Finds a mix by name, in any letter case.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|mix| mix.name.eq_ignore_ascii_case(name))
    }
}

/// Writes the float GGUF `source` to `target` in the given mix.
pub fn quantize(source: &Path, target: &Path, mix: Quantization) -> Result<(), LlamaError> {
    let (source, target) = (c_path(source)?, c_path(target)?);
    // SAFETY: both paths are terminated and outlive the call; the quantizer catches its own exceptions.
    explained("llama.cpp could not quantize the model", || unsafe {
        let params = sys::llama_model_quantize_params {
            ftype: mix.file_type,
            max_buf_size: 256 << 20,
            ..sys::llama_model_quantize_default_params()
        };
        (sys::llama_model_quantize(source.as_ptr(), target.as_ptr(), &params) == 0).then_some(())
    })
}

/// The bytes that `elements` weights take in a ggml type, or `None` if the type is unknown or they overflow.
pub fn tensor_bytes(ggml_type: u32, elements: u64) -> Option<u64> {
    if ggml_type >= sys::GGML_TYPE_COUNT {
        return None;
    }
    // SAFETY: both calls index a table by a type that was just checked to be in it.
    let (weights, bytes) = unsafe { (sys::ggml_blck_size(ggml_type), sys::ggml_type_size(ggml_type)) };
    // A retired type has blocks of no weights.
    elements.checked_div(u64::try_from(weights).ok()?)?.checked_mul(bytes as u64)
}
