//! Finds plans and estimates their cost, without starting any ranks.
//!
//! One rank of the job is simulated alone, on fake tensors and with a back end that moves nothing. The engine decides
//! from global facts only, so it chooses the layouts and the collectives of the real job. Everything above the back end
//! is the real crate, so FSDP units, buckets, recomputation and pipeline stages need no cost model that would have to
//! be kept true. [`hardware`] has the prices that turn what a simulation counts into time.
//!
//! | To find | Files |
//! |---|---|
//! | a tensor-parallel plan | [`traced`] traces the step, [`repeats`] drops the layers that repeat, and [`search`] replays the rest for each candidate. |
//! | stages | [`layers`] measures each layer's share of the step. |
//! | an estimate | [`rank`] simulates a training step, and [`estimating`] joins those of a pipeline's stages. |
//! | a whole setup | [`constraints`] lists the candidates, [`profile`] predicts their costs, and [`recommend`] estimates the best. |

mod constraints;
mod estimate;
mod estimating;
mod hardware;
mod layers;
mod memory;
mod profile;
mod rank;
mod recommend;
mod repeats;
mod search;
mod setup;
mod simulation;
mod traced;
mod workload;

pub use constraints::Constraints;
pub use estimate::{Estimate, Traffic};
pub use setup::Setup;
pub use workload::Workload;
