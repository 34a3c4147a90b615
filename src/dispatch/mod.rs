//! The path of a call, from libtorch's dispatcher to the local kernel. It asks the table and names no op.
//!
//! Every op on a DTensor comes to [`keys::Low`], below autograd, unless the [`fast_path`] can finish it. Those that the table
//! overrides come first to [`keys::High`], above autograd, and those on a tensor that one rank owns to [`keys::Top`].

mod bounded;
mod cache;
mod call;
mod decision;
mod expressions;
mod fake;
mod fast_path;
mod forms;
mod gathered_view;
mod inspector;
mod install;
mod keys;
mod labels;
mod local;
mod mismatches;
mod operands;
mod reads;
mod recording;
mod rule_check;
mod shapes;
mod timing;
mod unsharded;

pub(crate) use cache::forget;
pub(crate) use install::{
    install, install_fake_mode, install_faster_kernels, install_read_guard, install_recomputation,
};
pub(crate) use reads::guarding_reads;
pub use timing::time_part_of_call;
#[cfg(test)]
pub(crate) use {
    cache::forget_decisions,
    inspector::{Inspecting, Inspector},
    operands::Operands,
};
