//! Tells whether an op was called by tch's `Display` for tensors, by walking this thread's call stack.
//!
//! Printing a sharded tensor must fail before it communicates. Often one rank prints alone, and `Display` holds a
//! process-wide lock, so the threads of `simulate` that print too would wait for that lock until the timeout.
//! `Display` calls only ordinary ops, such as `slice`, and its lock is private, so the stack is the only sign of it.
//! The walk decides no value, and only a call that is about to communicate pays for it.

use std::ffi::{c_int, c_void};

unsafe extern "C" {
    fn _Unwind_Backtrace(visit: extern "C" fn(*mut c_void, *mut c_void) -> c_int, state: *mut c_void) -> c_int;
    fn _Unwind_GetRegionStart(frame: *mut c_void) -> usize;
}

/// Whether this thread is inside tch's `Display` for tensors. It takes some microseconds.
pub(crate) fn is_printing() -> bool {
    extern "C" fn visit(frame: *mut c_void, found: *mut c_void) -> c_int {
        let display = <tch::Tensor as std::fmt::Display>::fmt as *const () as usize;
        // SAFETY: the unwinder passes a live frame, and `found` is the flag below.
        unsafe { *found.cast::<bool>() |= _Unwind_GetRegionStart(frame) == display };
        0
    }
    let mut found = false;
    // SAFETY: the visits end before the call returns, and the stack is only read.
    unsafe { _Unwind_Backtrace(visit, (&raw mut found).cast()) };
    found
}
