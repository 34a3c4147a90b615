//! What a program calls on tensors and meshes, and the modes that it enters.

mod dtensor;
mod loss;
mod mesh;
mod modes;
mod pipeline;

pub use dtensor::DTensor;
pub use loss::IntoLoss;
pub use modes::{autocast, deferred, keep_gathered, recompute};
