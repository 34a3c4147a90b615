//! Lets a thread see a program's calls before they run, and interrupt one with work of its own.
//!
//! Ops come to the top handler. The few calls that are no ops and yet touch autograd's state come to an [`Observer`].

use std::ffi::c_void;

use tch::Tensor;

use super::errors::{answer, check};
use super::sys::{self, AutogradEvent, Outcome, TensorPtr};
use super::value::TensorRef;
use crate::Result;

pub(crate) trait Observer {
    /// `tensor` is undefined unless the event names one. An error is the call's, which then does not run.
    fn before(event: AutogradEvent, tensor: &Tensor) -> Result<()>;
}

/// Runs `f` with all of this thread's ops above autograd sent to the top handler, which must be installed, and its events to `O`.
pub(crate) fn observed<O: Observer, T>(f: impl FnOnce() -> T) -> T {
    extern "C" fn before<O: Observer>(event: AutogradEvent, tensor: TensorPtr) -> Outcome {
        // SAFETY: the shim keeps the tensor during the call.
        answer(|| O::before(event, &*unsafe { TensorRef::new(tensor) }).map(|()| Outcome::Done))
    }
    let _restore = scopeguard::guard(sys::dt_observe(Some(before::<O>)), |outer| _ = sys::dt_observe(outer));
    f()
}

/// Runs `f` outside any [`observed`].
pub(crate) fn unobserved<T>(f: impl FnOnce() -> T) -> T {
    let _restore = is_observed().then(|| scopeguard::guard(sys::dt_observe(None), |outer| _ = sys::dt_observe(outer)));
    f()
}

#[inline]
pub(crate) fn is_observed() -> bool {
    sys::dt_is_observed()
}

/// libtorch's settings of a thread at one moment, such as its dispatch keys, grad mode and autocast.
pub(crate) struct ThreadSettings(*mut c_void);

impl ThreadSettings {
    pub(crate) fn current() -> Self {
        Self(sys::dt_settings_new())
    }

    /// Runs `f` under these settings and unobserved, even if this is called from the middle of an op.
    pub(crate) fn run<F: FnMut() -> Result<()>>(&self, mut f: F) -> Result<()> {
        extern "C" fn run<F: FnMut() -> Result<()>>(state: *mut c_void) -> Outcome {
            // SAFETY: the shim passes the pointer made below, during that call.
            answer(|| unsafe { (*state.cast::<F>())() }.map(|()| Outcome::Done))
        }
        // SAFETY: the settings are this value's own, and the callback does not unwind.
        check(unsafe { sys::dt_with_settings(self.0, (&raw mut f).cast(), run::<F>) })
    }
}

impl Drop for ThreadSettings {
    fn drop(&mut self) {
        // SAFETY: the settings are this value's own, and are not used again.
        unsafe { sys::dt_settings_drop(self.0) }
    }
}
