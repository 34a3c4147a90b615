//! Carries errors between C++ and Rust, in both directions, without unwinding through the other language.
//!
//! - Every function of the shim is `noexcept`. One that can fail returns false, and [`check`] or [`or_panic`] gets the message.
//! - A Rust callback that can fail runs in [`answer`], and the shim throws its error. Destructors, the allocator and the
//!   replaced functions of the C library have no caller to report to, so a panic in one aborts, as in any `extern "C"` function.

use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tch::TchError;

use super::sys;
use crate::error::without_cpp_stack;
use crate::{Error, Result};

/// Unless `ok`, returns the error that the shim caught last on this thread.
#[inline]
pub(super) fn check(ok: bool) -> Result<()> {
    if ok {
        return Ok(());
    }
    // SAFETY: the shim returns its thread's terminated string, which stays until the next call into it.
    let message = unsafe { CStr::from_ptr(sys::dt_message()) };
    Err(TchError::Torch(message.to_string_lossy().into_owned()).into())
}

/// As [`check`], but panics with libtorch's message. It is for calls that fail only through a bug in the caller.
#[inline]
pub(super) fn or_panic(ok: bool) {
    #[cold]
    fn fail() -> ! {
        panic!("{}", check(false).unwrap_err())
    }
    if !ok {
        fail()
    }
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

#[cfg(test)]
mod tests {
    use std::fs;

    /// The C++ files' functions with C linkage, each up to its body. All start in the first column.
    fn exported_signatures() -> Vec<String> {
        let mut signatures = Vec::new();
        for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/ffi/cpp")).unwrap() {
            let source = fs::read_to_string(entry.unwrap().path()).unwrap();
            let (mut is_in_block, mut rest) = (false, source.as_str());
            while let Some((line, next)) = rest.split_once('\n') {
                let is_exported = is_in_block || line.starts_with("extern \"C\"");
                if line == "extern \"C\" {" {
                    is_in_block = true;
                } else if line == "}  // extern \"C\"" {
                    is_in_block = false;
                } else if is_exported && line.contains('(') && !line.starts_with([' ', '/', '#']) {
                    signatures.push(rest[..rest.find(['{', ';']).unwrap()].to_owned());
                }
                rest = next;
            }
        }
        signatures
    }

    #[test]
    fn every_function_that_the_shim_exports_is_noexcept() {
        let signatures = exported_signatures();
        assert!(signatures.len() > 80, "{signatures:#?}");
        for signature in signatures {
            let is_cancellation_point =
                [" dt_open(", " dt_write(", " dt_close("].iter().any(|it| signature.contains(it));
            assert!(is_cancellation_point || signature.contains(") noexcept "), "{signature}must be noexcept");
        }
    }
}
