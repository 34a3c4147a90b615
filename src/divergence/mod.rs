//! The divergence check: notices ranks that no longer compute the same thing.
//!
//! Every DTensor has a [fingerprint](crate::fingerprint::Fingerprint) of the ops, arguments, random draws and plain tensors that
//! went into it. Each collective carries the fingerprint of what it moves. If the ranks' fingerprints differ, they exchange
//! [reports](Report), which tell rounding from a real difference and give the error its cause.
//!
//! The check only observes. The rest of the crate tells it of calls, writes and collectives, and gets back nothing but
//! fingerprints and errors. No layout, copy, hook or schedule may depend on anything in this module.

mod call;
mod history;
mod inputs;
mod replicas;
mod report;

pub(crate) use call::{CallHasher, Effect};
pub(crate) use history::{History, Notes, PendingMismatch, Stacked};
pub(crate) use inputs::{Cursor, InputLog};
pub(crate) use replicas::{Replica, Replicas};
pub(crate) use report::{Report, Verdict};
