//! Routes cross-entropy by the registry.

use super::table::Intercept;
use crate::Result;
use crate::ffi::{Op, Value, Values};

/// Above autograd: a forward op that takes `self` and `target`.
pub(super) fn route(_op: &'static Op, _arguments: &[Value]) -> Result<Option<Values>> {
    Ok(None)
}

/// Below autograd: what takes this op before its operands are made ready.
pub(super) fn intercept(_op: &Op) -> Option<Intercept> {
    None
}
