//! The back end for ranks on one machine, processes or threads.

mod channels;
mod collectives;
mod deadlock;
mod endpoint;
mod reduce;
mod segment;

pub(super) use collectives::Shared;
pub(crate) use endpoint::Endpoint;
pub(crate) use segment::{Memfd, Segment};
