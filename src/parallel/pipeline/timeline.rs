//! When a rank has run which pass.

use std::cell::{Cell, RefCell};
use std::time::{Duration, SystemTime};

use crate::comm::Waits;
use crate::{Result, context};

/// A pass as the ranks tell each other of it: its micro-batch, its chunk, 1 for backward, and its start and end on the wall clock.
pub(super) type PassRecord = [f64; 5];

pub(super) fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

#[derive(Default)]
pub(super) struct Timeline {
    /// In this rank's order.
    passes: RefCell<Vec<PassRecord>>,
    forward_began: Cell<f64>,
}

impl Timeline {
    pub(super) fn begin_forward(&self) {
        self.forward_began.set(now());
    }

    /// Takes a time of waiting off the running forward pass.
    pub(super) fn leave_out(&self, waited: Duration) {
        self.forward_began.update(|began| began + waited.as_secs_f64());
    }

    pub(super) fn end_forward(&self, micro_batch: usize, chunk: usize) {
        self.record(micro_batch, chunk, false, self.forward_began.get());
    }

    pub(super) fn backward<T>(&self, micro_batch: usize, chunk: usize, f: impl FnOnce() -> Result<T>) -> Result<T> {
        let (began, _waits) = (now(), context::enter(Waits::default()));
        let value = f()?;
        self.record(micro_batch, chunk, true, began);
        Ok(value)
    }

    /// The time for which the rank has waited for tensors does not count.
    fn record(&self, micro_batch: usize, chunk: usize, backward: bool, began: f64) {
        let waited = context::current::<Waits>().map_or(0.0, |waits| waits.receiving.take().as_secs_f64());
        self.passes.borrow_mut().push([micro_batch as f64, chunk as f64, backward.into(), began + waited, now()]);
    }

    pub(super) fn take(&self) -> Vec<PassRecord> {
        self.passes.take()
    }
}
