//! What a plan has said of a variable.

use std::sync::Arc;

use parking_lot::Mutex;
use tch::Tensor;

use crate::Result;
use crate::ffi::{self, WeakTensor};

/// The variable's tensor owns this, so it stays when `set_data` gives the variable other memory.
pub(crate) struct VariableInfo {
    /// The layer that [`Plan::layers`](crate::Plan::layers) has put the variable in, if any.
    pub chosen_layer: Mutex<Option<String>>,
    tensor: WeakTensor,
}

impl VariableInfo {
    /// `None` unless a plan has placed this very tensor.
    pub(crate) fn of(tensor: &Tensor) -> Option<Arc<Self>> {
        ffi::extension(tensor)
    }

    pub(crate) fn attach(tensor: &Tensor) -> Result<Arc<Self>> {
        let info = Arc::new(Self { chosen_layer: Mutex::default(), tensor: WeakTensor::of(tensor) });
        ffi::set_extension(tensor, info.clone())?;
        Ok(info)
    }

    pub(crate) fn tensor(&self) -> Option<Tensor> {
        self.tensor.get()
    }
}
