//! Carries out the steps between two layouts on a local tensor.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::copies::{copy_as, dtype_name};
use crate::ffi::Geometry;
use crate::ffi::devices::upload;
use crate::layout::{Dims, Layout, Part, Ranges, Step, count, intersect, strides};
use crate::trace::{Label, Moved, Name};
use crate::{Error, Mesh, Reduce, Result};

/// The global indices that a local tensor holds, per dim.
pub(super) type Region = Vec<Ranges>;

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

pub(super) fn shape(region: &Region) -> Vec<i64> {
    region.iter().map(|ranges| count(ranges)).collect()
}

pub(super) fn volume(region: &Region) -> usize {
    region.iter().map(|ranges| count(ranges) as usize).product()
}

fn volumes(regions: &[Region]) -> Vec<usize> {
    regions.iter().map(volume).collect()
}

pub(super) fn overlap(a: &Region, b: &Region) -> Region {
    a.iter().zip(b).map(|(a, b)| intersect(a, b)).collect()
}

/// Where the indices `wanted` are among those `held`.
pub(super) fn positions(held: &Ranges, wanted: &Ranges) -> Ranges {
    let (mut found, mut index, mut before) = (Ranges::new(), 0, 0);
    for range in wanted {
        while held[index].end <= range.start {
            before += held[index].end - held[index].start;
            index += 1;
        }
        let start = before + range.start - held[index].start;
        match found.last_mut() {
            Some(last) if last.end == start => last.end += range.end - range.start,
            _ => found.push(start..start + range.end - range.start),
        }
    }
    found
}

/// The indices as a tensor on the device of `like`.
pub(crate) fn index_tensor(ranges: &Ranges, like: &Tensor) -> Result<Tensor> {
    let options = (Kind::Int64, like.device());
    let is_shifted = |pair: &[Range<i64>], by| pair[1] == (pair[0].start + by..pair[0].end + by);
    match &ranges[..] {
        [range] => Ok(Tensor::f_arange_start(range.start, range.end, options)?),
        // Evenly spaced, as the cut of a fused weight leaves them.
        [first, second, ..] if ranges.windows(2).all(|pair| is_shifted(pair, second.start - first.start)) => {
            let shifts = Tensor::f_arange(ranges.len() as i64, options)?.f_mul_scalar_(second.start - first.start)?;
            let indices = shifts.f_unsqueeze(1)?.f_add(&Tensor::f_arange_start(first.start, first.end, options)?)?;
            Ok(indices.f_flatten(0, 1)?)
        }
        _ => upload(&Tensor::f_from_slice(&Vec::from_iter(ranges.iter().cloned().flatten()))?, like.device()),
    }
}

/// The part `wanted` of a tensor that holds `held`.
pub(super) fn take(tensor: &Tensor, held: &Region, wanted: &Region) -> Result<Tensor> {
    let mut part = tensor.shallow_clone();
    for (dim, (held, wanted)) in held.iter().zip(wanted).enumerate().filter(|(_, (held, wanted))| held != wanted) {
        let at = positions(held, wanted);
        part = match &at[..] {
            [] => part.f_narrow(dim as i64, 0, 0)?,
            [range] => part.f_narrow(dim as i64, range.start, range.end - range.start)?,
            _ => part.f_index_select(dim as i64, &index_tensor(&at, tensor)?)?,
        };
    }
    Ok(part)
}

/// Writes `values` to the part `piece` of a tensor that holds `held`.
pub(super) fn put(tensor: &Tensor, held: &Region, piece: &Region, values: &Tensor) -> Result<()> {
    let (mut part, mut scattered) = (tensor.shallow_clone(), Vec::new());
    for (dim, (held, wanted)) in held.iter().zip(piece).enumerate().filter(|(_, (held, wanted))| held != wanted) {
        let at = positions(held, wanted);
        match &at[..] {
            [range] => part = part.f_narrow(dim as i64, range.start, range.end - range.start)?,
            _ => scattered.push((dim as i64, at)),
        }
    }
    scatter(part, &scattered, values)
}

/// Writes `values` to these positions along some dims of `part`, and to all of its other dims.
fn scatter(mut part: Tensor, positions: &[(i64, Ranges)], values: &Tensor) -> Result<()> {
    match positions {
        [] => part.f_copy_(values)?,
        [(dim, at)] => drop(part.f_index_copy_(*dim, &index_tensor(at, values)?, values)?),
        [(dim, at), rest @ ..] => {
            let mut start = 0;
            for range in at {
                let length = range.end - range.start;
                scatter(part.f_narrow(*dim, range.start, length)?, rest, &values.f_narrow(*dim, start, length)?)?;
                start += length;
            }
        }
    }
    Ok(())
}

/// Whether the pieces, laid end to end, already are `all` in row-major order.
fn in_order(pieces: &[Region], all: &Region) -> bool {
    let Some(dim) = all.iter().position(|ranges| count(ranges) != 1) else { return true };
    let filled = || pieces.iter().filter(|piece| !shape(piece).contains(&0));
    filled().all(|piece| piece[dim + 1..] == all[dim + 1..])
        && filled().flat_map(|piece| &piece[dim]).is_sorted_by_key(|range| range.start)
}

fn pack(tensor: &Tensor, held: &Region, pieces: &[Region]) -> Result<Tensor> {
    if in_order(pieces, held) {
        return Ok(tensor.shallow_clone());
    }
    let flat = pieces.iter().map(|piece| Ok(take(tensor, held, piece)?.f_flatten(0, -1)?));
    Ok(Tensor::f_cat(&flat.collect::<Result<Vec<_>>>()?, 0)?)
}

/// Puts together a tensor that holds `all` from pieces laid end to end.
fn unpack(flat: &Tensor, pieces: &[Region], all: &Region) -> Result<Tensor> {
    if in_order(pieces, all) {
        return Ok(flat.f_view(&shape(all)[..])?);
    }
    let (out, mut start) = (flat.f_new_empty(shape(all), (flat.f_kind()?, flat.device()))?, 0);
    for (piece, volume) in pieces.iter().zip(volumes(pieces)).filter(|(_, volume)| *volume > 0) {
        put(&out, all, piece, &flat.f_narrow(0, start, volume as i64)?.f_view(&shape(piece)[..])?)?;
        start += volume as i64;
    }
    Ok(out)
}
