//! Starts ranks: as processes, as threads, or by joining a job that something else started.

mod attempt;
mod invitation;
mod join;
mod launcher;
mod options;
mod os;
mod rank;
mod spawn;
mod starters;
#[cfg(test)]
mod tests;
mod threads;
mod watchdog;

pub use launcher::{Launcher, launch, simulate};
pub(crate) use options::default_timeout;
pub(crate) use rank::{cause_of, quietly};
