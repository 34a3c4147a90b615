//! A run, from its flags to its output.
//!
//! | File | Job |
//! |---|---|
//! | `args.rs`, `job.rs`, `schedule.rs` | The flags, and the inputs and learning rates that follow from them. |
//! | `planning.rs` | The mesh and the plans that the flags ask for, and their estimate. |
//! | `sharded.rs`, `plain.rs`, `report.rs` | The training loop with this crate, the loop without it, and the output. |
//! | `recipe.rs`, `start.rs`, `saves.rs` | What makes two commands one run, where a run begins, and its checkpoints. |

pub mod args;
pub mod job;
pub mod plain;
pub mod planning;
mod recipe;
mod report;
mod saves;
mod schedule;
pub mod sharded;
pub mod start;
