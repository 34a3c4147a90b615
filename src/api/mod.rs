//! What a program calls on tensors and meshes, and the modes that it enters.

mod dtensor;
mod mesh;
mod modes;
mod pipeline;

pub use dtensor::DTensor;
pub use modes::{autocast, deferred, keep_gathered, recompute};
