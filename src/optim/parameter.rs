//! What the optimizer works on.

use tch::Tensor;

use crate::variable::Variable;
use crate::{Error, Result};

/// A variable, and this rank's shard of its reduced gradient.
pub(super) struct Parameter {
    pub variable: Variable,
    pub group: usize,
    pub gradient: Tensor,
}

pub(super) fn not_negative(name: &str, value: f64) -> Result<()> {
    if value >= 0.0 { Ok(()) } else { Err(Error::invalid("AdamW", format!("{name} must be at least 0, not {value}"))) }
}

/// Views a complex tensor as pairs of real and imaginary parts. Returns any other tensor as it is.
pub(super) fn as_reals(tensor: &Tensor) -> Result<Tensor> {
    Ok(if tensor.f_is_complex()? { tensor.f_resolve_conj()?.f_view_as_real()? } else { tensor.shallow_clone() })
}
