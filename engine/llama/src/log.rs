//! Keeps llama.cpp quiet, and turns its error lines and exceptions into our errors.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::sync::Once;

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
    call().ok_or_else(|| LlamaError(FIRST_ERROR.take().unwrap_or_else(|| otherwise.to_owned())))
}

/// Takes a string from the shim: a result, or an exception's message.
#[repr(C)]
pub(crate) struct TextSink<'a> {
    write: unsafe extern "C" fn(*mut c_void, *const c_char, usize),
    target: *mut c_void,
    borrow: PhantomData<&'a mut String>,
}

impl<'a> TextSink<'a> {
    pub(crate) fn new(target: &'a mut String) -> Self {
        unsafe extern "C" fn write(target: *mut c_void, text: *const c_char, length: usize) {
            // SAFETY: the shim passes the sink's own target, and the data and size of a live `std::string`.
            unsafe {
                let text = std::slice::from_raw_parts(text.cast(), length);
                *target.cast::<String>() = String::from_utf8_lossy(text).into_owned();
            }
        }
        Self { write, target: std::ptr::from_mut(target).cast(), borrow: PhantomData }
    }
}
