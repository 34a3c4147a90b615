//! The kinds of parallelism that need more than layouts, one folder each.
//!
//! Data, tensor and sequence parallelism are layouts alone: the engine and the table of ops give their collectives.

pub(crate) mod experts;
pub(crate) mod fsdp;
mod function;
pub(crate) mod gradients;
pub(crate) mod overlap;
pub(crate) mod pipeline;
pub(crate) mod recompute;

pub(crate) use function::{call_function, record_function};
