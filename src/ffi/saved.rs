//! Saved-tensor hooks: Rust packs and unpacks the tensors that autograd saves for backward.

use std::ffi::c_void;

use tch::Tensor;

use super::errors::{answer, check};
use super::sys::{self, Outcome, TensorPtr, Value};
use super::value::TensorRef;
use crate::Result;

/// What autograd keeps in place of a tensor, until backward is done with it.
pub(crate) trait Saved: Sized + Send + Sync {
    /// Whether this thread's tensors are to be packed now.
    fn is_active() -> bool;
    /// Autograd does not check a packed tensor for later writes.
    fn pack(tensor: &Tensor) -> Result<Self>;
    /// Returns the tensor's values. This runs below autograd and autocast, as the low handler does.
    fn unpack(&self) -> Result<Value>;
}

/// Installs the hooks for the rest of the process. Call this once.
pub(crate) fn install_saver<S: Saved>() -> Result<()> {
    extern "C" fn is_active<S: Saved>() -> Outcome {
        answer(|| Ok(if S::is_active() { Outcome::Done } else { Outcome::Passed }))
    }
    extern "C" fn pack<S: Saved>(tensor: TensorPtr, state: &mut *mut c_void) -> Outcome {
        answer(|| {
            // SAFETY: the shim keeps the tensor during the call.
            let tensor = unsafe { TensorRef::new(tensor) };
            *state = Box::into_raw(Box::new(S::pack(&tensor)?)).cast();
            Ok(Outcome::Done)
        })
    }
    extern "C" fn unpack<S: Saved>(state: *const c_void, out: &mut Value) -> Outcome {
        answer(|| {
            // SAFETY: the shim passes the box that `pack` made, and keeps it during the call.
            *out = unsafe { &*state.cast::<S>() }.unpack()?;
            Ok(Outcome::Done)
        })
    }
    let drop = super::autograd::drop_box::<S>;
    let saver = sys::Saver { is_active: is_active::<S>, pack: pack::<S>, unpack: unpack::<S>, drop };
    // SAFETY: the shim copies the struct, and its functions do not unwind.
    check(unsafe { sys::dt_install_saver(&saver) })
}
