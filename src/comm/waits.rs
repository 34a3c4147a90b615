//! Records which ranks wait for which in a thread's calls.
//!
//! The pipeline schedule uses this to notice a forward pass in which a stage waits for a later one, as in a collective
//! between stages. That could deadlock with the later stage's backward pass, so all ranks then run their pending
//! backward passes first.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use crate::context::{self, Mode};

/// The waits of the calls that a thread makes while it is in this mode.
#[derive(Default)]
pub(crate) struct Waits {
    /// Each rank that waited, with the rank that it waited for. A collective counts as its first member waiting for its last.
    pub pairs: RefCell<Vec<[usize; 2]>>,
    /// How long this rank waited for tensors that others sent.
    pub receiving: Cell<Duration>,
}

impl Mode for Waits {}

#[inline]
pub(super) fn note_wait(pair: [usize; 2]) {
    if let Some(waits) = context::current::<Waits>()
        && !waits.pairs.borrow().contains(&pair)
    {
        waits.pairs.borrow_mut().push(pair);
    }
}

pub(super) fn note_receiving(time: Duration) {
    if let Some(waits) = context::current::<Waits>() {
        waits.receiving.set(waits.receiving.get() + time);
    }
}
