//! A run, from its flags to its output.
//!
//! | File | Job |
//! |---|---|
//! | `args.rs`, `job.rs`, `inputs.rs` | The flags, and the model and data that they name. |
//! | `planning.rs` | The mesh and the plans that the flags ask for, and their estimate. |
//! | `sharded.rs`, `plain.rs` | The training loop with this crate, and the loop without it. |
//! | `loss.rs`, `dpo.rs`, `optimizer.rs`, `schedule.rs` | A step's loss, update and learning rate. |
//! | `report.rs`, `metrics.rs`, `chart.rs` | What a run shows. |
//! | `recipe.rs`, `start.rs`, `saves.rs` | What makes two commands one run, where a run begins, and its checkpoints. |

pub mod args;
mod chart;
mod dpo;
mod inputs;
pub mod job;
mod loss;
mod metrics;
pub mod optimizer;
pub mod plain;
pub mod planning;
mod recipe;
mod report;
mod saves;
mod schedule;
pub mod sharded;
pub mod start;
