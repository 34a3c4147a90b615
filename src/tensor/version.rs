//! Follows autograd's count of the writes to a tensor.

use tch::Tensor;

use crate::Result;
use crate::ffi::{self, Value};

/// Shares a tensor's version counter, and keeps none of its data alive.
pub(crate) struct VersionCounter {
    alias: Value,
    first: i64,
}

impl VersionCounter {
    pub(crate) fn of(tensor: &Tensor) -> Result<Self> {
        let alias = ffi::alias(&ffi::eagerly(|| Tensor::from(false)), Some(tensor))?;
        Ok(Self { first: ffi::version(&alias), alias: alias.into() })
    }

    /// How often the tensor and its views have been written since this was made.
    pub(crate) fn writes(&self) -> i64 {
        self.alias.tensor().map_or(0, |alias| ffi::version(&alias) - self.first)
    }
}
