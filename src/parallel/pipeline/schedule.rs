//! Runs the forward passes in their order, each after the backward passes that are due.

use tch::Tensor;

use super::backlog::Waiting;
use super::hazards::{self, Access};
use super::losses::{self, Loss};
use super::micro_batch::MicroBatch;
use super::recording::make_all;
use super::running::{OP, Pipeline, Turn};
use super::turn::Hazard;
use crate::comm::Waits;
use crate::ffi::autograd::grad_enabled;
use crate::parallel::recompute;
use crate::{Error, Mesh, Result, context, ffi};

type Closure<'a> = &'a mut dyn FnMut(usize) -> Result<Tensor>;

/// The same on all ranks.
#[derive(Default)]
pub(crate) struct Outcome {
    pub losses: Vec<f64>,
    /// The micro-batches in which the stages took turns, in order.
    pub turns: Vec<Turn>,
    /// How many chunks all micro-batches went through in Megatron's order, or else 1.
    pub chunks: usize,
}

/// Does the work of [`Mesh::pipeline`]. `after_pass` follows the forward passes that run after their closure has returned.
pub(crate) fn run(
    mesh: &Mesh,
    axis: usize,
    count: usize,
    closure: Closure,
    after_pass: &dyn Fn() -> Result<()>,
) -> Result<Outcome> {
    if context::current::<Pipeline>().is_some() {
        return Err(Error::invalid(OP, "it was called inside another pipeline"));
    }
    let pipeline = context::enter(Pipeline::new(mesh, axis, count));
    pipeline.run(closure, after_pass).map_err(|error| pipeline.fail(&error))?;
    let chunks = if pipeline.records.get() { pipeline.backlog.borrow().chunks() } else { 1 };
    let (losses, passes, turns) = (pipeline.losses.take(), pipeline.timeline.take(), pipeline.turns.take());
    drop(pipeline);
    Ok(Outcome { losses: losses::gather(&losses, &passes, mesh, axis)?, turns, chunks })
}

impl Pipeline {
    fn run(&self, closure: Closure, after_pass: &dyn Fn() -> Result<()>) -> Result<()> {
        self.group().open_channels(false)?;
        for index in 0..self.count {
            self.call_closure(index, closure)?;
            if self.suspended.borrow().len() == self.place().1 || index + 1 == self.count {
                self.resume_all(after_pass)?;
            }
        }
        self.run_all_backward_passes()?;
        self.return_gradients()
    }

    /// Runs the first chunk of a micro-batch, and any that cannot be recorded.
    fn call_closure(&self, index: usize, closure: Closure) -> Result<()> {
        self.running.replace(MicroBatch::new(index, self.place().1));
        self.begin_pass(0)?;
        let loss = self.watched(|| {
            let loss = one_number(closure(index)?, index)?;
            hazards::before_call(&[(&loss, Access::Read)]).map(|()| loss)
        })?;
        let chunks = self.running.borrow().recording.chunks();
        self.make_room_for(chunks)?;
        self.running.borrow_mut().reads.insert(&loss);
        self.running.borrow_mut().loss = Some(loss);
        self.end_pass(self.records.get())
    }

    /// Runs the suspended micro-batches to their ends. Each goes to the back of the queue after a chunk, which gives Megatron's order.
    pub(super) fn resume_all(&self, after_pass: &dyn Fn() -> Result<()>) -> Result<()> {
        while let Some(micro_batch) = self.next_suspended() {
            let chunk = micro_batch.progress.chunk() + 1;
            self.running.replace(micro_batch);
            self.running.borrow_mut().progress.enter_next_chunk();
            self.begin_pass(chunk)?;
            let calls = self.running.borrow_mut().recording.take(chunk);
            self.watched(|| make_all(calls, self.mesh.world()))?;
            after_pass()?;
            self.end_pass(true)?;
        }
        Ok(())
    }

    fn next_suspended(&self) -> Option<MicroBatch> {
        self.suspended.borrow_mut().pop_front()
    }

    /// Makes the calls that the running closure has recorded, as it would have without a recording.
    pub(super) fn make_recorded_calls(&self) -> Result<()> {
        let mut recording = std::mem::take(&mut self.running.borrow_mut().recording);
        let calls = Vec::from_iter((0..recording.chunks()).flat_map(|chunk| recording.take(chunk)));
        self.watched(|| make_all(calls, self.mesh.world()))
    }

    /// Call it before an unrecorded call sends a tensor to `stage`. A rank that comes to one of its own stages first runs the
    /// backward passes that are due. All ranks call this at the same point, which may be in the middle of an op.
    pub(super) fn reach(&self, stage: usize) -> Result<()> {
        let (rank, ranks) = self.place();
        let reached = || self.running.borrow().progress.stage();
        if stage > reached() && self.is_recording() {
            self.take_turn(Hazard::Unrecordable)?;
        }
        self.make_room_for(stage / ranks + 1)?;
        for next in reached() + 1..=stage {
            recompute::end_layer();
            if next % ranks == rank {
                self.timeline.end_forward(self.running.borrow().index, next / ranks - 1);
                self.as_caller(|| self.begin_pass(next / ranks))?;
            }
            self.running.borrow_mut().progress.enter_next_stage();
        }
        Ok(())
    }

    /// Runs a part of a forward pass, whose calls and waits are watched for hazards.
    fn watched<T>(&self, f: impl FnOnce() -> T) -> T {
        let waits = context::enter(Waits::announced_to(hazards::before_wait));
        let value = ffi::observed::<hazards::Events, _>(f);
        self.timeline.leave_out(waits.receiving.get());
        value
    }

    /// Begins the order anew if it has fewer chunks.
    fn make_room_for(&self, chunks: usize) -> Result<()> {
        if chunks <= self.backlog.borrow().chunks() {
            return Ok(());
        }
        if self.has_waiting_passes() {
            self.take_turn(Hazard::NewChunk)?;
        }
        self.as_caller(|| self.group().open_channels(true))?;
        self.backlog.borrow_mut().set_chunks(chunks, self.records.get());
        Ok(())
    }

    fn begin_pass(&self, chunk: usize) -> Result<()> {
        let (index, has_reversed) = (self.running.borrow().index, self.running.borrow().progress.has_reversed);
        if !has_reversed {
            self.backlog.borrow_mut().run_before(index, chunk, self.group(), &self.timeline)?;
        }
        self.running.borrow_mut().recording.receive(self.axis)?;
        self.timeline.begin_forward();
        Ok(())
    }

    /// Suspends the running micro-batch if it `is_recorded` and chunks are left, and otherwise ends it.
    fn end_pass(&self, is_recorded: bool) -> Result<()> {
        recompute::end_layer();
        let chunk = self.running.borrow().progress.chunk();
        if !is_recorded || chunk + 1 == self.backlog.borrow().chunks() {
            return self.end_micro_batch();
        }
        let mut micro_batch = self.running.replace(MicroBatch::new(0, self.place().1));
        micro_batch.recording.send_ahead(chunk + 1, self.axis)?;
        micro_batch.progress.suspend();
        self.timeline.end_forward(micro_batch.index, chunk);
        self.footprints.borrow_mut().note_gradients();
        self.suspended.borrow_mut().push_back(micro_batch);
        Ok(())
    }

    /// Adds the running micro-batch to the backlog. Stages that it has left out count as having no work.
    fn end_micro_batch(&self) -> Result<()> {
        let ((rank, ranks), chunks) = (self.place(), self.backlog.borrow().chunks());
        let loss = self.running.borrow().loss.as_ref().expect("the closure has returned").shallow_clone();
        let value = self.watched(|| {
            hazards::before_call(&[(&loss, Access::Read)]).and_then(|()| Loss::of(&loss, &self.mesh, self.axis))
        })?;
        self.losses.borrow_mut().push(value);
        let root = grad_enabled().then_some(loss);
        if let Some(root) = root.as_ref().filter(|_| ranks > 1)
            && self.running.borrow().progress.needs_turn(root, chunks)?
        {
            self.take_turn(Hazard::JointBackward)?;
        }
        self.reach(chunks * ranks - 1)?;
        self.timeline.end_forward(self.running.borrow().index, chunks - 1);
        if self.running.borrow().index + 1 == self.count {
            // A stage that takes a turn alone would otherwise wait for the others for ever.
            self.check_in_step("ends its forward passes")?;
        }

        let MicroBatch { progress, reads, .. } = self.running.replace(MicroBatch::new(0, ranks));
        let boundaries = if progress.has_reversed { Vec::new() } else { progress.boundaries(rank) };
        self.backlog.borrow_mut().push(Waiting { root, boundaries });
        let lead = self.backlog.borrow_mut().lead();
        self.footprints.borrow_mut().end_micro_batch(reads, lead);
        if progress.has_reversed { self.run_all_backward_passes() } else { Ok(()) }
    }

    /// The order then begins anew.
    pub(super) fn run_all_backward_passes(&self) -> Result<()> {
        self.backlog.borrow_mut().run_all(self.group(), &self.timeline)?;
        self.footprints.borrow_mut().clear_waiting_passes();
        Ok(())
    }
}

fn one_number(loss: Tensor, index: usize) -> Result<Tensor> {
    if loss.defined() && loss.numel() == 1 {
        return Ok(loss);
    }
    let found = if loss.defined() { format!("has the shape {:?}", loss.size()) } else { "is undefined".into() };
    Err(Error::invalid(OP, format!("the loss of micro-batch {index} must be one number, but {found}")))
}
