//! Chooses the stage on which a call runs, and brings its operands there.

use smallvec::SmallVec;
use tch::Tensor;

use super::running::Pipeline;
use super::send::send;
use crate::context;
use crate::ffi::Info;
use crate::ffi::autograd::{grad_enabled, in_backward, leaf_of};
use crate::layout::{Owner, Part};
use crate::parallel::recompute;
use crate::tensor::{Shard, Sharded, same_mesh};
use crate::{Reduce, Result};

struct Operand<'a> {
    tensor: &'a Tensor,
    /// `None` for a plain tensor.
    shard: Option<&'a Shard>,
    written: bool,
}

impl Operand<'_> {
    fn part(&self, axis: usize) -> Part {
        self.shard.map_or(Part::Replicate, |it| it.pending().on(axis).map_or(it.sharding.parts[axis], Part::Partial))
    }

    /// Whether it is a variable, or a view or a cast of one.
    fn is_weight(&self) -> bool {
        self.shard.is_some_and(|it| it.memory.name().is_variable())
            || self.tensor.requires_grad() && leaf_of(self.tensor).is_some()
    }

    /// Whether it is a variable or a view of one, and no cast.
    fn is_variable(&self) -> bool {
        // `VarStore::set_kind` moves a variable to memory that has only its name.
        let is_cast_variable = |shard: &Shard| {
            shard.memory.name().is_variable() && self.tensor.requires_grad() && leaf_of(self.tensor).is_some()
        };
        self.shard.is_some_and(|it| it.memory.holds_variable() || is_cast_variable(it))
    }
}

/// Where the operands go that one member of an axis owns.
#[derive(Clone, Copy)]
enum Destination {
    /// They and all others go to this member.
    At(Owner),
    /// They get this part, and the engine does the rest.
    Spread(Part),
}

impl Destination {
    /// `None` if no operand has an owner along `axis`. Activations go to the weights, but `in_pipeline` variables follow the
    /// activations.
    fn of(operands: &[Operand], axis: usize, in_pipeline: bool) -> Option<Self> {
        const TERMS: Part = Part::Partial(Reduce::Sum);
        let held = || operands.iter().filter_map(|it| Some((it, it.part(axis).owner()?)));
        let (first, last) = held().map(|(_, it)| it).min().zip(held().map(|(_, it)| it).max())?;
        if let Some(written) = operands.iter().find(|it| it.written) {
            return Some(match written.part(axis) {
                Part::At(owner) => Self::At(owner),
                TERMS => Self::Spread(TERMS),
                _ => Self::Spread(Part::Replicate),
            });
        }
        let are_spread = operands.iter().any(|it| matches!(it.part(axis), Part::Cut(_) | Part::Partial(_)));
        // Move a 1-D row to the sharded operands, which is cheaper than moving them.
        let stays =
            |(it, owner): &(&Operand, Owner)| (owner.is_stage || it.tensor.dim() > 1 || !are_spread) && it.is_weight();
        if held().all(|(_, it)| it.member == last.member) && !are_spread {
            Some(Self::At(last))
        } else if let Some(owner) = held().filter(|it| !in_pipeline && stays(it)).map(|(_, it)| it).max() {
            Some(Self::At(owner))
        } else if !last.is_stage {
            // The results of a loop over experts thus add up with no rank waiting for another.
            Some(Self::Spread(TERMS))
        } else {
            Some(Self::At(if in_backward() && first.is_stage { first } else { last }))
        }
    }

    /// The part that an operand is to have, if it must move before the call.
    fn moves(self, operand: &Operand, axis: usize, in_pipeline: bool) -> Option<Part> {
        let is_fsdp = operand.shard.is_some_and(|it| it.sharding.fsdp_axes.contains(axis));
        match (self, operand.part(axis)) {
            _ if operand.written || is_fsdp => None,
            (Self::At(there), Part::At(here)) => (here.member != there.member).then_some(Part::At(there)),
            // The variable's gradients from several stages would otherwise be summed in every backward pass.
            (Self::At(there), Part::Replicate) => {
                (in_pipeline && operand.is_variable() && operand.tensor.requires_grad() && grad_enabled())
                    .then_some(Part::At(there))
            }
            (Self::At(there), _) => Some(Part::At(there)),
            (Self::Spread(part), own) => own.owner().map(|_| part),
        }
    }
}

/// Tells a pipeline that a call with these operands is about to run `there`.
fn follow(pipeline: &Pipeline, operands: &[Operand], there: Owner) -> Result<()> {
    let axis = pipeline.axis;
    let stage = there.stage(pipeline.mesh.sizes()[axis]);
    let is_sent = |it: &Operand| it.part(axis).owner().is_some_and(|here| here.member != there.member);
    if stage > pipeline.running.borrow().progress.stage() && operands.iter().any(is_sent) {
        // A new stage ends the region of a recomputed layer, which would then miss this call's writes.
        for operand in operands.iter().filter(|it| it.written) {
            recompute::before_raw_write(operand.tensor)?;
        }
        pipeline.reach(stage)?;
    }
    let is_differentiated = |it: &&Operand| grad_enabled() && it.tensor.requires_grad() && !it.is_variable();
    for operand in operands.iter().filter(is_differentiated).filter(|it| it.part(axis) == Part::Replicate) {
        let progress = &mut pipeline.running.borrow_mut().progress;
        progress.note_replicated_read(there.member);
        if operand.shard.is_none() {
            progress.note_plain_read(operand.tensor)?;
        }
    }
    Ok(())
}

/// The copies that are to stand in for operands of `op`, each with its operand's index. An operand comes with whether it is written,
/// and is not deferred.
pub(crate) fn colocate(op: &'static str, tensors: &[(&Tensor, bool)]) -> Result<Vec<(usize, Tensor)>> {
    let operands = tensors.iter().map(|&(tensor, written)| Operand {
        tensor,
        written,
        shard: Info::of(tensor).and_then(|it| it.payload()),
    });
    let operands: SmallVec<[Operand; 4]> = operands.collect();
    let shards = || operands.iter().filter_map(|it| it.shard);
    let Some(mesh) = shards().find(|it| it.sharding.has_owner).map(|it| &it.sharding.mesh) else {
        return Ok(Vec::new());
    };
    for shard in shards() {
        same_mesh(op, mesh, &shard.sharding.mesh)?;
    }

    let pipeline = context::current::<Pipeline>().filter(|it| it.mesh == *mesh && !in_backward());
    let is_pipeline_axis = |axis: usize| pipeline.as_ref().is_some_and(|it| it.axis == axis);
    let destination =
        |axis: usize| Destination::of(&operands, axis, is_pipeline_axis(axis)).filter(|_| mesh.sizes()[axis] > 1);
    let destinations: SmallVec<[Option<Destination>; 4]> = (0..mesh.sizes().len()).map(destination).collect();
    if let Some(pipeline) = &pipeline
        && let Some(Destination::At(there)) = destinations[pipeline.axis]
    {
        follow(pipeline, &operands, there)?;
    }
    let mut copies = Vec::new();
    for (index, operand) in operands.iter().enumerate() {
        let moves = |axis: usize| destinations[axis]?.moves(operand, axis, is_pipeline_axis(axis));
        if (0..destinations.len()).all(|axis| moves(axis).is_none()) {
            continue;
        }
        let source = Sharded::on(operand.tensor, mesh, op)?;
        let target = source.layout().map(|axis, part| moves(axis).unwrap_or(part));
        let copy = match &pipeline {
            Some(pipeline)
                if operand.is_variable() && moves(pipeline.axis).is_some_and(|part| part.owner().is_some()) =>
            {
                pipeline.shared.share(op, operand.tensor, &source, &target)?
            }
            _ => send(op, operand.tensor, &source, &target)?,
        };
        copies.push((index, copy));
    }
    Ok(copies)
}
