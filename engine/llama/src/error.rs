//! llama.cpp's failures, and the calls to the shim that catch them.

use std::ffi::{CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::shim;

/// What llama.cpp said when it failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct LlamaError {
    message: String,
    is_out_of_memory: bool,
}

impl LlamaError {
    pub(crate) fn new(message: impl ToString) -> Self {
        Self { message: message.to_string(), is_out_of_memory: false }
    }

    /// Whether an allocation failed during the call, which may then succeed later.
    pub fn is_out_of_memory(&self) -> bool {
        self.is_out_of_memory
    }
}

/// Runs a call into llama.cpp that fails with a message, and notes whether it ran out of memory.
pub(crate) fn watching_memory<T>(call: impl FnOnce() -> Result<T, String>) -> Result<T, LlamaError> {
    // SAFETY: it only reads and clears a flag of this thread's.
    let take_flag = || unsafe { shim::numaserve_take_out_of_memory() };
    take_flag();
    call().map_err(|message| LlamaError { message, is_out_of_memory: take_flag() })
}

/// Calls a function of the shim's that catches exceptions, and gives its text. The sink lasts only for the call.
pub(crate) fn caught(call: impl FnOnce(shim::text_sink) -> bool) -> Result<String, LlamaError> {
    unsafe extern "C" fn write(target: *mut c_void, text: *const c_char, length: usize) {
        // SAFETY: the shim passes the sink's own target, and the data and size of a live string.
        unsafe {
            let text = std::slice::from_raw_parts(text.cast(), length);
            *target.cast::<String>() = String::from_utf8_lossy(text).into_owned();
        }
    }
    watching_memory(|| {
        let mut text = String::new();
        let sink = shim::text_sink { write: Some(write), target: (&raw mut text).cast() };
        if call(sink) { Ok(text) } else { Err(text) }
    })
}

pub(crate) fn c_path(path: &Path) -> Result<CString, LlamaError> {
    CString::new(path.as_os_str().as_bytes()).map_err(|_| LlamaError::new("the path holds a NUL byte"))
}
