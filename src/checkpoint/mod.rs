//! Pretrained weights, checkpoints and export, for sharded and for plain variables.
//!
//! Every rank makes the same call, and an error on one is an error on all, except in [`Weights::open`], which does not
//! communicate. `docs/checkpoints.md` has the format.

mod file;
mod index;
mod ranks;
mod region;
mod state;
mod weights;

use std::fmt::Display;
use std::path::Path;

use tch::Tensor;

pub use state::{load, save};
pub use weights::{Weights, export};

use crate::tensor::deferred::realize_empty;
use crate::variable::{self, Variable};
use crate::{Error, Result};

/// Fails unless the tensor `name` in the file `path`, which has this shape, fits the variable.
fn expect_shape(variable: &Variable, path: &Path, name: &str, shape: &[i64]) -> Result<()> {
    let wanted = variable.tensor.size();
    if shape == wanted {
        return Ok(());
    }
    Err(problem(
        path,
        format!("{name:?} has the shape {shape:?}, but the variable {:?} has {wanted:?}", variable.name()),
    ))
}

/// Lets `fill` set all of this rank's part of a variable. A deferred one is spared its initialisation.
fn overwrite<T>(variable: &Variable, fill: impl FnOnce(&Tensor) -> Result<T>) -> Result<T> {
    realize_empty(&variable.tensor)?;
    let filled = fill(&variable::local(&variable.tensor)?);
    variable::written(&variable.tensor).and(filled)
}

fn problem(path: &Path, problem: impl Display) -> Error {
    Error::File { path: path.into(), problem: problem.to_string() }
}

/// Names the file that an error is about.
trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Display> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| problem(path, error))
    }
}
