//! Where a copy on another stage came from. On one device autograd would have saved that very tensor, and backward would see its
//! later writes.

use std::sync::Arc;

use parking_lot::Mutex;
use tch::Tensor;

use crate::ffi::autograd::{grad_enabled, in_backward};
use crate::ffi::{self, Value};
use crate::tensor::convert::required;
use crate::tensor::{Memory, Sharded, Staleness, Stamp};
use crate::{Error, Result};

const OP: &str = "backward";

/// The extension of a copy that autograd may save.
struct Origin {
    /// Kept, so that only a write makes the stamp stale.
    memory: Arc<Memory>,
    stamp: Mutex<Stamp>,
    /// An alias of the source's version counter, and its count at the time of the copy.
    version: (Value, i64),
    /// Only a variable is kept, since an activation's memory would stay until backward.
    variable: Option<Sharded>,
}

/// `copy` is that of `tensor`, which `source` has taken apart.
pub(super) fn remember_origin(copy: &Tensor, tensor: &Tensor, source: &Sharded) -> Result<()> {
    if !grad_enabled() || in_backward() {
        return Ok(());
    }
    let (memory, counter) =
        (source.shard.memory.clone(), ffi::alias(&ffi::eagerly(|| Tensor::from(false)), Some(tensor))?);
    let (stamp, variable) = (Stamp::of(&memory).into(), memory.holds_variable().then(|| source.clone()));
    ffi::set_extension(
        copy,
        Arc::new(Origin { memory, stamp, version: (counter.into(), ffi::version(tensor)), variable }),
    )
}

/// Call it for each operand of a call in backward. A copy whose source has been written through `data()` gets the new values.
/// Any other write is an error, as autograd makes it on one device.
pub(crate) fn refresh_copy(operand: &Tensor) -> Result<()> {
    let Some(origin) = ffi::extension::<Origin>(operand) else { return Ok(()) };
    if origin.stamp.lock().staleness() != Staleness::Written {
        return Ok(());
    }
    let copy = required(operand, OP)?;
    let is_counted = origin.version.0.tensor().is_some_and(|it| ffi::version(&it) != origin.version.1);
    let Some(variable) = origin.variable.as_ref().filter(|_| !is_counted) else {
        let reason = format!(
            "{} was saved on its stage, and its source has been modified by an in-place operation",
            copy.describe()
        );
        return Err(Error::refused(OP, reason, "Write to a copy() of the source, or after backward"));
    };
    *origin.stamp.lock() = Stamp::of(&origin.memory);
    let label = variable.label(OP);
    copy.store(&label, &variable.local(OP)?, &variable.layout())?;
    copy.record_write(&label)
}
