//! Takes the parts of a local tensor by their global indices, and lays them end to end for a collective.

use std::ops::Range;

use tch::{Kind, Tensor};

use crate::Result;
use crate::ffi::devices::upload;
use crate::layout::{Ranges, count, intersect};

/// The global indices that a local tensor holds, per dim.
pub(super) type Region = Vec<Ranges>;

pub(super) fn shape(region: &Region) -> Vec<i64> {
    region.iter().map(|ranges| count(ranges)).collect()
}

pub(super) fn volume(region: &Region) -> usize {
    region.iter().map(|ranges| count(ranges) as usize).product()
}

pub(super) fn volumes(regions: &[Region]) -> Vec<usize> {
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
pub(super) fn in_order(pieces: &[Region], all: &Region) -> bool {
    let Some(dim) = all.iter().position(|ranges| count(ranges) != 1) else { return true };
    let filled = || pieces.iter().filter(|piece| !shape(piece).contains(&0));
    filled().all(|piece| piece[dim + 1..] == all[dim + 1..])
        && filled().flat_map(|piece| &piece[dim]).is_sorted_by_key(|range| range.start)
}

/// If the pieces follow each other along one dim and span the others: each run of equal ones as one view of `tensor`, with a new
/// first dim for the pieces. So the copies do not grow in number with the ranks.
///
/// `[4, 8]` in pieces of 3, 3 and 2 columns gives views of `[2, 4, 3]` and `[1, 4, 2]`.
fn stacks(tensor: &Tensor, all: &Region, pieces: &[Region]) -> Result<Option<Vec<Tensor>>> {
    let filled = || pieces.iter().filter(|piece| volume(piece) > 0);
    let Some(dim) = filled().next().and_then(|first| (0..all.len()).find(|&dim| first[dim] != all[dim])) else {
        return Ok(None);
    };
    let (mut lengths, mut end) = (Vec::new(), 0);
    for piece in filled() {
        let spans_others = (0..all.len()).all(|other| other == dim || piece[other] == all[other]);
        match &positions(&all[dim], &piece[dim])[..] {
            [range] if spans_others && range.start == end => {
                lengths.push(range.end - std::mem::replace(&mut end, range.end))
            }
            _ => return Ok(None),
        }
    }
    let (dim, mut start, mut views) = (dim as i64, 0, Vec::new());
    for run in lengths.chunk_by(|a, b| a == b) {
        let (count, length) = (run.len() as i64, run[0]);
        views.push(tensor.f_narrow(dim, start, count * length)?.f_unflatten(dim, [count, length])?.f_movedim(dim, 0)?);
        start += count * length;
    }
    Ok(Some(views))
}

/// `flat` as views that have the shapes of the `stacks`.
fn split_like(flat: &Tensor, stacks: &[Tensor]) -> Result<Vec<Tensor>> {
    let parts = flat.f_split_with_sizes(Vec::from_iter(stacks.iter().map(|it| it.numel() as i64)), 0)?;
    parts.iter().zip(stacks).map(|(part, stack)| Ok(part.f_view(&stack.size()[..])?)).collect()
}

/// The pieces of a tensor that holds `held`, laid end to end.
pub(super) fn pack(tensor: &Tensor, held: &Region, pieces: &[Region]) -> Result<Tensor> {
    if in_order(pieces, held) {
        return Ok(tensor.shallow_clone());
    }
    let Some(stacks) = stacks(tensor, held, pieces)? else {
        let flat = pieces.iter().map(|piece| Ok(take(tensor, held, piece)?.f_flatten(0, -1)?));
        return Ok(Tensor::f_cat(&flat.collect::<Result<Vec<_>>>()?, 0)?);
    };
    let flat =
        tensor.f_new_empty([volumes(pieces).iter().sum::<usize>() as i64], (tensor.f_kind()?, tensor.device()))?;
    for (mut part, stack) in split_like(&flat, &stacks)?.into_iter().zip(&stacks) {
        part.f_copy_(stack)?;
    }
    Ok(flat)
}

/// Puts together a tensor that holds `all` from pieces laid end to end.
pub(super) fn unpack(flat: &Tensor, pieces: &[Region], all: &Region) -> Result<Tensor> {
    if in_order(pieces, all) {
        return Ok(flat.f_view(&shape(all)[..])?);
    }
    let (out, mut start) = (flat.f_new_empty(shape(all), (flat.f_kind()?, flat.device()))?, 0);
    if let Some(stacks) = stacks(&out, all, pieces)? {
        for (part, mut stack) in split_like(flat, &stacks)?.iter().zip(stacks) {
            stack.f_copy_(part)?;
        }
        return Ok(out);
    }
    for (piece, volume) in pieces.iter().zip(volumes(pieces)).filter(|(_, volume)| *volume > 0) {
        put(&out, all, piece, &flat.f_narrow(0, start, volume as i64)?.f_view(&shape(piece)[..])?)?;
        start += volume as i64;
    }
    Ok(out)
}
