//! Notices writes to plain memory, which reach no handler.
//!
//! A snapshot is a copy-on-write clone, so it takes no memory, and it has the original's address until something asks for a
//! writable pointer. Some readers ask for one too, so only then are the bytes compared.

use std::ffi::c_void;

use parking_lot::Mutex;
use tch::Tensor;

use super::errors::check;
use super::keys::eagerly;
use super::sys::{TensorPtr, Value};
use super::wrapper::WeakStorage;
use crate::Result;

unsafe extern "C" {
    fn dt_weak_storage_bytes(out: &mut Value, weak: *mut c_void) -> bool;
    fn dt_storage_users(tensor: TensorPtr) -> usize;
    fn dt_same_memory(a: TensorPtr, b: TensorPtr) -> bool;
}

/// The bytes of a storage as they are, and as they were.
pub(crate) struct Snapshot {
    now: Tensor,
    then: Tensor,
}

impl Snapshot {
    /// `None` if no tensor holds the storage.
    pub(crate) fn of(storage: &WeakStorage) -> Result<Option<Self>> {
        let mut bytes = Value::none();
        // SAFETY: a storage's identity is its weak reference, which `storage` keeps.
        check(unsafe { dt_weak_storage_bytes(&mut bytes, storage.identity() as *mut c_void) })?;
        let Some(now) = bytes.to_tensor() else { return Ok(None) };
        Ok(Some(Self { then: clone(&now)?, now }))
    }

    pub(crate) fn has_changed(&mut self) -> Result<bool> {
        // SAFETY: both are live tensors that have a storage.
        if unsafe { dt_same_memory(self.now.as_ptr(), self.then.as_ptr()) } {
            return Ok(false);
        }
        if !eagerly(|| self.now.f_equal(&self.then))? {
            return Ok(true);
        }
        self.then = clone(&self.now)?;
        Ok(false)
    }

    /// Whether any other tensor holds the storage.
    pub(crate) fn is_shared(&self) -> bool {
        // SAFETY: a live tensor that has a storage.
        unsafe { dt_storage_users(self.now.as_ptr()) > 1 }
    }
}

/// Memory that libtorch did not allocate cannot be cloned lazily.
fn clone(bytes: &Tensor) -> Result<Tensor> {
    // A lazy clone changes the original's storage, which the ranks of `simulate` may share.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    Ok(eagerly(|| bytes.f_internal_lazy_clone().or_else(|_| bytes.f_repeat([1])))?)
}
