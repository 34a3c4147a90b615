//! Optimizers that work on shards, and whose state a [checkpoint](crate::checkpoint) holds.
//!
//! [`AdamW`], [`Sgd`] and [`Muon`] implement [`Optimizer`], and so can yours. `docs/optimizers.md` has an example.

mod adamw;
mod batch;
mod buckets;
mod clipping;
mod muon;
mod optimizer;
mod parameter;
mod roles;
mod sgd;
mod state;
mod step;

pub use adamw::AdamW;
pub use batch::Update;
pub use muon::{Muon, MuonConfig};
pub use optimizer::Optimizer;
pub(crate) use roles::{optimizer_of, roles};
pub use sgd::Sgd;
pub use state::State;
pub(crate) use state::VariableState;
