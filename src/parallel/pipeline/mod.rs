//! Pipeline parallelism: sends operands between stages, and runs micro-batches in the 1F1B schedule or an interleaved one.
//!
//! Operands are sent above autograd, so backward needs no rule of its own. Take `x.mm(&w)`, with `x` on stage 0 and `w` on stage 1.
//! Stage 0 sends `x` to stage 1, and the product reads and saves that copy. Every other reader of `x` on stage 1 gets the same
//! copy, so `x` is sent once, and the sum of its gradients is sent back once.
//!
//! All ranks run every call, so they build the same graph. A rank that is absent from the operands skips the kernel.
//!
//! The [`order`] of the passes puts off backward passes, which a plain loop runs at once. [`hazards`] finds the calls that could tell the
//! difference, and before such a call all stages take a [`turn`], in which they work off their [`backlog`]. With interleaved stages the order
//! also puts off forward passes, by a [`recording`] of the closure's calls.

mod absent;
mod backlog;
mod colocate;
mod footprint;
mod hazards;
mod late_gradients;
mod lazy;
mod losses;
mod micro_batch;
mod numbers;
mod order;
mod origin;
mod progress;
mod record;
mod recording;
mod running;
mod schedule;
mod send;
mod shared_variables;
mod stage_copy;
mod timeline;
mod turn;

pub(crate) use colocate::colocate;
pub(crate) use hazards::{Access, after_from_local, before_call};
pub(crate) use late_gradients::{runs_along, take_gradient};
pub(crate) use lazy::{Lazy, compute, has_lazy};
pub(crate) use numbers::{before_reading_number, replicate_number};
pub(crate) use record::record;
pub(crate) use schedule::{Outcome, run};
