//! What autograd holds in place of a tensor that it saves in a region.

use std::sync::Arc;

use tch::Tensor;

use super::node::{detached, modified};
use super::region::Slot;
use super::tape::{is_recording, with_tape};
use crate::Result;
use crate::ffi::autograd::{in_backward, leaf_of};
use crate::ffi::{self, Info, Saved, Value};

pub(crate) struct Packed(Held);

enum Held {
    Slot(Arc<Slot>),
    /// A tensor that cannot be recomputed, with its version. Backward reads it as it would outside a region.
    Tensor(Value, i64),
}

impl Saved for Packed {
    fn is_active() -> bool {
        is_recording() && !in_backward()
    }

    fn pack(tensor: &Tensor) -> Result<Self> {
        let slot = with_tape(|tape| ffi::realize(tensor).and_then(|()| tape.slot(tensor)));
        if let Some(slot) = slot.expect("a thread that records has its tape free")? {
            return Ok(Self(Held::Slot(slot)));
        }
        // A leaf may be given other data. Any other tensor may own the function that is saving it.
        let is_leaf = leaf_of(tensor) == Info::of(tensor).map(|info| info.identity());
        let held = if is_leaf { tensor.shallow_clone() } else { ffi::alias(tensor, Some(tensor))? };
        Ok(Self(Held::Tensor(held.into(), ffi::version(tensor))))
    }

    fn unpack(&self) -> Result<Value> {
        match &self.0 {
            Held::Slot(slot) if slot.node.is_overwritten() => {
                Err(modified(&slot.read()?.to_tensor().unwrap_or_default()))
            }
            Held::Slot(slot) => slot.read(),
            Held::Tensor(value, version) => {
                let tensor = value.to_tensor().unwrap_or_default();
                if ffi::version(&tensor) == *version { Ok(detached(&tensor)?.into()) } else { Err(modified(&tensor)) }
            }
        }
    }
}
