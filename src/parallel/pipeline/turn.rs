//! The turn, in which all stages catch up with a plain loop.

use super::micro_batch::MicroBatch;
use super::running::{OP, Pipeline, Turn};
use crate::parallel::recompute::{self, Regions};
use crate::{Error, Result};

/// What the closure is about to do that a plain loop would do after all earlier passes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Hazard {
    WaitForLaterStage,
    Backward,
    JointBackward,
    Gradient,
    Write,
    RequiresGrad,
    NewChunk,
    Unrecordable,
}

impl Hazard {
    fn describe(self) -> &'static str {
        match self {
            Self::WaitForLaterStage => "waits for a later stage, as it does to read a value or for stages out of order",
            Self::Backward => "starts a backward pass",
            Self::JointBackward => "uses a value whose backward pass needs all stages at once",
            Self::Gradient => "touches a gradient",
            Self::Write => "writes a tensor that an earlier micro-batch has read",
            Self::RequiresGrad => "changes requires_grad",
            Self::NewChunk => "reaches stages that the earlier micro-batches did not",
            Self::Unrecordable => "makes a call on an interleaved stage that cannot be put off",
        }
    }

    /// Whether the running micro-batch's backward pass may then wait for an earlier stage.
    fn reverses(self) -> bool {
        matches!(self, Self::WaitForLaterStage | Self::Backward | Self::JointBackward)
    }
}

impl Pipeline {
    /// Whether some rank has put off a pass of another micro-batch.
    pub(super) fn has_waiting_passes(&self) -> bool {
        self.footprints.borrow().has_waiting_passes() || !self.suspended.borrow().is_empty()
    }

    /// Brings all stages to where a plain loop would be. All ranks call this at the same point, which may be in the middle of an op.
    pub(super) fn take_turn(&self, hazard: Hazard) -> Result<()> {
        let stalls = hazard.reverses() || self.has_waiting_passes();
        let has_recorded = hazard == Hazard::Unrecordable || !self.running.borrow().recording.is_empty();
        if self.place().1 == 1 || !stalls && !has_recorded && !self.shared.hold_gradients() && self.late.is_empty() {
            return Ok(());
        }
        if stalls {
            self.note_turn(hazard.describe());
        }
        if self.has_waiting_passes() {
            recompute::end_layer();
        }
        self.records.set(false);
        self.running.borrow_mut().progress.has_reversed |= hazard.reverses();
        let (is_in_closure, regions) = (self.running.borrow().is_in_closure(), Regions::current());
        self.as_caller(|| {
            if !is_in_closure && !hazard.reverses() {
                let reason = format!("a recorded call {}, and later closures have run already", hazard.describe());
                return Err(Error::refused(OP, reason, "Give each rank one stage"));
            }
            self.check_in_step(hazard.describe())?;
            if is_in_closure {
                let interrupted = self.running.replace(MicroBatch::new(0, self.place().1));
                Regions::default().enter(|| self.resume_all(&|| Ok(())))?;
                self.running.replace(interrupted);
            }
            self.run_all_backward_passes()?;
            // A wait and a backward pass show no gradient, so a shared variable's can go on adding up.
            if !hazard.reverses() {
                self.return_gradients()?;
            }
            if is_in_closure { regions.enter(|| self.make_recorded_calls()) } else { self.reverse_suspended() }
        })
    }

    /// After a turn in a recorded pass, the micro-batches that have begun go on in their order, and each runs backward as soon as it ends.
    fn reverse_suspended(&self) -> Result<()> {
        self.running.borrow_mut().progress.has_reversed = true;
        for micro_batch in self.suspended.borrow_mut().iter_mut() {
            micro_batch.progress.has_reversed = true;
            micro_batch.recording.receive(self.axis)?;
        }
        Ok(())
    }

    fn note_turn(&self, cause: &'static str) {
        let warning = format_args!("{OP}: the stages take turns, because the closure {cause}.");
        self.mesh.world().recorder().warn(OP, warning);
        let (micro_batch, mut turns) = (self.running.borrow().index, self.turns.borrow_mut());
        if turns.last().is_none_or(|last| last.micro_batch != micro_batch) {
            turns.push(Turn { micro_batch, cause });
        }
    }
}
