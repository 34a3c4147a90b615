//! Filling a variable from a stored tensor, for checkpoints and pretrained weights alike.

use std::path::Path;

use tch::Tensor;

use super::error::problem;
use crate::Result;
use crate::fingerprint::hash;
use crate::tensor::deferred::realize_empty;
use crate::tensor::label_of;
use crate::variable::{self, Variable};

/// The names that a load found on one side only, each list sorted.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unmatched {
    /// The variables that were not stored. They keep their values.
    pub missing: Vec<String>,
    /// What was stored, and no variable asked for.
    pub unexpected: Vec<String>,
}

/// Fails unless the stored tensor `name` in the file `path` has the shape that is `wanted` for the variable.
pub(super) fn expect_shape(variable: &Variable, wanted: &[i64], path: &Path, name: &str, shape: &[i64]) -> Result<()> {
    if shape == wanted {
        return Ok(());
    }
    Err(problem(
        path,
        format!(
            "{name:?} has the shape {shape:?}, but the variable {:?} has {:?}",
            variable.name(),
            variable.tensor.size()
        ),
    ))
}

/// Lets `fill` overwrite this rank's shard of a variable. A deferred variable skips its initialisation.
pub(super) fn overwrite(variable: &Variable, fill: impl FnOnce(&Tensor) -> Result<()>) -> Result<()> {
    realize_empty(&variable.tensor)?;
    let local = variable::local(&variable.tensor)?;
    let filled = fill(&local);
    // The ranks have compared their files, so the fingerprint needs none of the values.
    variable::written(&variable.tensor, |mesh| {
        label_of(mesh, "load", mesh.world().next_serial(hash(variable.name())), &[], &[])
    })
    .and(filled)
}
