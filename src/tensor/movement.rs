//! Carries out the steps between two layouts on a local tensor.

use tch::Tensor;

use super::copies::{copy_as, dtype_name};
use super::regions::{Region, in_order, overlap, pack, shape, take, unpack, volumes};
use crate::ffi::Geometry;
use crate::layout::{Dims, Layout, Part, Step, strides};
use crate::trace::{Label, Moved, Name};
use crate::{Error, Mesh, Reduce, Result};

/// The local tensor after `steps`. It may share the memory of `local`, which is never written.
///
/// `order` lists the dims from the slowest in memory to the fastest, alike on all ranks. Data travels in that order,
/// so a transposed tensor is not transposed again on its way.
pub(crate) fn apply(label: &Label, local: &Tensor, steps: &[Step], order: &[i64], mesh: &Mesh) -> Result<Tensor> {
    if steps.is_empty() {
        return Ok(local.shallow_clone());
    }
    let mut tensor = local.f_resolve_conj()?.f_resolve_neg()?.f_permute(order)?;
    for step in steps {
        let describe = || describe_move(label.name, local, mesh, &step.from, &step.to);
        tensor = change(&mesh.world().recorder().describing(label, describe), &tensor, step, order, mesh)?;
    }
    Ok(tensor.f_permute(&strides::inverse(order)[..])?)
}

/// What a trace says when a tensor with this name and the dtype of `like` changes its layout.
pub(crate) fn describe_move(name: Name, like: &Tensor, mesh: &Mesh, before: &Layout, after: &Layout) -> Moved {
    let describe = |layout: &Layout| layout.describe(&dtype_name(like), mesh.names());
    Moved { variable: name.in_trace(), layouts: Some((describe(before), describe(after))) }
}

/// The region of `layout` that a member of the step's axis holds, with its dims in `order`.
fn region(layout: &Layout, step: &Step, member: usize, order: &[i64], mesh: &Mesh) -> Region {
    let mut coords = mesh.coords().to_vec();
    coords[step.axis] = member;
    order.iter().map(|&dim| layout.owned(dim as usize, &coords)).collect()
}

/// An all-gather, a reduce-scatter or an all-to-all whose collective is left to the caller.
pub(crate) struct Transfer {
    /// What each member sends to this rank. `None` for a reduce-scatter, whose result comes in one piece.
    pieces: Option<Vec<Region>>,
    wanted: Region,
    order: Dims,
}

impl Transfer {
    /// Takes what [`apply`] does, and gives the tensor and the counts for the collective.
    pub(crate) fn start(
        local: &Tensor,
        step: &Step,
        order: &[i64],
        mesh: &Mesh,
    ) -> Result<(Self, (Tensor, Vec<usize>))> {
        Self::in_order(&local.f_resolve_conj()?.f_resolve_neg()?.f_permute(order)?, step, order, mesh)
    }

    /// The local tensor after the step, from the collective's result.
    pub(crate) fn end(self, flat: &Tensor) -> Result<Tensor> {
        Ok(self.end_in_order(flat)?.f_permute(&strides::inverse(&self.order)[..])?)
    }

    /// The number of elements that each member sends to this rank in an all-to-all.
    pub(crate) fn received(&self) -> Vec<usize> {
        volumes(self.pieces.as_deref().unwrap_or_default())
    }

    /// The memory of `local` as the collective's flat result, if that would make it the local tensor after the step.
    pub(crate) fn output_in(&self, local: &Tensor) -> Result<Option<Tensor>> {
        let memory = local.f_permute(&self.order[..])?;
        let is_flat = memory.is_contiguous() && self.pieces.as_ref().is_none_or(|it| in_order(it, &self.wanted));
        Ok(is_flat.then(|| memory.f_view([-1])).transpose()?)
    }

    /// For a tensor whose dims are already in `order`.
    fn in_order(tensor: &Tensor, step: &Step, order: &[i64], mesh: &Mesh) -> Result<(Self, (Tensor, Vec<usize>))> {
        let all = |layout| Vec::from_iter((0..mesh.sizes()[step.axis]).map(|it| region(layout, step, it, order, mesh)));
        let mine = |layout| region(layout, step, mesh.coords()[step.axis], order, mesh);
        let common = |regions: Vec<Region>, with: &Region| Vec::from_iter(regions.iter().map(|it| overlap(it, with)));
        let (held, wanted) = (mine(&step.from), mine(&step.to));
        let (sent, pieces) = match step.parts() {
            (Part::Partial(_), _) => (all(&step.to), None),
            (_, Part::Cut(_) | Part::At(_)) => (common(all(&step.to), &held), Some(common(all(&step.from), &wanted))),
            _ => {
                let pieces = all(&step.from);
                let input = (tensor.shallow_clone(), volumes(&pieces));
                return Ok((Self { pieces: Some(pieces), wanted, order: order.into() }, input));
            }
        };
        Ok((Self { pieces, wanted, order: order.into() }, (pack(tensor, &held, &sent)?, volumes(&sent))))
    }

    fn end_in_order(&self, flat: &Tensor) -> Result<Tensor> {
        match &self.pieces {
            Some(pieces) => unpack(flat, pieces, &self.wanted),
            None => Ok(flat.f_view(&shape(&self.wanted)[..])?),
        }
    }
}

fn change(label: &Label, tensor: &Tensor, step: &Step, order: &[i64], mesh: &Mesh) -> Result<Tensor> {
    let (group, me) = (mesh.group(step.axis), mesh.coords()[step.axis]);
    let region = |layout: &Layout, member: usize| region(layout, step, member, order, mesh);
    let options = || Ok::<_, Error>((tensor.f_kind()?, tensor.device()));
    let nothing = || Ok(Tensor::f_zeros(vec![0; order.len()], options()?)?);
    match step.parts() {
        (Part::At(from), Part::At(to)) => group.note_wait(to.member, from.member),
        _ if step.communicates() => group.note_collective(),
        _ => {}
    }
    match step.parts() {
        _ if step.skips_rank(mesh.coords()) => nothing(),
        (Part::At(from), Part::At(to)) => {
            let shape = shape(&region(&step.from, from.member));
            group.send_between(label, tensor, &shape, [from.member, to.member])?.map_or_else(nothing, Ok)
        }
        (Part::At(owner), Part::Partial(_)) if me == owner.member => Ok(tensor.shallow_clone()),
        // Unlike 0, this term leaves a -0 as it is.
        (Part::At(_), Part::Partial(_)) => Ok(Tensor::f_full(shape(&region(&step.to, me)), -0.0, options()?)?),
        (Part::At(owner), Part::Replicate) => {
            let mut all = Tensor::f_empty(shape(&region(&step.to, me)), options()?)?;
            if me == owner.member {
                all.f_copy_(tensor)?;
            }
            group.broadcast(label, &all, owner.member).map(|()| all)
        }
        (Part::Replicate, Part::Partial(Reduce::Sum)) if me > 0 => Ok(tensor.f_zeros_like()?),
        (Part::Replicate, _) => take(tensor, &region(&step.from, me), &region(&step.to, me)),
        (Part::Partial(op), Part::Cut(_)) => {
            let (transfer, (sent, counts)) = Transfer::in_order(tensor, step, order, mesh)?;
            transfer.end_in_order(&group.reduce_scatter(label, &sent, &counts, op)?)
        }
        (Part::Partial(op), _) => {
            let total = copy_as(tensor, &Geometry::contiguous(&tensor.size()))?;
            group.all_reduce(label, &total, op)?;
            Ok(total)
        }
        (_, Part::Cut(_) | Part::At(_)) => {
            let (transfer, (sent, counts)) = Transfer::in_order(tensor, step, order, mesh)?;
            transfer.end_in_order(&group.all_to_all(label, &sent, &counts, &transfer.received())?)
        }
        (Part::Cut(_), _) => {
            let (transfer, (sent, counts)) = Transfer::in_order(tensor, step, order, mesh)?;
            transfer.end_in_order(&group.all_gather(label, &sent, &counts)?)
        }
    }
}
