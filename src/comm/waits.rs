//! Records which ranks a thread's calls make wait for which.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use crate::context::{self, Mode};

/// Enter this mode to record.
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
