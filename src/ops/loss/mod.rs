//! Losses, and above all cross-entropy on logits whose classes are split.
//!
//! Every form of the loss is `sum(q * (logsumexp(x) - x))` over a row's classes, where `q` folds in the target, the
//! class weights and the smoothing. Each rank reduces its classes to five numbers a row, one all-gather exchanges
//! them, and the gradient `sum(q) * softmax(x) - q` then needs nothing more from other ranks.

mod cpu;
mod entries;
mod fit;
mod frame;
mod fused;
mod head;
mod nll;
mod pointwise;
mod rows;
mod simd;
mod targets;

pub(super) use entries::{join_log_softmax_backward, override_by_registry, postpone_log_softmax, register};
pub use head::linear_cross_entropy;
pub use targets::LossOptions;
