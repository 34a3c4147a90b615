//! The TorchScript modules that variables belong to. The shim notes them as libtorch loads them.

use std::ffi::{CStr, c_char};

use tch::Tensor;

use super::errors::check;
use super::sys::TensorPtr;
use crate::Result;

unsafe extern "C" {
    fn dt_name(tensor: TensorPtr) -> *const c_char;
    fn dt_interpret_script(parameter: TensorPtr) -> bool;
}

/// The dotted paths of a parameter in its module, which tch flattens. Other tensors have none.
pub(crate) fn paths(tensor: &Tensor) -> Vec<String> {
    // SAFETY: a live tensor, which keeps the terminated string.
    let name = unsafe { CStr::from_ptr(dt_name(tensor.as_ptr())) };
    name.to_string_lossy().lines().map(str::to_owned).collect()
}

/// If `tensor` is a module's parameter, has that module run its ops one by one from now on, as a model in Rust does.
///
/// After a method's first calls, the executor would fuse groups of ops and differentiate them itself, on detached operands.
/// Recomputation would then miss its layers' variables, and stages would send a tensor once for each group.
pub(crate) fn interpret(tensor: &Tensor) -> Result<()> {
    // SAFETY: a live tensor.
    check(unsafe { dt_interpret_script(tensor.as_ptr()) })
}
