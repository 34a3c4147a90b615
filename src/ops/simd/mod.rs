//! What the crate's own CPU kernels for the loss and for attention share.

mod rows;
mod softmax;

pub(super) use rows::{Element, Rows};
pub(super) use softmax::{Real, RowGradient, Scan};
