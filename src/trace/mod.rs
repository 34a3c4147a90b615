//! The record of collectives and fallbacks.

mod events;
mod label;
mod name;
mod recorder;
mod report;
#[cfg(test)]
mod tests;

pub(crate) use events::Pass;
pub use events::{Collective, CollectiveKind, Fallback};
pub(crate) use label::{Label, Moved};
pub(crate) use name::Name;
pub(crate) use recorder::Recorder;
pub use recorder::trace;
pub use report::Trace;
