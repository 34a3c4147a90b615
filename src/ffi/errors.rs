//! Carries errors across the seam, in both directions.

use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tch::TchError;

use super::sys;
use crate::error::without_cpp_stack;
use crate::{Error, Result};

/// The error that the shim caught last on this thread, unless `ok`.
#[inline]
pub(super) fn check(ok: bool) -> Result<()> {
    if ok {
        return Ok(());
    }
    // SAFETY: the shim returns its thread's terminated string, which stays until the next call into it.
    let message = unsafe { CStr::from_ptr(sys::dt_message()) };
    Err(TchError::Torch(message.to_string_lossy().into_owned()).into())
}

/// Runs Rust that C++ called. An error or panic becomes the message of the exception that the shim then throws.
pub(super) fn answer(body: impl FnOnce() -> Result<sys::Outcome>) -> sys::Outcome {
    let message = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(outcome)) => return outcome,
        Ok(Err(Error::Torch(TchError::Torch(text)))) => without_cpp_stack(&text).to_owned(),
        Ok(Err(error)) => error.to_string(),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            format!("tch-dtensor panicked: {}", text.unwrap_or("no message"))
        }
    };
    // SAFETY: the shim copies the bytes.
    unsafe { sys::dt_set_message(message.as_ptr(), message.len()) };
    sys::Outcome::Failed
}
