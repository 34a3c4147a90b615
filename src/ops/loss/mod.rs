//! Losses, and above all cross-entropy on logits whose classes are split.
//!
//! Every form of the loss is `sum(q * (logsumexp(x) - x))` over a row's classes, where `q` folds in the target, the
//! class weights and the smoothing. Each rank reduces its classes to five numbers a row, one all-gather exchanges
//! them, and the gradient `sum(q) * softmax(x) - q` then needs nothing more from other ranks.
//!
//! The five numbers of a row are the maximum, the sum of exponentials, the sum of `q * (max - x)`, the sum of `q`, and
//! the target's weight. On the CPU both passes use the rank's threads and the SIMD instructions found at run time;
//! other devices run the same steps as libtorch ops. The tests run AVX2, AVX-512 and those ops on a CPU, but not NEON.

mod cpu;
mod entries;
mod fused;
mod head;
mod loss_context;
mod nll;
mod pointwise;
mod row_losses;
mod rows;
mod targets;

pub(super) use entries::{fuse_log_softmax_backward, override_by_registry, postpone_log_softmax, register};
pub use head::linear_cross_entropy;
pub use targets::LossOptions;
