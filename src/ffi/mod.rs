//! The C++ seam and its safe Rust face.
#![allow(unsafe_code)]

mod allocator;
pub(crate) mod autograd;
pub(crate) mod c10d;
mod op;
mod stack;
mod sys;
mod unboxed;
mod value;
mod wrapper;

use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use parking_lot::Mutex;
use tch::TchError;

pub(crate) use allocator::reuse_large_blocks;
pub(crate) use op::{Handler, Op, Parameter, Type, deliver, eagerly, install, intercept_all};
pub(crate) use stack::is_printing;
pub(crate) use unboxed::{Unboxed, UnboxedHandler, install_unboxed};
pub(crate) use value::{TensorRef, Value, Values, View, values};
pub(crate) use wrapper::{Geometry, Info, Pattern, Payload, Storage, adopt, alias, meta, version, wrap};

use crate::{Error, Result};

/// The error that the shim caught last on this thread, unless `ok`.
#[inline]
fn check(ok: bool) -> Result<()> {
    if ok {
        return Ok(());
    }
    // SAFETY: the shim returns its thread's terminated string, which stays until the next call into it.
    let message = unsafe { CStr::from_ptr(sys::dt_message()) };
    Err(TchError::Torch(message.to_string_lossy().into_owned()).into())
}

/// Runs Rust that C++ called. An error or panic becomes the message of the exception that the shim then throws.
fn answer(body: impl FnOnce() -> Result<sys::Outcome>) -> sys::Outcome {
    let message = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(outcome)) => return outcome,
        Ok(Err(Error::Torch(TchError::Torch(text)))) => {
            text.split("\nException raised from").next().unwrap_or_default().to_owned()
        }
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

/// Splits `0..count` among this rank's threads, in pieces of `grain` or more.
pub(crate) fn parallel_for(count: usize, grain: usize, body: &(dyn Fn(Range<usize>) + Sync)) {
    type Piece<'a> = &'a (dyn Fn(Range<usize>) + Sync);
    extern "C" fn run(state: *const c_void, begin: i64, end: i64) {
        // SAFETY: `state` points at the reference below, which outlives the parallel region.
        unsafe { (*state.cast::<Piece>())(begin as usize..end as usize) }
    }
    let panicked = Mutex::new(None);
    let piece: Piece = &|range| {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| body(range))) {
            *panicked.lock() = Some(panic);
        }
    };
    // SAFETY: `run` does not unwind, and the call returns when every thread is done.
    unsafe { sys::dt_parallel_for(count as i64, grain as i64, (&raw const piece).cast(), run) };
    if let Some(panic) = panicked.into_inner() {
        resume_unwind(panic);
    }
}
