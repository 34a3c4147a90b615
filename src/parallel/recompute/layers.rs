//! Marks the variables of the layers that a plan recomputes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustc_hash::FxHashMap;
use tch::Tensor;

use crate::Result;
use crate::ffi::{self, Info};

/// The identity of a layer's first variable.
pub(crate) type LayerId = usize;

/// How many marks this process has, so that other programs need not look for any.
static MARKS: AtomicUsize = AtomicUsize::new(0);

/// The extension of each variable in a store that has recomputed layers.
pub(crate) struct Mark {
    /// `None` if the variable's layer is not recomputed. Reading the variable then ends the previous layer's region.
    pub layer: Option<LayerId>,
}

impl Drop for Mark {
    fn drop(&mut self) {
        MARKS.fetch_sub(1, Relaxed);
    }
}

impl Mark {
    pub(crate) fn of(tensor: &Tensor) -> Option<Arc<Self>> {
        ffi::extension(tensor)
    }
}

/// Takes all variables of a store, each with the name of its recomputed layer if it has one. The others keep the layers that
/// earlier plans gave them.
pub(crate) fn mark_layers<'a>(variables: impl Iterator<Item = (&'a Tensor, Option<&'a str>)>) -> Result<()> {
    let mut ids = FxHashMap::default();
    for (variable, name) in variables {
        let layer = match name {
            Some(name) => Some(*ids.entry(name).or_insert(Info::of(variable).map_or(0, |info| info.identity()))),
            None => Mark::of(variable).and_then(|earlier| earlier.layer),
        };
        MARKS.fetch_add(1, Relaxed);
        ffi::set_extension(variable, Arc::new(Mark { layer }))?;
    }
    Ok(())
}

/// Whether any live variable of this process is marked.
#[inline]
pub(crate) fn has_layers() -> bool {
    MARKS.load(Relaxed) > 0
}
