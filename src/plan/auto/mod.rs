//! Finds plans and estimates their cost, without starting any ranks.
//!
//! One rank of the job is simulated alone, on fake tensors and with a back end that moves nothing. The engine decides
//! from global facts only, so it chooses the layouts and the collectives of the real job. Everything above the back end
//! is the real crate, so FSDP units, buckets, recomputation and pipeline stages need no cost model that would have to
//! be kept true.
//!
//! To find a plan, [`traced`] traces the step into a graph, [`repeats`] drops all but two of the layers that repeat,
//! and [`search`] replays the rest in a simulation for each candidate. [`workload`] simulates a whole training step for
//! an estimate, and [`recommend`] uses estimates to choose a mesh.

mod estimate;
mod fake_backend;
mod recommend;
mod repeats;
mod search;
mod simulation;
mod traced;
mod workload;

pub use estimate::{Estimate, Setup, Traffic};
pub use workload::Workload;
