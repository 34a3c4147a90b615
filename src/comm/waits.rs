//! Announces which ranks are about to wait for which in a thread's calls.
//!
//! A stage that waits for a later one in a forward pass, as in a collective between stages, could deadlock with that stage,
//! which may wait for it in a backward pass. So a pipeline asks to be told first.

use std::cell::Cell;
use std::time::Duration;

use crate::context::{self, Mode};

/// The waits of the calls that a thread makes while it is in this mode.
#[derive(Default)]
pub(crate) struct Waits {
    listener: Option<fn([usize; 2])>,
    /// How long this rank waited for tensors that others sent.
    pub receiving: Cell<Duration>,
}

impl Mode for Waits {}

impl Waits {
    /// `listener` gets each rank that is about to wait, with the rank that it waits for. A collective counts as its first and its
    /// last member waiting for each other.
    pub(crate) fn announced_to(listener: fn([usize; 2])) -> Self {
        Self { listener: Some(listener), ..Self::default() }
    }
}

#[inline]
pub(super) fn note_wait(pair: [usize; 2]) {
    if let Some(listener) = context::current::<Waits>().and_then(|waits| waits.listener) {
        listener(pair);
    }
}

pub(super) fn note_receiving(time: Duration) {
    if let Some(waits) = context::current::<Waits>() {
        waits.receiving.set(waits.receiving.get() + time);
    }
}

/// Why stages get out of step, for a program that is right on one device.
pub(super) const STAGES_IN_STEP: &str = "all ranks must read a number that is still on its stage, and in a pipeline's \
    closure all ranks or none must read a staged value, touch a gradient or run backward";
