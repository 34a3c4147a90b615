//! Writing, applying and finding plans.

mod aliases;
mod apply;
mod auto;
mod balance;
mod builder;
mod directive;
mod layers;
mod printing;

pub use auto::{Constraints, Estimate, Setup, Traffic, Workload};
pub use builder::Plan;
