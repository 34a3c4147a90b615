//! A running pipeline: where it runs the backward passes that are due, and the turn in which all stages catch up with a plain loop.

use std::cell::RefCell;

use tch::Tensor;

use super::backlog::{Backlog, Waiting};
use super::footprint::Footprints;
use super::late_gradients::LateGradients;
use super::progress::Progress;
use super::shared_variables::SharedVariables;
use super::timeline::Timeline;
use crate::comm::Group;
use crate::context::{self, Guard, Mode, Snapshot};
use crate::error::without_cpp_stack;
use crate::ffi::ThreadSettings;
use crate::parallel::recompute::{self, Tape};
use crate::{Error, Mesh, Result};

pub(super) const OP: &str = "pipeline";

/// The mode of a thread that runs a pipeline's closure.
pub(super) struct Pipeline {
    pub mesh: Mesh,
    pub axis: usize,
    pub shared: SharedVariables,
    /// The same on all ranks, so they agree on when to take a turn without communicating.
    pub footprints: RefCell<Footprints>,
    pub progress: RefCell<Progress>,
    pub timeline: Timeline,
    pub turns: RefCell<Vec<Turn>>,
    backlog: RefCell<Backlog>,
    late: Guard<LateGradients>,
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
    JointBackward,
    Gradient,
    Write,
    RequiresGrad,
    NewChunk,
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
        }
    }

    /// Whether the running micro-batch's backward pass may then wait for an earlier stage.
    fn reverses(self) -> bool {
        matches!(self, Self::WaitForLaterStage | Self::Backward | Self::JointBackward)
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
        let (shared, footprints, timeline, turns) = Default::default();
        let (rank, ranks) = (mesh.coords()[axis], mesh.sizes()[axis]);
        let (progress, backlog) = (Progress::new(0, ranks).into(), Backlog::new(rank, ranks, 1).into());
        let late = context::enter(LateGradients::new(mesh, axis));
        let (modes, settings) = (Snapshot::current(), ThreadSettings::current());
        Self { mesh: mesh.clone(), axis, shared, footprints, progress, timeline, turns, backlog, late, modes, settings }
    }

    fn group(&self) -> &Group {
        self.mesh.group(self.axis)
    }

    /// This rank's coordinate along the axis, and the number of ranks there.
    fn place(&self) -> (usize, usize) {
        (self.mesh.coords()[self.axis], self.mesh.sizes()[self.axis])
    }

    pub(super) fn begin_forward(&self, micro_batch: usize) {
        self.progress.replace(Progress::new(micro_batch, self.place().1));
        self.timeline.begin_forward();
    }

    /// Call it before a tensor is sent to `stage`. A rank that comes to one of its own stages first runs the backward passes that
    /// are due. All ranks call this at the same point, which may be in the middle of an op.
    pub(super) fn reach(&self, stage: usize) -> Result<()> {
        let (rank, ranks) = self.place();
        if stage / ranks >= self.backlog.borrow().chunks() {
            self.take_turn(Hazard::NewChunk)?;
            self.as_caller(|| self.group().open_channels(true))?;
            self.backlog.replace(Backlog::new(rank, ranks, stage / ranks + 1));
        }
        let (micro_batch, reached) = (self.progress.borrow().micro_batch, self.progress.borrow().stage());
        for next in reached + 1..=stage {
            end_recomputed_layer();
            if next % ranks == rank {
                self.timeline.end_forward(micro_batch, next / ranks - 1);
                self.as_caller(|| self.backlog.borrow_mut().run_before(next / ranks, self.group(), &self.timeline))?;
                self.timeline.begin_forward();
            }
            self.progress.borrow_mut().enter_next_stage();
        }
        Ok(())
    }

    /// Call it when the closure has returned `loss`. Stages that it has left out count as having no work.
    pub(super) fn end_forward(&self, loss: Option<&Tensor>) -> Result<()> {
        let (ranks, chunks) = (self.place().1, self.backlog.borrow().chunks());
        if let Some(loss) = loss.filter(|_| ranks > 1 && !self.progress.borrow().has_reversed)
            && self.progress.borrow().needs_turn(loss, chunks)?
        {
            self.take_turn(Hazard::JointBackward)?;
        }
        self.reach(chunks * ranks - 1)?;
        self.timeline.end_forward(self.progress.borrow().micro_batch, chunks - 1);
        Ok(())
    }

    /// Adds the micro-batch that has ended to the backlog, and runs the backward passes that come before the next.
    pub(super) fn add(&self, loss: Option<Tensor>, is_last: bool) -> Result<()> {
        end_recomputed_layer();
        if is_last {
            // A stage that takes a turn alone would otherwise wait for the others for ever.
            self.check_in_step("ends its forward passes")?;
        }
        let (progress, mut backlog) = (self.progress.borrow(), self.backlog.borrow_mut());
        let boundaries = if progress.has_reversed { Vec::new() } else { progress.boundaries(self.place().0) };
        backlog.push(Waiting { index: progress.micro_batch, root: loss, boundaries });
        let overlaps = !progress.has_reversed && !is_last;
        self.footprints.borrow_mut().end_pass(if overlaps { backlog.lead() } else { 0 });
        if overlaps {
            backlog.run_before(0, self.group(), &self.timeline)
        } else {
            backlog.run_all(self.group(), &self.timeline)
        }
    }

    /// Brings all stages to where a plain loop would be. All ranks call this at the same point, which may be in the middle of an op.
    pub(super) fn take_turn(&self, hazard: Hazard) -> Result<()> {
        let stalls = hazard.reverses() || self.footprints.borrow().has_waiting_passes();
        if self.place().1 == 1 || !stalls && !self.shared.hold_gradients() && self.late.is_empty() {
            return Ok(());
        }
        if stalls {
            self.note_turn(hazard.describe());
        }
        if self.footprints.borrow().has_waiting_passes() {
            end_recomputed_layer();
        }
        self.progress.borrow_mut().has_reversed |= hazard.reverses();
        self.footprints.borrow_mut().clear_waiting_passes();
        self.as_caller(|| {
            self.check_in_step(hazard.describe())?;
            self.backlog.borrow_mut().run_all(self.group(), &self.timeline)?;
            // A wait and a backward pass show no gradient, so a shared variable's can go on adding up.
            if hazard.reverses() { Ok(()) } else { self.return_gradients() }
        })
    }

    /// Gives the variables the gradients that have added up beside them. All ranks call this, with no backward pass waiting.
    pub(super) fn return_gradients(&self) -> Result<()> {
        self.late.return_after(|| self.shared.return_gradients())
    }

    fn note_turn(&self, cause: &'static str) {
        let warning = format_args!("{OP}: the stages take turns, because the closure {cause}.");
        self.mesh.world().recorder().warn(OP, warning);
        let (micro_batch, mut turns) = (self.progress.borrow().micro_batch, self.turns.borrow_mut());
        if turns.last().is_none_or(|last| last.micro_batch != micro_batch) {
            turns.push(Turn { micro_batch, cause });
        }
    }

    /// Each rank waits only for one in an earlier stage, which has no backward pass left to run before it gets here.
    fn check_in_step(&self, point: &'static str) -> Result<()> {
        self.group().check_in_step(point, self.progress.borrow().earliest_rank())
    }

    /// Interrupts the closure with `f`, whose error ends the job.
    fn as_caller(&self, f: impl FnMut() -> Result<()>) -> Result<()> {
        self.modes.run(|| self.settings.run(f)).map_err(|error| self.fail(&error))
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
