//! Starts ranks: as processes, as threads, or by joining a job that something else started.

mod attempt;
mod child;
mod children;
mod gpus;
mod join;
mod kubeflow;
mod launched;
mod launcher;
mod options;
mod os;
mod parent;
mod rank;
mod rendezvous;
mod slurm_mpi;
mod store;
#[cfg(test)]
mod tests;
mod threads;
mod watchdog;

pub use launcher::{Launcher, launch, simulate};
pub(crate) use options::default_timeout;
pub(crate) use os::limit_this_thread;
pub(crate) use rank::{cause_of, quietly};
