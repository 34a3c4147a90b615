//! Activation recomputation, or checkpointing: drops the tensors that autograd saves, and computes them again in backward.
//!
//! While a *region* is open, each call below autograd is recorded, and each of its results gets a *node* that says how to make
//! it. Autograd is given a *slot* with that node in place of the tensor, so the memory goes when the program lets go of it.
//! When backward first reads a slot, the calls that the region's slots need are replayed.
//!
//! Take `y = (x.mm(w) + b).relu().mm(v)`. Autograd saves `x`, `w`, `v` and the result of `relu`. The first three come from
//! outside, and are *saved*. The fourth is replayed from `x`, `w` and `b`. No slot needs `y`, so the last product is not replayed.
//!
//! Nodes own the calls that made them, and calls own the nodes of their inputs, so what no slot needs is dropped. A replay is a pure
//! function of the saved tensors: an in-place op is replayed on a copy.

mod layers;
mod live;
mod node;
mod packed;
mod region;
mod tape;

pub(crate) use layers::{Mark, has_layers, mark_layers};
pub(crate) use node::{Call, Input};
pub(crate) use packed::Packed;
pub(crate) use tape::{
    Regions, Tape, before_local_access, before_raw_write, current_scope, end_layer, is_recording, scope, with_tape,
};
