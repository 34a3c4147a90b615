//! Mesh shapes, placements, shard arithmetic and the steps between two layouts. Nothing here knows libtorch.

mod axes;
mod cut;
mod dims;
mod draw;
mod placement;
mod ranges;
mod split;
mod steps;
pub(crate) mod strides;
mod tensor_layout;
#[cfg(test)]
mod tests;

pub(crate) use axes::Axes;
pub(crate) use cut::{Cut, gcd};
pub(crate) use dims::{Dims, wrap_dim};
pub(crate) use placement::{Owner, Part, Parts};
pub use placement::{Placement, Reduce};
pub(crate) use ranges::{Ranges, append, count, intersect, part_of};
pub(crate) use steps::Step;
pub(crate) use tensor_layout::Layout;
