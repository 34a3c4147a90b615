//! Finds the calls of a pipeline's closure that could tell that backward passes have been put off.
//!
//! Every rank sees every call before it runs, and judges it by facts that all ranks share.

use tch::Tensor;

use super::lazy::{Lazy, compute};
use super::record::stage_of;
use super::running::{Pipeline, running};
use super::turn::Hazard;
use crate::Result;
use crate::ffi::autograd::{grad_enabled, leaf_of};
use crate::ffi::{self, AutogradEvent, Info, Observer};
use crate::parallel::recompute;
use crate::tensor::Shard;

/// What a call does with an operand.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    /// It takes a view, or passes the operand on to other calls.
    Pass,
    Read,
    Write,
    /// It writes running statistics, which its backward does not read.
    Statistics,
}

fn shard_of(tensor: &Tensor) -> Option<&Shard> {
    Info::of(tensor)?.payload()
}

/// Takes a turn if a call with these operands needs one, and notes what its backward may read.
pub(crate) fn before_call(operands: &[(&Tensor, Access)]) -> Result<()> {
    let Some(pipeline) = running().filter(|_| ffi::is_observed()) else { return Ok(()) };
    for (tensor, _) in operands {
        Lazy::waiting(tensor)?;
    }
    if let Some(hazard) = operands.iter().find_map(|&(tensor, access)| hazard_of(&pipeline, tensor, access)) {
        // A turn ends the region of a recomputed layer, which would then miss this call's writes.
        for (tensor, _) in operands.iter().filter(|(_, access)| *access == Access::Write) {
            recompute::before_raw_write(tensor)?;
        }
        pipeline.take_turn(hazard)?;
    }

    let is_differentiated = grad_enabled() && operands.iter().any(|(tensor, _)| tensor.requires_grad());
    // Recomputation replays calls that need no gradient too, and any call on a DTensor may begin a recomputed layer.
    let may_be_replayed =
        recompute::is_recording() || grad_enabled() && operands.iter().any(|(tensor, _)| shard_of(tensor).is_some());
    if operands.iter().any(|&(tensor, access)| joins_stages_in_backward(&pipeline, tensor, access)) {
        pipeline.running.borrow_mut().progress.is_unsplittable = true;
    }
    let mut footprints = pipeline.footprints.borrow_mut();
    for &(tensor, access) in operands {
        let is_read_again = match access {
            Access::Read => is_differentiated || may_be_replayed,
            Access::Write => is_differentiated,
            Access::Pass | Access::Statistics => false,
        };
        if is_read_again {
            pipeline.running.borrow_mut().reads.insert(tensor);
        }
        if is_differentiated
            && tensor.requires_grad()
            && let Some(leaf) = leaf_of(tensor).filter(|&leaf| Info::of(tensor).is_some_and(|it| it.identity() == leaf))
        {
            footprints.note_leaf(leaf, tensor);
        }
    }
    Ok(())
}

/// Whether backward may then make a stage wait for an earlier one: to add to the gradient of a leaf that is on all stages and is no
/// variable, or to get the new values of a variable that it has a copy of.
fn joins_stages_in_backward(pipeline: &Pipeline, tensor: &Tensor, access: Access) -> bool {
    let shard = shard_of(tensor).filter(|it| it.sharding.mesh == pipeline.mesh);
    if shard.is_some_and(|it| it.memory.name().is_variable()) {
        return access == Access::Write && pipeline.running.borrow().reads.contains(tensor);
    }
    let is_on_all_stages = shard.is_none_or(|it| it.sharding.parts[pipeline.axis].owner().is_none());
    is_on_all_stages && grad_enabled() && tensor.requires_grad() && leaf_of(tensor).is_some()
}

/// Whether a backward pass or a recorded call that a plain loop would have run by now may read the tensor.
fn is_read_later(pipeline: &Pipeline, tensor: &Tensor) -> bool {
    let running = pipeline.running.borrow();
    pipeline.footprints.borrow().is_read_by_waiting_pass(tensor)
        || pipeline.suspended.borrow().iter().any(|it| it.reads.contains(tensor))
        || pipeline.is_recording() && !running.recording.is_empty() && running.reads.contains(tensor)
}

fn hazard_of(pipeline: &Pipeline, tensor: &Tensor, access: Access) -> Option<Hazard> {
    if access == Access::Pass {
        None
    } else if pipeline.footprints.borrow().is_gradient(tensor) {
        Some(Hazard::Gradient)
    } else if access != Access::Read && is_read_later(pipeline, tensor) {
        Some(Hazard::Write)
    } else if shard_of(tensor)
        .is_some_and(|it| it.sharding.mesh == pipeline.mesh && it.sharding.fsdp_axes.contains(pipeline.axis))
    {
        // FSDP announces its wait while it holds locks that a backward pass needs.
        Some(Hazard::WaitForLaterStage)
    } else {
        None
    }
}

/// Call it with the DTensor that the program has made of local values. Each stage that gave some needs the gradient.
pub(crate) fn after_from_local(tensor: &Tensor) {
    if let Some(pipeline) = running()
        && tensor.requires_grad()
        && shard_of(tensor)
            .is_some_and(|it| it.sharding.mesh == pipeline.mesh && it.sharding.parts[pipeline.axis].owner().is_none())
    {
        pipeline.running.borrow_mut().progress.broadcasts = true;
    }
}

/// Gets the calls that are no ops.
pub(super) struct Events;

impl Observer for Events {
    fn before(event: AutogradEvent, tensor: &Tensor) -> Result<()> {
        let Some(pipeline) = running() else { return Ok(()) };
        if let AutogradEvent::Edge = event {
            return before_edge(&pipeline, tensor);
        }
        compute(tensor)?;
        // A variable may also have a gradient that waits beside a shared copy.
        let is_in_use =
            || shard_of(tensor).is_some_and(|it| it.memory.name().is_variable()) || is_read_later(&pipeline, tensor);
        match event {
            AutogradEvent::Gradient => pipeline.take_turn(Hazard::Gradient),
            AutogradEvent::Backward => pipeline.take_turn(Hazard::Backward),
            AutogradEvent::RequiresGrad if is_in_use() => pipeline.take_turn(Hazard::RequiresGrad),
            AutogradEvent::SetData if is_in_use() => pipeline.take_turn(Hazard::Write),
            AutogradEvent::RequiresGrad | AutogradEvent::SetData | AutogradEvent::Edge => Ok(()),
        }
    }
}

/// An edge to a later chunk's tensor comes from a node that no recorded call makes, such as one of TorchScript's. Autograd has numbered
/// that node already, so if the tensor's own node comes later, backward cannot be split by their numbers.
fn before_edge(pipeline: &Pipeline, tensor: &Tensor) -> Result<()> {
    if Lazy::waiting(tensor)?.is_some() {
        pipeline.take_turn(Hazard::JointBackward)?;
        compute(tensor)
    } else if pipeline.is_recording() && stage_of(pipeline, tensor).is_some_and(|it| it >= pipeline.place().1) {
        pipeline.take_turn(Hazard::Unrecordable)
    } else {
        Ok(())
    }
}

/// Gets each rank that is about to wait in a forward pass, with the rank that it waits for.
pub(super) fn before_wait([waiter, other]: [usize; 2]) {
    let Some(pipeline) = running() else { return };
    let sizes = &pipeline.mesh.sizes()[pipeline.axis..];
    let stage = |rank: usize| {
        pipeline.running.borrow().progress.stage_of(rank / sizes[1..].iter().product::<usize>() % sizes[0])
    };
    if stage(other) > stage(waiter) {
        // A failed turn has ended the job, so the wait fails too.
        let _ = pipeline.take_turn(Hazard::WaitForLaterStage);
    }
}
