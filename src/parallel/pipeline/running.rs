//! The state of a running pipeline.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use super::absent::AbsentCalls;
use super::backlog::Backlog;
use super::footprint::Footprints;
use super::late_gradients::LateGradients;
use super::losses::Loss;
use super::micro_batch::MicroBatch;
use super::shared_variables::SharedVariables;
use super::timeline::Timeline;
use crate::comm::Group;
use crate::context::{self, Guard, Mode, Snapshot};
use crate::error::without_cpp_stack;
use crate::ffi::ThreadSettings;
use crate::ffi::autograd::in_backward;
use crate::{Error, Mesh, Result};

pub(super) const OP: &str = "pipeline";

/// The mode of a thread that runs a pipeline. The micro-batches and footprints are the same on all ranks, so they agree on when to
/// take a turn without communicating.
pub(super) struct Pipeline {
    pub mesh: Mesh,
    pub axis: usize,
    pub count: usize,
    pub running: RefCell<MicroBatch>,
    /// The micro-batches that are between two chunks, in the order of their next passes.
    pub suspended: RefCell<VecDeque<MicroBatch>>,
    pub backlog: RefCell<Backlog>,
    /// Whether closures are to be recorded from their second chunk on. The first turn ends that.
    pub records: Cell<bool>,
    pub absent_calls: AbsentCalls,
    pub footprints: RefCell<Footprints>,
    pub shared: SharedVariables,
    pub late: Guard<LateGradients>,
    pub losses: RefCell<Vec<Loss>>,
    pub timeline: Timeline,
    pub turns: RefCell<Vec<Turn>>,
    /// Those of the pipeline's caller. The passes that interrupt the closure run in them, whatever scopes it is in.
    modes: Snapshot,
    settings: ThreadSettings,
}

impl Mode for Pipeline {}

/// A micro-batch in which all stages waited for each other.
pub(crate) struct Turn {
    pub micro_batch: usize,
    /// The first reason, worded to follow "the closure".
    pub cause: &'static str,
}

/// The pipeline whose forward pass makes this thread's calls. Those of a backward pass that the closure starts need no more turns.
pub(super) fn running() -> Option<Rc<Pipeline>> {
    context::current::<Pipeline>().filter(|_| !in_backward())
}

impl Pipeline {
    pub(super) fn new(mesh: &Mesh, axis: usize, count: usize) -> Self {
        let (rank, ranks) = (mesh.coords()[axis], mesh.sizes()[axis]);
        Self {
            mesh: mesh.clone(),
            axis,
            count,
            running: MicroBatch::new(0, ranks).into(),
            suspended: RefCell::default(),
            backlog: Backlog::new(rank, ranks).into(),
            records: Cell::new(ranks > 1),
            absent_calls: AbsentCalls::default(),
            footprints: RefCell::default(),
            shared: SharedVariables::default(),
            late: context::enter(LateGradients::new(mesh, axis)),
            losses: RefCell::default(),
            timeline: Timeline::default(),
            turns: RefCell::default(),
            modes: Snapshot::current(),
            settings: ThreadSettings::current(),
        }
    }

    pub(super) fn group(&self) -> &Group {
        self.mesh.group(self.axis)
    }

    /// This rank's coordinate along the axis, and the number of ranks there.
    pub(super) fn place(&self) -> (usize, usize) {
        (self.mesh.coords()[self.axis], self.mesh.sizes()[self.axis])
    }

    /// Whether the closure is running, and its calls on later chunks are to be recorded.
    pub(super) fn is_recording(&self) -> bool {
        self.records.get() && self.running.borrow().is_in_closure()
    }

    /// Gives the variables the gradients that have added up beside them. All ranks call this, with no backward pass waiting.
    pub(super) fn return_gradients(&self) -> Result<()> {
        self.late.return_after(|| self.shared.return_gradients())
    }

    /// Each rank waits only for one in an earlier stage, which has no backward pass left to run before it gets here.
    pub(super) fn check_in_step(&self, point: &'static str) -> Result<()> {
        self.group().check_in_step(point, self.running.borrow().progress.earliest_rank())
    }

    /// Interrupts a forward pass with `f`, whose error ends the job.
    pub(super) fn as_caller(&self, mut f: impl FnMut() -> Result<()>) -> Result<()> {
        let this = context::current::<Self>();
        let run = || {
            context::replace(this.clone());
            f()
        };
        self.modes.run(|| self.settings.run(run)).map_err(|error| self.fail(&error))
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
