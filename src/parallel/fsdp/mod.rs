//! FSDP: fully sharded variables are gathered and reduced a layer at a time.
//!
//! An FSDP *unit* is the sharded variables of one layer. It is all-gathered in one collective when an op first needs one of them,
//! and dropped when all have been read or another unit is needed. Its gradients are reduce-scattered in one collective too. Between
//! hosts and on GPUs, the next unit is prefetched and the last unit's gradients are sent while the rank computes.
//!
//! There are no modules to hook. Take `x.mm(&w.to_kind(BFloat16).tr())`. The cast and the transpose run on the shards, and record
//! their results as [expressions](crate::tensor::expression) of `w`. The product needs its operand gathered, so it takes `w` from
//! its gathered unit and evaluates the expression on that.
//!
//! Only calls that all ranks must make anyway change what is gathered, so all ranks cache the same units without communicating.

mod access;
mod all_gather;
mod backward;
mod eviction;
mod expressions;
mod keep;
mod membership;
mod reduce_scatter;
mod replay;
mod temporaries;
mod unit;

pub(crate) use backward::{Gradient, take_gradient};
pub(crate) use eviction::note_use;
pub(crate) use expressions::{applies_to, with_expression, with_recorded_call};
pub(crate) use keep::keep_gathered;
pub(crate) use membership::form_units;
pub(crate) use replay::{from_unit, local_as};
pub(crate) use temporaries::Temporaries;
