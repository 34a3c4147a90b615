//! Where a copy on another stage came from. On one device autograd would have saved that very tensor, and backward would see its
//! later writes.

use std::sync::Arc;

use parking_lot::Mutex;
use tch::Tensor;

use crate::ffi::autograd::{grad_enabled, in_backward};
use crate::tensor::convert::required;
use crate::tensor::{Memory, Origin, Sharded, Staleness, Stamp, VersionCounter};
use crate::{Error, Result};

const OP: &str = "backward";

/// The origin of a copy that autograd may save.
struct Source {
    /// Kept, so that only a write makes the stamp stale.
    memory: Arc<Memory>,
    stamp: Mutex<Stamp>,
    version: VersionCounter,
    /// Only a variable is kept, since an activation's memory would stay until backward.
    variable: Option<Sharded>,
}

/// `copy` is that of `tensor`, which `source` has taken apart.
pub(super) fn remember_origin(copy: &Tensor, tensor: &Tensor, source: &Sharded) -> Result<()> {
    if !grad_enabled() || in_backward() {
        return Ok(());
    }
    let memory = source.shard.memory.clone();
    let (stamp, variable) = (Stamp::of(&memory).into(), memory.holds_variable().then(|| source.clone()));
    let origin = Source { memory, stamp, version: VersionCounter::of(tensor)?, variable };
    required(copy, OP)?.shard.memory.set_origin(Arc::new(origin));
    Ok(())
}

impl Origin for Source {
    /// A copy of a variable that has been written through `data()` gets the new values. Any other write is an error, as autograd
    /// makes it on one device.
    fn refresh(&self, copy: &Tensor) -> Result<()> {
        if self.stamp.lock().staleness() != Staleness::Written {
            return Ok(());
        }
        let copy = required(copy, OP)?;
        let is_counted = self.version.writes() != 0;
        let Some(variable) = self.variable.as_ref().filter(|_| !is_counted && !copy.shard.is_view()) else {
            let reason = format!(
                "{} was saved on its stage, and its source has been modified by an in-place operation",
                copy.describe()
            );
            return Err(Error::refused(OP, reason, "Write to a copy() of the source, or after backward"));
        };
        *self.stamp.lock() = Stamp::of(&self.memory);
        let label = variable.label(OP);
        copy.store(&label, &variable.local(OP)?, &variable.layout())?;
        copy.record_write(&label)
    }
}
