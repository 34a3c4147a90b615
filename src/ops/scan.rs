//! Ops that scan along a dim. For a cumulative sum that dim may be split: ranks exchange one total per contiguous run
//! of indices.

use tch::{Kind, Tensor};

use super::backward::{differentiated, forward};
use super::entry::{Table, one};
use super::site::widened;
use crate::ffi::{Op, Value, Values};
use crate::layout::{Layout, wrap_dim};
use crate::rules::KernelKind;
use crate::rules::patterns::along;
use crate::tensor::{Sharded, attach, wrap};
use crate::trace::Label;
use crate::{Mesh, Reduce, Result};

pub(super) fn register(table: &mut Table) {
    table
        .ops("cumsum")
        .rule(|call| Some(along(call.ndim(), &[]).exchanging(KernelKind::Exchanging, &[call.dim("dim")?])))
        .kernel(|site| {
            Ok(vec![scan(
                site.label,
                &site.first().f_to_kind(site.kind)?,
                site.layout(),
                site.dims()[0],
                site.mesh,
                false,
            )?])
        })
        .own_backward(with_reverse_scan);
    table
        .ops("cumprod cummax cummin logcumsumexp glu glu_backward linalg_cross")
        .rule(|call| Some(along(call.ndim(), &[call.dim("dim")?])));
}

/// With `[1, 2]` and `[3, 4]` on two ranks, the local sums are `[1, 3]` and `[3, 7]`, and the second rank adds 3.
fn scan(label: &Label, local: &Tensor, layout: &Layout, dim: i64, mesh: &Mesh, reverse: bool) -> Result<Tensor> {
    let local = widened(local)?;
    let kind = local.f_kind()?;
    let cumsum =
        |x: &Tensor| if reverse { x.f_flip(dim)?.f_cumsum(dim, kind)?.f_flip(dim) } else { x.f_cumsum(dim, kind) };
    let axes: Vec<usize> = layout.axes_cutting(dim as usize).collect();
    let sharing =
        |coords: &Vec<usize>| (0..coords.len()).all(|axis| axes.contains(&axis) || coords[axis] == mesh.coords()[axis]);
    let runs = layout.all_coords().into_iter().filter(sharing).flat_map(|coords| layout.owned(dim as usize, &coords));
    let mut starts: Vec<i64> = runs.map(|run| run.start).collect();
    starts.sort_unstable();

    // Each run's total goes in the slot of the run that follows it, so a scan of the slots gives each run's offset.
    let mut shape = local.size();
    shape[dim as usize] = starts.len() as i64 + 2;
    let totals = Tensor::f_zeros(shape, (kind, local.device()))?;
    let (mut pieces, mut at) = (Vec::new(), 0);
    for run in layout.owned(dim as usize, mesh.coords()) {
        let (slot, length) = (starts.partition_point(|&start| start <= run.start) as i64, run.end - run.start);
        let piece = cumsum(&local.f_narrow(dim, at, length)?)?;
        let (next, last) = if reverse { (slot - 1, 0) } else { (slot + 1, length - 1) };
        totals.f_select(dim, next)?.f_copy_(&piece.f_select(dim, last)?)?;
        pieces.push((slot, piece));
        at += length;
    }
    for &axis in &axes {
        mesh.group(axis).all_reduce(label, &totals, Reduce::Sum)?;
    }
    let offsets = cumsum(&totals)?;
    let shifted = pieces.into_iter().map(|(slot, mut piece)| Ok(piece.f_add_(&offsets.f_narrow(dim, slot, 1)?)?));
    let mut pieces = shifted.collect::<Result<Vec<_>>>()?;
    Ok(match pieces.len() {
        0 => local.f_empty_like()?,
        1 => pieces.remove(0),
        _ => Tensor::f_cat(&pieces, dim)?,
    })
}

/// The index of `dim`, if an axis cuts it.
fn cut_dim(tensor: &Sharded, dim: i64) -> Option<usize> {
    let layout = tensor.layout();
    wrap_dim(dim, layout.shape.len()).ok().filter(|&dim| layout.axes_cutting(dim).next().is_some())
}

/// Gives a cumsum along a split dim a backward that scans from the other end. libtorch's backward flips the gradient,
/// which would gather it.
fn with_reverse_scan(op: &'static Op, arguments: &[Value], label: &Label) -> Result<Option<Values>> {
    let Some((input, sharded)) = differentiated(arguments)? else { return Ok(None) };
    let Some(dim) = arguments[1].int().and_then(|dim| cut_dim(&sharded, dim)) else { return Ok(None) };
    let output = forward(op, arguments)?[0].to_tensor().unwrap_or_default();
    // A sum in an integer dtype has no gradient.
    if !output.f_is_floating_point()? && !output.f_is_complex()? {
        return one(output);
    }
    let (kind, complex) = (input.f_kind()?, input.f_is_complex()?);
    one(attach(label, output, &[&input], &[], move |label, grad, _, _| {
        let grad = if grad.f_is_complex()? && !complex { grad.f_real()? } else { grad.shallow_clone() };
        Ok(vec![Some(from_the_end(label, &grad.f_to_kind(kind)?, dim as i64, kind)?)])
    })?)
}

fn from_the_end(label: &Label, tensor: &Tensor, dim: i64, kind: Kind) -> Result<Tensor> {
    let Some((sharded, dim)) = Sharded::of(tensor)?.and_then(|it| cut_dim(&it, dim).map(|dim| (it, dim as i64))) else {
        return Ok(tensor.f_flip(dim)?.f_cumsum(dim, kind)?.f_flip(dim)?);
    };
    sharded.reduce(label.op)?;
    let (layout, mesh) = (sharded.layout(), sharded.mesh());
    let local = scan(label, &sharded.local(label.op)?, &layout, dim, mesh, true)?.f_to_kind(kind)?;
    attach(label, wrap(&local, mesh, &layout, label)?, &[tensor], &[], move |_, grad, _, _| {
        Ok(vec![Some(grad.f_cumsum(dim, kind)?)])
    })
}
