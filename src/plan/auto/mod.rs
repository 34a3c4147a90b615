//! Finds plans and says what they cost, with no such ranks running.
//!
//! One rank simulates its part of a job alone, on fake tensors. The engine decides from global facts only, so it chooses the layouts
//! and the collectives of the real job, and no second model of it has to be kept true.

mod alone;
mod estimate;
mod recommend;
mod repeats;
mod search;
mod simulation;
mod traced;
mod workload;

pub use estimate::{Estimate, Setup, Traffic};
pub use workload::Workload;
