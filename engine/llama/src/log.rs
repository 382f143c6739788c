//! Keeps llama.cpp quiet, and turns its error lines into our errors.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_void};
use std::sync::Once;

use crate::error::watching_memory;
use crate::{LlamaError, sys};

thread_local! {
    /// The first error of a call is its cause; those after it only say that callers failed too.
    static FIRST_ERROR: RefCell<Option<String>> = const { RefCell::new(None) };
}

unsafe extern "C" fn keep_first_error(level: sys::ggml_log_level, text: *const c_char, _: *mut c_void) {
    if level == sys::GGML_LOG_LEVEL_ERROR {
        // SAFETY: ggml passes a terminated string that lives for the call.
        let line = unsafe { CStr::from_ptr(text) }.to_string_lossy();
        FIRST_ERROR.with_borrow_mut(|first| {
            first.get_or_insert_with(|| without_function_name(&line).replace('\n', " "));
        });
    }
}

fn without_function_name(line: &str) -> &str {
    match line.trim().split_once(": ") {
        Some((function, message)) if function.contains('_') && !function.contains(' ') => message,
        _ => line.trim(),
    }
}

/// Runs a llama.cpp call that gives `None` on failure. The error is the one it logged, else `otherwise`.
pub(crate) fn explained<T>(otherwise: &str, call: impl FnOnce() -> Option<T>) -> Result<T, LlamaError> {
    static START: Once = Once::new();
    // SAFETY: every way into llama.cpp passes this `Once` first, and the callback needs no user data.
    START.call_once(|| unsafe {
        sys::llama_log_set(Some(keep_first_error), std::ptr::null_mut());
        sys::mtmd_helper_log_set(Some(keep_first_error), std::ptr::null_mut());
        sys::llama_backend_init();
        crate::executor::hooks::install();
    });
    FIRST_ERROR.set(None);
    watching_memory(|| call().ok_or_else(|| FIRST_ERROR.take().unwrap_or_else(|| otherwise.to_owned())))
}
