//! libtorch's thread pool.

use std::ffi::c_void;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use parking_lot::Mutex;

use super::errors::or_panic;
use super::sys;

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
    or_panic(unsafe { sys::dt_parallel_for(count as i64, grain as i64, (&raw const piece).cast(), run) });
    if let Some(panic) = panicked.into_inner() {
        resume_unwind(panic);
    }
}
