//! The divergence check: notices ranks that no longer compute the same thing.
//!
//! Every DTensor has a [fingerprint](crate::fingerprint::Fingerprint) of the ops and the *inputs* that went into it: numbers,
//! random draws and plain tensors. Each collective carries the fingerprint of what it moves, and a hash of the rank's new inputs.
//! If those differ, the ranks exchange [reports](Report), which tell rounding from a real difference and give the error its cause.
//!
//! The check only observes. The rest of the crate tells it of calls, writes and collectives, and gets back nothing but
//! fingerprints and errors. No layout, copy, hook or schedule may depend on anything in this module.

mod call;
mod comparison;
mod gpu;
mod history;
mod inputs;
mod log;
mod recent;
mod replicas;
mod report;
mod sources;

pub(crate) use call::{CallHasher, Effect};
pub(crate) use comparison::{Comparison, Verdict};
pub(crate) use history::{History, Notes, PendingMismatch, Stacked};
pub(crate) use inputs::{InputLog, Mark};
pub(crate) use log::Cursor;
pub(crate) use replicas::{Replica, Replicas};
pub(crate) use report::Report;
