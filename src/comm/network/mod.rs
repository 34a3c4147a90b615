//! The back end for ranks on different machines, and for GPUs: libtorch's c10d.

mod board;
mod collectives;
mod connection;
mod connector;
mod flat;
mod monitor;
mod parcels;

pub(crate) use board::Board;
pub(crate) use connector::Network;
pub(crate) use monitor::Monitor;
