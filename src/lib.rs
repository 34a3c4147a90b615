//! Sharded tensors for tch.

pub mod checkpoint;
mod comm;
mod dispatch;
mod dtensor;
mod error;
mod ffi;
mod kernels;
mod launch;
mod layout;
mod mesh;
pub mod optim;
mod plan;
mod rules;
mod tensor;
mod trace;
#[cfg(test)]
mod traffic;
mod variable;

pub use dispatch::loss::linear_cross_entropy;
pub use dispatch::{by_name, registry};
pub use dispatch::scopes::{is_loss_parallel_active, loss_parallel, no_fallback, strict};
pub use dispatch::table::{ops_with_rules, register_rule};
pub use dtensor::{DTensor, deferred};
pub use error::{Error, Result};
pub use kernels::loss::LossOptions;
pub use layout::{Placement, Reduce};
pub use plan::Plan;
pub use rules::Rule;
#[allow(unused_imports)]
pub use {launch::*, mesh::*, trace::public::*};
