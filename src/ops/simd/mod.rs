//! What the crate's own CPU kernels share.

mod few_rows;
mod rows;
mod softmax;

pub(super) use few_rows::{Operand, dot_products, weighted_sums};
pub(super) use rows::{Element, Rows};
pub(super) use softmax::{Real, RowGradient, Scan};
