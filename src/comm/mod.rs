//! Collectives: shared memory within a machine, c10d between machines.

pub(crate) mod backend;
mod buffers;
pub(crate) mod call;
mod group;
mod links;
mod messages;
mod network;
mod settings;
mod several;
mod shared;
mod signals;
mod stalls;
mod stop;
mod stopwatch;
mod tally;
#[cfg(test)]
mod tests;

pub(crate) use backend::Notice;
pub(crate) use call::named;
pub(crate) use group::Group;
pub(crate) use links::Links;
pub(crate) use network::{Board, Monitor, Network};
pub(crate) use settings::{JobKind, Settings};
pub(crate) use several::Underway;
pub(crate) use shared::{Anonymous, Endpoint, Segment};
pub(crate) use signals::{adopt_stop_request, has_stop_request};
pub(crate) use stalls::watch_stalls;
pub(crate) use stop::RankStop;
pub(crate) use stopwatch::{MARGIN, Stopwatch, TICK};
pub(crate) use tally::{note_communication, tally, untallied};
