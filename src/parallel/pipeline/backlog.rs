//! The backward passes that a stage has put off, and the turn in which all stages catch up with a plain loop.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::SystemTime;

use tch::Tensor;

use super::footprint::Footprints;
use super::shared_variables::SharedVariables;
use crate::comm::Waits;
use crate::context::{self, Mode, Snapshot};
use crate::error::without_cpp_stack;
use crate::ffi::ThreadSettings;
use crate::parallel::recompute::{self, Tape};
use crate::{Error, Mesh, Result};

pub(super) const OP: &str = "pipeline";

/// A pass as the stages tell each other of it: its micro-batch, 1 for backward, and its start and end on the wall clock.
pub(super) type PassRecord = [f64; 4];

pub(super) fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// The mode of a thread that runs a pipeline.
pub(super) struct Pipeline {
    pub mesh: Mesh,
    pub axis: usize,
    pub shared: SharedVariables,
    /// The same on all ranks, so they agree on when to take a turn without communicating.
    pub footprints: RefCell<Footprints>,
    /// The micro-batches whose backward pass this stage has yet to run. Under `no_grad` they have no loss.
    waiting: RefCell<VecDeque<(usize, Option<Tensor>)>>,
    /// Whether the running forward pass has sent a tensor to an earlier stage. Its backward pass then waits for that stage.
    has_reversed: Cell<bool>,
    /// The micro-batch whose closure is running.
    running: Cell<usize>,
    turns: RefCell<Vec<Turn>>,
    /// In this stage's order.
    passes: RefCell<Vec<PassRecord>>,
    /// Those of the pipeline's caller. A backward pass runs in them, whatever scopes the closure is in.
    modes: Snapshot,
    settings: ThreadSettings,
}

impl Mode for Pipeline {}

/// What the closure is about to do that a plain loop would do after all earlier backward passes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Hazard {
    WaitForLaterStage,
    Backward,
    Gradient,
    Write,
    RequiresGrad,
}

impl Hazard {
    fn describe(self) -> &'static str {
        match self {
            Self::WaitForLaterStage => "waits for a later stage, as it does to read a value or for stages out of order",
            Self::Backward => "starts a backward pass",
            Self::Gradient => "touches a gradient",
            Self::Write => "writes a tensor that an earlier micro-batch has read",
            Self::RequiresGrad => "changes requires_grad",
        }
    }
}

/// A micro-batch in which all stages waited for each other.
pub(crate) struct Turn {
    pub micro_batch: usize,
    /// The first reason, worded to follow "the closure".
    pub cause: &'static str,
}

impl Pipeline {
    pub(super) fn new(mesh: &Mesh, axis: usize) -> Self {
        let (shared, footprints, waiting, has_reversed, running, turns, passes) = Default::default();
        let (modes, settings) = (Snapshot::current(), ThreadSettings::current());
        Self {
            mesh: mesh.clone(),
            axis,
            shared,
            footprints,
            waiting,
            has_reversed,
            running,
            turns,
            passes,
            modes,
            settings,
        }
    }

    /// Ends a forward pass, and runs the backward passes that are due. A stage puts off one for each later stage.
    pub(super) fn add(&self, index: usize, loss: Option<Tensor>, is_last: bool) -> Result<()> {
        end_recomputed_layer();
        self.running.set(index + 1);
        let overlaps = !self.has_reversed.take() && !is_last;
        let lead = |stage: usize| if overlaps { self.mesh.sizes()[self.axis] - 1 - stage } else { 0 };
        self.footprints.borrow_mut().end_pass(lead(0));
        self.waiting.borrow_mut().push_back((index, loss));
        self.run_backward_passes(lead(self.mesh.coords()[self.axis]))
    }

    /// Brings all stages to where a plain loop would be. All ranks call this at the same point, which may be in the middle of an op.
    pub(super) fn take_turn(&self, hazard: Hazard) -> Result<()> {
        let reverses = matches!(hazard, Hazard::WaitForLaterStage | Hazard::Backward);
        let stalls = reverses || self.footprints.borrow().has_waiting_passes();
        if self.mesh.sizes()[self.axis] == 1 || !(stalls || self.shared.hold_gradients()) {
            return Ok(());
        }
        if stalls {
            let cause = hazard.describe();
            let warning = format_args!("{OP}: the stages take turns, because the closure {cause}.");
            self.mesh.world().recorder().warn(OP, warning);
            let (micro_batch, mut turns) = (self.running.get(), self.turns.borrow_mut());
            if turns.last().is_none_or(|last| last.micro_batch != micro_batch) {
                turns.push(Turn { micro_batch, cause });
            }
        }
        if self.footprints.borrow().has_waiting_passes() {
            end_recomputed_layer();
        }
        self.has_reversed.set(self.has_reversed.get() || reverses);
        self.footprints.borrow_mut().clear_waiting_passes();
        let catch_up = || {
            self.mesh.group(self.axis).check_in_step(hazard.describe())?;
            self.run_backward_passes(0)?;
            // A wait and a backward pass show no gradient, so a shared variable's can go on adding up.
            if reverses { Ok(()) } else { self.shared.return_gradients() }
        };
        self.modes.run(|| self.settings.run(catch_up)).map_err(|error| self.fail(&error))
    }

    /// Runs the oldest ones until only `left` are waiting.
    fn run_backward_passes(&self, left: usize) -> Result<()> {
        let mut waiting = self.waiting.borrow_mut();
        let due = waiting.len().saturating_sub(left);
        for (index, loss) in waiting.drain(..due) {
            if let Some(loss) = loss {
                self.timed(index, true, Waits::default(), || Ok(loss.f_backward()?))?;
            }
            // A stage that gets no gradients would run on, and its unread activations would pile up.
            self.mesh.group(self.axis).wait_for_next_stage()?;
        }
        Ok(())
    }

    /// Runs a pass, and records it for the timeline.
    pub(super) fn timed<T>(
        &self,
        index: usize,
        backward: bool,
        waits: Waits,
        f: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let (began, waits) = (now(), context::enter(waits));
        let value = f()?;
        let start = began + waits.receiving.get().as_secs_f64();
        self.passes.borrow_mut().push([index as f64, backward.into(), start, now()]);
        Ok(value)
    }

    pub(super) fn take_passes(&self) -> Vec<PassRecord> {
        self.passes.take()
    }

    pub(super) fn take_turns(&self) -> Vec<Turn> {
        self.turns.take()
    }

    /// Ends the job, since the other stages have tensors on their way to this one, or wait for some.
    pub(super) fn fail(&self, error: &Error) -> Error {
        let (world, error) = (self.mesh.world(), error.to_string());
        world.fail(Error::Rank {
            rank: world.rank(),
            cause: format!("failed in a pipeline: {}", without_cpp_stack(&error)),
        })
    }
}

/// A backward pass ends the region of a recomputed layer. The stages that run none must end theirs too, to record the same calls.
fn end_recomputed_layer() {
    if recompute::is_recording() {
        recompute::with_tape(Tape::leave_layer);
    }
}
