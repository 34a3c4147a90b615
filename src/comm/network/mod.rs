//! The back end for ranks on different machines, and for GPUs: libtorch's c10d.

mod coalesced;
mod collectives;
mod connection;
mod connector;
mod flat;
mod job_store;
mod monitor;

pub(crate) use connector::Network;
pub(crate) use job_store::JobStore;
pub(crate) use monitor::Monitor;
