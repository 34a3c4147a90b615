//! What a closure that computes a loss may return.

use tch::Tensor;

use crate::error::without_cpp_stack;
use crate::{Error, Result};

/// What a closure that computes a loss may return: the `Tensor`, or a `Result` of it with any error that `anyhow` takes.
///
/// A closure that uses `?` must name its error type, as `anyhow::Ok(loss)` does.
pub trait IntoLoss {
    /// The loss, or an error with the text of the closure's error and of its causes.
    fn into_loss(self) -> Result<Tensor>;
}

impl IntoLoss for Tensor {
    fn into_loss(self) -> Result<Tensor> {
        Ok(self)
    }
}

impl<E: Into<anyhow::Error>> IntoLoss for Result<Tensor, E> {
    fn into_loss(self) -> Result<Tensor> {
        self.map_err(|error| Error::invalid("the loss", without_cpp_stack(&format!("{:#}", error.into()))))
    }
}
