//! Gives the program a DTensor's local values, and takes care that it cannot go wrong with them unnoticed.

use tch::Tensor;

use super::border::axes_to_sum;
use super::convert::{redistribute, required, to_local_with};
use super::labels::{expect_replicas, note_local_writes};
use super::memory::Terms;
use super::sharded::Sharded;
use crate::fingerprint::hash;
use crate::layout::{Axes, Layout, Part};
use crate::{Error, Mesh, Placement, Reduce, Result, ffi};

/// This rank's part of `tensor`, with no elements on an absent rank even if the tensor has no dims. Without a layout for its gradient,
/// backward finds one.
pub(crate) fn own_part(tensor: &Tensor, grad: Option<Layout>) -> Result<Tensor> {
    let source = required(tensor, "to_local")?;
    let memory = &source.shard.memory;
    if !source.shard.pending().is_empty() && memory.terms() != Terms::Asked {
        if memory.terms() == Terms::Shown {
            *source.mesh().world().reduced_after_shown() = Some(source.shard.local().size());
        }
        ffi::eagerly(|| source.reduce("to_local"))?;
    }
    note_local_writes(&source.shard, || source.geometry.span())?;
    if source.layout().cuts().next().is_some() {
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

/// Refuses `from_local(f(x.to_local()), placements)` with `Partial` placements that were read from `x` before `to_local` reduced it.
/// The sum would count once for each rank.
pub(crate) fn check_not_reduced(local: &Tensor, mesh: &Mesh, placements: &[Placement]) -> Result<()> {
    let is_partial = placements.iter().any(|it| matches!(it, Placement::Partial(_)));
    if mesh.world().reduced_after_shown().take().is_none_or(|shape| !is_partial || shape != local.size()) {
        return Ok(());
    }
    let reason = format!("{placements:?} were the placements of a tensor before to_local() reduced it");
    Err(Error::refused(
        "from_local",
        reason,
        "Call placements() after to_local(), or redistribute() to Partial for the terms",
    ))
}
