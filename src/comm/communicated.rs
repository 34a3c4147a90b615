//! Tells whether a call communicated, other than to reduce its operands or to gather FSDP-sharded variables.
//!
//! All ranks must get the same answer, also those that are absent and skip the collectives. So the flag is set where a move is
//! decided, and not where it is made.

use std::cell::Cell;

use crate::context::{self, Mode};

struct Communicated(Cell<bool>);

impl Mode for Communicated {}

/// Runs `f`, and says whether `f` communicated. The flag does not propagate to an enclosing call of this function.
pub(crate) fn communicates<T>(f: impl FnOnce() -> T) -> (T, bool) {
    let flag = context::enter(Communicated(false.into()));
    (f(), flag.0.get())
}

pub(crate) fn note_communication() {
    if let Some(flag) = context::current::<Communicated>() {
        flag.0.set(true);
    }
}
