//! Pipeline parallelism: sends operands between stages, and runs micro-batches in the 1F1B schedule.
//!
//! Operands are sent above autograd, so backward needs no rule of its own. Take `x.mm(&w)`, with `x` on stage 0 and `w` on stage 1.
//! Stage 0 sends `x` to stage 1, and the product reads and saves that copy. Every other reader of `x` on stage 1 gets the same
//! copy, so `x` is sent once, and the sum of its gradients is sent back once.
//!
//! All ranks run every call, so they build the same graph. A rank that is absent from the operands skips the kernel.

mod colocate;
mod schedule;
mod send;
mod shared_variables;
mod stage_copy;

pub(crate) use colocate::colocate;
