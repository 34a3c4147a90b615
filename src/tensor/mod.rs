//! What a DTensor holds behind its wrapper, and how its data moves.
//!
//! | Question | Type |
//! |---|---|
//! | Which memory is this, whose is it, and has it been written? | [`Memory`] |
//! | Is this copy stale? | [`Stamp`] |
//! | How are these local values made again? | [`Derived`] |
//! | How is this call made again? | [`RecordedCall`] |

mod border;
mod buffer;
pub(crate) mod coalesced;
pub(crate) mod convert;
mod copies;
pub(crate) mod deferred;
mod derived;
mod exchange;
pub(crate) mod expression;
pub(crate) mod gradient;
mod labels;
pub(crate) mod local;
mod memory;
pub(crate) mod movement;
mod parts;
mod pending;
mod record;
pub(crate) mod regions;
pub(crate) mod reshard;
mod shard;
mod sharded;
mod sharding;
mod spares;
mod stamp;
mod variable;
mod version;

pub(crate) use buffer::Buffer;
pub(crate) use copies::{conform, copy_as, dtype_name, marked_like, new_zeros};
pub(crate) use derived::{Derived, Refill};
pub(crate) use exchange::Exchange;
pub(crate) use labels::{LabelBuilder, attach, label_of, note_local_writes};
pub(crate) use memory::{Memory, OldAliases, Origin, Terms};
pub(crate) use parts::layout_for;
pub(crate) use pending::Pending;
pub(crate) use record::{Callee, RecordedCall, flatten};
pub(crate) use shard::Shard;
pub(crate) use sharded::{Sharded, same_mesh, wrap};
pub(crate) use sharding::Sharding;
pub(crate) use stamp::{Staleness, Stamp};
pub(crate) use variable::VariableInfo;
pub(crate) use version::VersionCounter;
