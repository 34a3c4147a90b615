//! The differentiable ways into, between and out of layouts.

use tch::Tensor;

use super::border::Border;
use super::copies::copy_as;
use super::deferred;
use super::labels::{attach, expect_replicas, label_of, note_local_writes};
use super::parts::{LocalInfo, assemble, dim_of, gather_infos, layout_for};
use super::pending::Pending;
use super::shard::Shard;
use super::sharded::{Sharded, wrap};
use super::sharding::Sharding;
use crate::ffi::{self, Geometry, autograd};
use crate::fingerprint::{Fingerprint, hash};
use crate::layout::{Axes, Layout, Part, Placement};
use crate::trace::{Label, Name};
use crate::{Error, Mesh, Reduce, Result};

/// The mesh and layout of a DTensor or of a placed deferred one, which stays deferred.
pub(crate) fn placed(tensor: &Tensor) -> Option<(Mesh, Layout, Axes)> {
    let real = ffi::Info::of(tensor).and_then(|info| Sharded::from_info(&info));
    let real = real.map(|it| (it.mesh().clone(), it.layout(), it.shard.sharding.fsdp_axes));
    real.or_else(|| deferred::place_of(tensor).map(|place| (place.mesh, place.layout, place.fsdp_axes)))
}

/// `tensor` laid out as `target`: the tensor itself if it already is, else a copy. A plain one counts as replicated.
pub(crate) fn redistribute(tensor: &Tensor, mesh: &Mesh, target: &Layout) -> Result<Tensor> {
    redistribute_as("redistribute", tensor, mesh, target)
}

/// As [`redistribute`], for a call named `op`.
pub(crate) fn redistribute_as(op: &'static str, tensor: &Tensor, mesh: &Mesh, target: &Layout) -> Result<Tensor> {
    let source = match Sharded::of(tensor)? {
        Some(it) => {
            note_local_writes(&it.shard, || it.geometry.span())?;
            Sharded::on(tensor, mesh, op)?
        }
        None => {
            let source = Sharded::labelled(tensor, mesh, &label_of(mesh, op, 0, &[tensor], &[])?)?;
            source.shard.memory.set_range(ffi::integer_range(tensor));
            source
        }
    };
    let from = source.layout();
    if from == *target && Sharded::of(tensor)?.is_some() {
        return Ok(tensor.shallow_clone());
    }
    let (moved, mesh) = (moved(&source, target, Axes::NONE)?.into_tensor(), mesh.clone());
    autograd::attach(moved, &[tensor], &[], move |grad, _, _| Ok(vec![Some(as_gradient_of(&from, grad, &mesh)?)]))
}

/// A copy of `source` laid out as `target`, in no graph.
pub(crate) fn moved(source: &Sharded, target: &Layout, fsdp_axes: Axes) -> Result<Sharded> {
    const OP: &str = "redistribute";
    let order = source.geometry.order();
    let geometry = Geometry::dense(&target.local_shape(source.mesh().coords()), &order);
    // Collectives write through pointers, so `recompute` must not record the ops around them.
    let terms = ffi::eagerly(|| source.copied_as(OP, target, &geometry))?;
    let local = source.rounded(&terms)?;
    let moved = Sharded::new(&local, source.mesh(), target, &order, fsdp_axes, &source.label_of_copy(OP, target))?;
    moved.shard.keep_wide_terms(&terms)?;
    moved.shard.memory.set_range(source.shard.memory.range());
    Ok(moved)
}

/// As [`moved`], with the strides of `source` even if it has gaps or repeats. libtorch chooses kernels and results' strides by them.
pub(crate) fn moved_with_strides(source: &Sharded, target: &Layout) -> Result<Sharded> {
    let (dense, geometry) =
        (moved(source, target, source.shard.sharding.fsdp_axes)?, Geometry { offset: 0, ..source.geometry.clone() });
    if geometry.is_dense() {
        return Ok(dense);
    }
    let (mut local, label) = (dense.local("redistribute")?, dense.label("redistribute"));
    if !target.is_distributed() {
        local = ffi::eagerly(|| copy_as(&local, &geometry))?;
    }
    let shard = Shard::fresh(local.into(), dense.shard.sharding, Pending::of(target), geometry.elements(), &label);
    Ok(Sharded { shard: Shard { memory: dense.shard.memory, ..shard }, geometry })
}

/// `grad` cut as `layout` is.
pub(crate) fn as_gradient_of(layout: &Layout, grad: &Tensor, mesh: &Mesh) -> Result<Tensor> {
    redistribute(grad, mesh, &layout.for_gradient(&Sharded::on(grad, mesh, "backward")?.layout()))
}

/// The DTensor whose part on this rank is `local`, which must have the shape that `layout` gives this rank.
///
/// It shares the memory of `local` where it can, unless `copy`. Gradients are always copies, because autograd keeps a
/// gradient that seems unshared and later adds to it in place.
///
/// Its fingerprint is the label's. The values of `local` do not go into it, since they differ by rank.
pub(crate) fn from_local(local: &Tensor, mesh: &Mesh, layout: &Layout, copy: bool, label: &Label) -> Result<Tensor> {
    let (data, geometry) = (ffi::alias(local, None)?, Geometry::contiguous(&local.size()));
    let tensor = if copy || layout.partials().next().is_some() {
        wrap(&copy_as(&data, &geometry)?, mesh, layout, label)?
    } else {
        ffi::alias(&wrap(&data, mesh, layout, label)?, Some(local))?
    };
    let selects = layout.partials().any(|(_, op)| op != Reduce::Sum);
    let saved = if selects { vec![local] } else { vec![] };
    let (id, mesh, layout) = (mesh.id(), mesh.clone(), layout.clone());
    let differing = (0..layout.parts.len()).filter(|&axis| layout.parts[axis] != Part::Replicate).collect();
    let tensor = attach(label, tensor, &[local], &saved, move |label, grad, saved, _| {
        let grad = to_local(&redistribute(grad, &mesh, &layout.reduced())?, &layout, true)?;
        Ok(vec![Some(match saved {
            [terms] => grad.f_mul(&share_of_winners(label, &ffi::alias(terms, None)?, &mesh, &layout)?)?,
            _ => grad,
        })])
    })?;
    Ok(Border { mesh: id, differing }.mark(tensor))
}

/// The part of the gradient that each term earns: all for a sum, and an equal share among a max's or min's winners.
fn share_of_winners(label: &Label, terms: &Tensor, mesh: &Mesh, layout: &Layout) -> Result<Tensor> {
    let (mut terms, mut share) = (terms.shallow_clone(), terms.f_ones_like()?);
    for (axis, op) in layout.partials() {
        let total = terms.copy();
        mesh.group(axis).all_reduce(label, &total, op)?;
        if op != Reduce::Sum {
            let wins = terms.f_eq_tensor(&total)?.f_to_kind(terms.f_kind()?)?;
            let winners = wins.copy();
            mesh.group(axis).all_reduce(label, &winners, Reduce::Sum)?;
            share = share.f_mul(&wins)?.f_div(&winners)?;
        }
        terms = total;
    }
    Ok(share)
}

/// This rank's part of a DTensor as a plain tensor, whose gradient will be taken to be placed as `grad`.
pub(crate) fn to_local(tensor: &Tensor, grad: &Layout, copy: bool) -> Result<Tensor> {
    let grad = grad.clone();
    to_local_with(tensor, copy, move |_| Ok(grad.clone()))
}

/// As [`to_local`], with `layout_of` to say in backward how the local gradient that it is given is placed.
pub(super) fn to_local_with(
    tensor: &Tensor,
    copy: bool,
    layout_of: impl Fn(&Tensor) -> Result<Layout> + Send + 'static,
) -> Result<Tensor> {
    let source = required(tensor, "to_local")?;
    let local = ffi::eagerly(|| source.local("to_local"))?;
    // A pending buffer is reduced in place and a gathered copy is gathered again, so no plain tensor may alias either.
    let private = source.shard.buffer.as_ref().is_some_and(|buffer| buffer.is_gathered_copy())
        || !source.shard.pending().is_empty();
    let local = if copy || private {
        ffi::eagerly(|| copy_as(&local, &Geometry::dense(&local.size(), &source.geometry.order())))?
    } else {
        if let Some(buffer) = &source.shard.buffer {
            buffer.mark_aliased();
            source.shard.memory.follow_local_writes(tensor)?;
        }
        ffi::alias(&local, Some(tensor))?
    };
    let mesh = source.mesh().clone();
    let (fingerprint, name) = (source.fingerprint(), source.shard.memory.name().derived());
    let local = autograd::attach(local, &[tensor], &[], move |grad, _, _| {
        let grad = full_tensor(grad)?;
        let layout = layout_of(&grad)?;
        // Only a whole gradient has to be equal on all ranks.
        let compared = Vec::from_iter(layout.is_whole().then_some(&grad));
        let of_grad = label_of(&mesh, "the backward of to_local", hash(&layout.parts), &compared, &[])?;
        let label = Label::new("to_local", name, fingerprint.then(of_grad.fingerprint));
        Ok(vec![Some(from_local(&grad, &mesh, &layout, true, &label)?)])
    })?;
    Ok(Border { mesh: source.mesh().id(), differing: Axes::NONE }.mark(local))
}

/// All of `tensor` as a plain tensor, which shares its memory if it is whole. A plain one is returned as it is.
pub(crate) fn full_tensor(tensor: &Tensor) -> Result<Tensor> {
    let Some(source) = Sharded::of(tensor)? else { return Ok(tensor.shallow_clone()) };
    let whole = Layout::replicated(&source.geometry.shape, source.mesh().sizes());
    to_local(&redistribute(tensor, source.mesh(), &whole)?, &whole, false)
}

pub(crate) fn required(tensor: &Tensor, op: &str) -> Result<Sharded> {
    Sharded::of(tensor)?
        .ok_or_else(|| Error::invalid(op, "the tensor is no DTensor; call distribute() or from_local() first"))
}

/// Rank 0's values of a plain tensor, laid out as `layout` gives for their shape, and in rank 0's order in memory.
///
/// With `in_place`, a whole result keeps the tensor's memory. `label` tells the tensor from others that the ranks distribute.
pub(crate) fn distribute(
    label: &Label,
    tensor: &Tensor,
    mesh: &Mesh,
    layout: impl FnOnce(&[i64]) -> Result<Layout>,
    fsdp_axes: Axes,
    in_place: bool,
) -> Result<Sharded> {
    let infos = gather_infos(label, tensor, mesh)?;
    let LocalInfo { shape, order, range } = &infos[0];
    if let Some((rank, other)) = infos.iter().enumerate().find(|(_, other)| other.shape != *shape) {
        return Err(Error::invalid(
            "distribute",
            format!("rank 0 has shape {shape:?} and rank {rank} has {:?}", other.shape),
        ));
    }
    let layout = layout(shape)?;
    let mut values = ffi::alias(tensor, None)?.f_to_device(mesh.device())?;
    if !(in_place && layout.is_whole()) {
        values = copy_as(&values, &Geometry::dense(shape, order))?;
    }
    mesh.world().group().broadcast(label, &values.f_permute(&order[..])?, 0)?;
    let label = Label::new(
        label.op,
        Name::NONE,
        label.fingerprint.with(mesh.world().next_serial(hash((label.fingerprint.calls, shape)))),
    );
    let mut whole = Sharded::labelled(&values, mesh, &label)?;
    note_range(&whole, *range);
    if !layout.is_whole() {
        return moved(&whole, &layout, fsdp_axes);
    }
    whole.shard.sharding = Sharding::new(mesh, &layout, fsdp_axes);
    Ok(whole)
}

fn note_range(tensor: &Sharded, range: [i64; 2]) {
    tensor.shard.memory.set_range(Some(range).filter(|range| *range != [i64::MIN, i64::MAX]));
}

/// The DTensor of which each rank's `local` is a part. Its fingerprint follows from that of `label`.
pub(crate) fn from_locals(label: &Label, local: &Tensor, mesh: &Mesh, placements: &[Placement]) -> Result<Tensor> {
    // Whether the ranks compare their shapes must not depend on those shapes.
    let spreads = |it: &Placement| dim_of(it).is_some() || matches!(it, Placement::At(_));
    let exchanges = placements.len() == mesh.sizes().len() && placements.iter().any(spreads);
    let infos = if exchanges { gather_infos(&Label::unchecked(label.op), local, mesh)? } else { vec![] };
    let shapes = Vec::from_iter(infos.iter().map(|it| it.shape.clone()));
    let (layout, local) = if exchanges {
        assemble(local, &shapes, mesh, placements)?
    } else {
        (layout_for("from_local", &local.size(), mesh, placements)?, local.shallow_clone())
    };
    let combined = (0..layout.parts.len())
        .filter(|&axis| layout.parts[axis].cut().is_some() || layout.parts[axis].partial().is_some());
    mesh.world().inputs().add_sources(label.op, combined.map(|axis| mesh.group(axis).id));
    let key = hash((&layout.shape, &layout.parts));
    let own = if layout.is_whole() {
        label_of(mesh, label.op, key, &[&local], &[])?
    } else {
        expect_replicas(mesh, &layout.parts, label.op, key, &local)?;
        Label::new(label.op, Name::NONE, Fingerprint::of(mesh.world().next_serial(key)))
    };
    // The ranks have just waited for each other, so one more wait brings the error to this call.
    for axis in (0..layout.parts.len()).filter(|&axis| exchanges && layout.parts[axis] == Part::Replicate) {
        mesh.group(axis).compare_inputs(label.op)?;
    }
    let label = Label::new(label.op, label.name, label.fingerprint.then(own.fingerprint));
    let tensor = from_local(&local, mesh, &layout, false, &label)?;
    let range = infos.iter().map(|it| it.range).reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])]);
    if let Some(range) = range.filter(|_| layout.partials().next().is_none()) {
        note_range(&required(&tensor, "from_local")?, range);
    }
    Ok(tensor)
}

/// The ranks' own `rows` as one batch along `axis`, with their other dims padded at the end to the longest.
pub(crate) fn join_batch(rows: &Tensor, mesh: &Mesh, axis: usize, padding: f64) -> Result<Tensor> {
    const OP: &str = "join_batch";
    let infos = gather_infos(&Label::unchecked(OP), rows, mesh)?;
    if let Some(rank) = infos.iter().position(|it| it.shape.len() != infos[0].shape.len() || it.shape.is_empty()) {
        let (first, other) = (&infos[0].shape, &infos[rank].shape);
        let problem =
            format!("all ranks need one number of dims, 1 or more; rank 0 has {first:?} and rank {rank} {other:?}");
        return Err(Error::invalid(OP, problem));
    }
    let missing = |dim: usize| infos.iter().map(|it| it.shape[dim]).max().unwrap_or(0) - rows.size()[dim];
    let ends: Vec<i64> = (1..rows.dim()).rev().flat_map(|dim| [0, missing(dim)]).collect();
    let padded = if ends.is_empty() { rows.shallow_clone() } else { rows.f_pad(ends, "constant", padding)? };
    let placement = |other| if other == axis { Placement::Shard(0) } else { Placement::Replicate };
    from_locals(&Label::unchecked(OP), &padded, mesh, &Vec::from_iter((0..mesh.sizes().len()).map(placement)))
}
