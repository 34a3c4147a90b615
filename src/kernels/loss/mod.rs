//! Cross-entropy on logits whose classes lie on several ranks.
//!
//! Every form of the loss is `sum(q * (logsumexp(x) - x))` over a row's classes, where `q` folds in the target, the
//! class weights and the smoothing. Each rank boils its classes down to five numbers a row, one all-gather exchanges
//! them, and the gradient `sum(q) * softmax(x) - q` then needs nothing more from other ranks.

mod cpu;
mod fit;
mod frame;
mod fused;
mod head;
mod labels;
pub(crate) mod nll;
mod rows;
mod simd;

pub(crate) use frame::split_classes;
pub(crate) use fused::cross_entropy;
pub(crate) use head::linear_cross_entropy;
pub use labels::LossOptions;
