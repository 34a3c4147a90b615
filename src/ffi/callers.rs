//! Tells which of tch's functions has called an op, by walking this thread's call stack. A walk takes some microseconds.

use std::ffi::{c_int, c_void};

unsafe extern "C" {
    fn _Unwind_Backtrace(visit: extern "C" fn(*mut c_void, *mut c_void) -> c_int, state: *mut c_void) -> c_int;
    fn _Unwind_GetRegionStart(frame: *mut c_void) -> usize;
}

/// Whether this thread is inside tch's `Display` for tensors.
///
/// Printing a sharded tensor must fail before it communicates. Often one rank prints alone, and `Display` holds a
/// process-wide lock, so the threads of `simulate` that print too would wait for that lock until the timeout.
/// `Display` calls only ordinary ops, such as `slice`, and its lock is private, so the stack is the only sign of it.
/// The walk decides no value, and only a call that is about to communicate pays for it.
pub(crate) fn is_printing() -> bool {
    is_inside(<tch::Tensor as std::fmt::Display>::fmt as *const ())
}

/// Whether this thread is inside the function by which tch copies a tensor's values into Rust's memory.
pub(super) fn is_copying_data() -> bool {
    is_inside(torch_sys::at_copy_data as *const ())
}

fn is_inside(function: *const ()) -> bool {
    struct Search {
        start: usize,
        is_found: bool,
    }
    extern "C" fn visit(frame: *mut c_void, search: *mut c_void) -> c_int {
        // SAFETY: the unwinder passes a live frame, and the `Search` below.
        let (start, search) = unsafe { (_Unwind_GetRegionStart(frame), &mut *search.cast::<Search>()) };
        search.is_found |= start == search.start;
        0
    }
    let mut search = Search { start: function as usize, is_found: false };
    // SAFETY: the visits end before the call returns, and the stack is only read.
    unsafe { _Unwind_Backtrace(visit, (&raw mut search).cast()) };
    search.is_found
}
