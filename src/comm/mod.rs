//! Collectives: shared memory within a machine, c10d between machines.

pub(crate) mod backend;
mod buffers;
pub(crate) mod call;
mod communicated;
mod group;
mod links;
mod messages;
mod network;
mod settings;
mod several;
mod shared;
mod signals;
mod stop;
mod stopwatch;
#[cfg(test)]
mod tests;
mod waits;

pub(crate) use backend::Notice;
pub(crate) use communicated::{communicates, note_communication};
pub(crate) use group::Group;
pub(crate) use links::Links;
pub(crate) use network::{Board, Monitor, Network};
pub(crate) use settings::{JobKind, Settings};
pub(crate) use several::Work;
pub(crate) use shared::{Anonymous, Endpoint, Segment};
pub(crate) use signals::{adopt_stop_request, has_stop_request};
pub(crate) use stop::RankStop;
pub(crate) use stopwatch::{MARGIN, Stopwatch, TICK};
pub(crate) use waits::Waits;
