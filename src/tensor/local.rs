//! Gives the program a DTensor's local values, and takes care that it cannot go wrong with them unnoticed.

use tch::Tensor;

use super::border::axes_to_sum;
use super::convert::{redistribute, required, to_local_with};
use super::labels::{expect_replicas, note_local_writes};
use super::memory::Terms;
use super::sharded::Sharded;
use crate::ffi::autograd::attach;
use crate::fingerprint::hash;
use crate::layout::{Axes, Layout, Part};
use crate::trace::Label;
use crate::{Error, Mesh, Reduce, Result, ffi};

/// Does the reductions that the program has not asked to see.
pub(crate) fn reduce_unasked(tensor: &Tensor) -> Result<()> {
    let source = required(tensor, "to_local")?;
    if source.shard.pending().is_empty() || source.shard.memory.terms() == Terms::Asked {
        return Ok(());
    }
    for (axis, _) in source.layout().partials().filter(|(_, op)| *op == Reduce::Sum) {
        source.mesh().group(axis).note_sum_taken(source.shard.local().numel());
    }
    ffi::eagerly(|| source.reduce("to_local"))
}

/// This rank's part of `tensor`, with no elements on an absent rank even if the tensor has no dims. Without a layout for its gradient,
/// backward finds one.
pub(crate) fn own_part(tensor: &Tensor, grad: Option<Layout>) -> Result<Tensor> {
    let source = required(tensor, "to_local")?;
    note_local_writes(&source.shard, || source.geometry.span())?;
    // Each stage has tensors of its own to combine.
    if source.layout().cuts().next().is_some() && !source.shard.sharding.has_owner {
        source.mesh().world().inputs().note_source(source.fingerprint());
    }
    let local = differentiable(tensor, &source, grad, false)?;
    watch_replicas(tensor)?;
    Ok(if source.shard.sharding.is_absent && local.dim() == 0 {
        local.f_unsqueeze(0)?.f_narrow(0, 0, 0)?
    } else {
        local
    })
}

/// Call it on a DTensor whose local tensor the program has, and so can write.
pub(crate) fn watch_replicas(tensor: &Tensor) -> Result<()> {
    match Sharded::of(tensor)? {
        Some(it) if it.shard.pending().is_empty() && !replicated_axes(&it.layout()).is_empty() => {
            it.shard.memory.watch_local_writes(tensor)
        }
        _ => Ok(()),
    }
}

/// A copy of all of `tensor` as a plain tensor. A plain one is returned as it is.
pub(crate) fn all_values(tensor: &Tensor) -> Result<Tensor> {
    let Some(source) = Sharded::of(tensor)? else { return Ok(tensor.shallow_clone()) };
    let layout = Layout::replicated(&source.geometry.shape, source.mesh().sizes());
    let whole = redistribute(tensor, source.mesh(), &layout)?;
    differentiable(&whole, &required(&whole, "full_tensor")?, None, source.layout() == layout)
}

fn replicated_axes(layout: &Layout) -> Axes {
    (0..layout.parts.len()).filter(|&axis| layout.parts[axis] == Part::Replicate && layout.mesh[axis] > 1).collect()
}

fn differentiable(tensor: &Tensor, source: &Sharded, grad: Option<Layout>, copy: bool) -> Result<Tensor> {
    let (mesh, layout) = (source.mesh().clone(), source.layout());
    to_local_with(tensor, copy, move |local_grad| {
        let replicated = replicated_axes(&layout);
        let grad = match &grad {
            Some(grad) => grad.clone(),
            None if replicated.is_empty() => layout.reduced(),
            None => {
                let summed = axes_to_sum(&mesh, replicated)?;
                layout.reduced().map(|axis, part| if summed.contains(axis) { Part::Partial(Reduce::Sum) } else { part })
            }
        };
        // A whole gradient goes into its fingerprint instead.
        if !grad.is_whole() {
            expect_replicas(
                &mesh,
                &grad.parts,
                "the backward of to_local",
                hash((&grad.shape, &grad.parts)),
                local_grad,
            )?;
        }
        Ok(grad)
    })
}

/// Call it on a tensor whose placements the program has chosen. `to_local()` then gives its terms if it is `Partial`.
pub(crate) fn as_asked(tensor: Tensor) -> Result<Tensor> {
    if let Some(sharded) = Sharded::of(&tensor)?.filter(|it| !it.shard.pending().is_empty()) {
        sharded.shard.memory.reveal_terms(Terms::Asked);
    }
    Ok(tensor)
}

/// Refuses to give `local_map`'s closure terms only because the program has passed on what `placements()` showed.
pub(crate) fn check_terms_are_meant(tensor: &Tensor, layout: &Layout) -> Result<()> {
    let is_shown = Sharded::of(tensor)?.is_some_and(|it| it.shard.memory.terms() == Terms::Shown);
    if !is_shown || layout.partials().next().is_none() {
        return Ok(());
    }
    let reason =
        "an input is to be Partial, as placements() has shown it, but an op left it so and the closure would get terms";
    Err(Error::refused(
        "local_map",
        reason,
        "Give Replicate in its place, or redistribute() to Partial if the closure is linear",
    ))
}

/// Gives backward through a plain tensor that has just been all-reduced in place what it needs. Where the ranks go on to use the result
/// on their own shards, each rank's term gets the sum of all their gradients.
pub(crate) fn differentiate_all_reduce(tensor: &Tensor, mesh: &Mesh, axis: usize, op: Reduce) -> Result<()> {
    let (zero, mesh) = (tensor.f_detach()?.f_zeros_like()?.f_neg()?, mesh.clone());
    let others = attach(zero, &[tensor], &[], move |grad, _, _| {
        let reason = match op {
            Reduce::Sum if axes_to_sum(&mesh, Axes::NONE.with(axis))?.is_empty() => return Ok(vec![None]),
            Reduce::Sum if grad.requires_grad() => "it has no second derivative",
            Reduce::Sum => {
                let total = grad.copy();
                mesh.group(axis).all_reduce(&Label::unchecked("all_reduce"), &total, op)?;
                return Ok(vec![Some(total.f_sub(grad)?)]);
            }
            _ => "its maximum and minimum have no gradient",
        };
        Err(Error::refused("Mesh::all_reduce", reason, "Call detach() first, or use from_local with Partial"))
    })?;
    Ok(tensor.shallow_clone().f_add_(&others).map(drop)?)
}
