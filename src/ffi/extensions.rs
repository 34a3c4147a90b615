//! Rust values that a tensor owns, at most one of each type.
//!
//! An extension belongs to the tensor and not to its memory: a variable keeps it through `set_data`, and a view does not share it.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;
use tch::Tensor;

use super::autograd::drop_box;
use super::errors::check;
use super::sys;
use crate::Result;

type Extension = Arc<dyn Any + Send + Sync>;
type Extensions = Mutex<Vec<Extension>>;

fn extensions(tensor: &Tensor) -> Option<&Extensions> {
    // SAFETY: a live tensor. Only `set_extension` gives a tensor state, and the tensor keeps it during the callers' short borrows.
    unsafe { sys::dt_kept_with(tensor.as_ptr()).cast::<Extensions>().as_ref() }
}

pub(crate) fn extension<T: Any + Send + Sync>(tensor: &Tensor) -> Option<Arc<T>> {
    extensions(tensor)?.lock().iter().find(|it| it.is::<T>())?.clone().downcast().ok()
}

/// Replaces the tensor's extension of type `T`.
pub(crate) fn set_extension<T: Any + Send + Sync>(tensor: &Tensor, value: Arc<T>) -> Result<()> {
    let Some(extensions) = extensions(tensor) else {
        let state = Box::into_raw(Box::new(Extensions::new(vec![value])));
        // SAFETY: a live tensor. The shim owns the box from here on, also if it fails.
        return check(unsafe { sys::dt_keep_with(tensor.as_ptr(), state.cast(), drop_box::<Extensions>) });
    };
    let mut all = extensions.lock();
    let replaced = all.iter().position(|it| it.is::<T>()).map(|at| all.swap_remove(at));
    all.push(value);
    // Dropping an extension can drop tensors, so the lock goes first.
    drop(all);
    drop(replaced);
    Ok(())
}
