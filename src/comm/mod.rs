//! Collectives: shared memory within a machine, c10d between machines.
//!
//! A [`Group`] corresponds to c10d's `ProcessGroup`. Each rank has one [`Communicator`], which makes its groups and
//! gives each a [back end](backend::Backend).

pub(crate) mod backend;
mod buffers;
pub(crate) mod call;
mod check_queue;
mod coalesced;
mod communicated;
mod communicator;
mod divergence;
mod fake_backend;
mod group;
mod markers;
mod network;
mod point_to_point;
mod scheduling;
mod settings;
mod shared;
mod signals;
mod stop;
mod stopwatch;
#[cfg(test)]
mod tests;
mod waits;

pub(crate) use backend::PostedFingerprint;
pub(crate) use coalesced::Work;
pub(crate) use communicated::{communicates, note_communication};
pub(crate) use communicator::Communicator;
pub(crate) use fake_backend::FakeBackend;
pub(crate) use group::Group;
pub(crate) use network::{JobStore, Monitor, Network};
pub(crate) use settings::{JobKind, Settings};
pub(crate) use shared::{Endpoint, Memfd, Segment};
pub(crate) use signals::{adopt_stop_request, has_stop_request};
pub(crate) use stop::RankStop;
pub(crate) use stopwatch::{MARGIN, Stopwatch, TICK};
pub(crate) use waits::Waits;
