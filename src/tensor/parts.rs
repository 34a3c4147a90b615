//! What the ranks tell each other of their plain tensors, to make one DTensor of them.

use tch::Tensor;

use super::copies::dtype_name;
use crate::ffi::autograd::attach;
use crate::ffi::{Info, integer_range};
use crate::layout::{Layout, Placement, wrap_dim};
use crate::trace::Label;
use crate::{Error, Mesh, Result};

/// The most dims that ranks can compare.
const MAX_DIMS: usize = 30;

/// One rank's plain tensor, as all ranks know it.
pub(super) struct LocalInfo {
    pub shape: Vec<i64>,
    /// Its dims from the slowest in memory to the fastest.
    pub order: Vec<i64>,
    /// Bounds on its integers, which are the widest if nothing is known.
    pub range: [i64; 2],
}

pub(crate) fn layout_for(op: &str, shape: &[i64], mesh: &Mesh, placements: &[Placement]) -> Result<Layout> {
    Layout::from_placements(shape, mesh.sizes(), placements).map_err(|problem| Error::invalid(op, problem))
}

/// Every rank's description of `tensor`, whose dtype they must agree on.
pub(super) fn gather_infos(label: &Label, tensor: &Tensor, mesh: &Mesh) -> Result<Vec<LocalInfo>> {
    let op = label.op;
    // The dtype, the number of dims, the range, the shape and the order.
    let info = Info::of(tensor).filter(|info| info.is_strided() && info.shape().len() <= MAX_DIMS);
    let mut row = info.map_or(vec![0, -1], |info| {
        let (start, range) = ([info.dtype().into(), info.shape().len() as i64], integer_range(tensor));
        [&start[..], &range.unwrap_or([i64::MIN, i64::MAX]), info.shape(), &info.geometry().order()].concat()
    });
    row.resize(4 + 2 * MAX_DIMS, 0);
    let group = mesh.world().group();
    let rows =
        Vec::<i64>::try_from(group.all_gather(label, &Tensor::f_from_slice(&row)?, &vec![row.len(); group.size()])?)?;
    let read_row = |(rank, row): (usize, &[i64])| match row[1] {
        -1 => Err(Error::invalid(
            op,
            format!("rank {rank}'s tensor is undefined, not dense, or has over {MAX_DIMS} dims"),
        )),
        _ if row[0] != rows[0] => Err(Error::invalid(op, format!("ranks 0 and {rank} pass different dtypes"))),
        ndim => {
            let (shape, order) = row[4..4 + 2 * ndim as usize].split_at(ndim as usize);
            Ok(LocalInfo { shape: shape.into(), order: order.into(), range: [row[2], row[3]] })
        }
    };
    rows.chunks(row.len()).enumerate().map(read_row).collect()
}

/// The dim that a placement cuts.
pub(super) fn dim_of(placement: &Placement) -> Option<i64> {
    match *placement {
        Placement::Shard(dim) | Placement::Blocks { dim, .. } | Placement::Fused { dim, .. } => Some(dim),
        _ => None,
    }
}

/// The layout of the tensor that the ranks' `local` tensors of these `shapes` make up, and this rank's part under it.
///
/// Rows that are not split as `chunk` splits them move to their neighbours: 3, 3, 2 and 2 become 3, 3, 3 and 1.
pub(super) fn assemble(
    local: &Tensor,
    shapes: &[Vec<i64>],
    mesh: &Mesh,
    placements: &[Placement],
) -> Result<(Layout, Tensor)> {
    let owner = |&it: &Placement| if matches!(it, Placement::At(_)) { it } else { Placement::Replicate };
    let held = layout_for("from_local", &[], mesh, &Vec::from_iter(placements.iter().map(owner)))?;
    let (all_coords, first) = (held.all_coords(), held.first_coords());
    let ranks = || all_coords.iter().zip(shapes);
    let ndim = ranks().find(|(coords, _)| **coords == first).map_or(0, |(_, shape)| shape.len());
    let cut: Vec<_> = placements.iter().map(|it| wrap_dim(dim_of(it)?, ndim).ok()).collect();
    // The sizes along `dim` of the ranks that are the first to hold anything on every axis that does not cut it.
    let sizes = |dim: usize| {
        let along =
            |coords: &[usize]| (0..coords.len()).all(|axis| coords[axis] == first[axis] || cut[axis] == Some(dim));
        Vec::from_iter(
            ranks().filter(|(coords, _)| along(coords)).map(|(_, shape)| shape.get(dim).copied().unwrap_or(0)),
        )
    };
    let sizes: Vec<Vec<i64>> = (0..ndim).map(sizes).collect();
    let layout = layout_for("from_local", &Vec::from_iter(sizes.iter().map(|it| it.iter().sum())), mesh, placements)?;
    let is_free = |&(axis, dim): &(usize, usize)| {
        matches!(placements[axis], Placement::Shard(_)) && layout.axes_cutting(dim).count() == 1
    };
    let free: Vec<(usize, usize)> = layout.cuts().map(|(axis, cut)| (axis, cut.dim)).filter(is_free).collect();
    let expected = |coords: &[usize]| {
        let mut shape = layout.local_shape(coords);
        for &(axis, dim) in &free {
            shape[dim] = sizes[dim][coords[axis]];
        }
        shape
    };
    if let Some((rank, (_, shape))) =
        ranks().enumerate().find(|(_, (coords, shape))| held.is_absent(coords) && !shape.contains(&0))
    {
        let layout = layout.describe(&dtype_name(local), mesh.names());
        return Err(Error::invalid(
            "from_local",
            format!("rank {rank} has shape {shape:?}, but {layout} gives it no elements"),
        ));
    }
    if let Some((rank, (coords, actual))) =
        ranks().enumerate().find(|(_, (coords, shape))| !held.is_absent(coords) && expected(coords)[..] != shape[..])
    {
        let problem = format!(
            "rank {rank} has shape {actual:?}, but {} gives it {:?}; shards may differ only along a dim that one axis \
             shards, and must otherwise be sized as chunk() sizes them",
            layout.describe(&dtype_name(local), mesh.names()),
            expected(coords),
        );
        return Err(Error::invalid("from_local", problem));
    }
    if held.is_absent(mesh.coords()) {
        let nothing = if ndim == 0 { local.f_sum(local.f_kind()?)? } else { local.f_reshape(vec![0; ndim])? };
        return Ok((layout, nothing));
    }
    let rebalance = |local: Tensor, &(axis, dim): &(usize, usize)| {
        let size =
            |member| layout.local_shape(&[&mesh.coords()[..axis], &[member], &mesh.coords()[axis + 1..]].concat())[dim];
        let wanted: Vec<i64> = (0..mesh.sizes()[axis]).map(size).collect();
        if wanted == sizes[dim] {
            Ok(local)
        } else {
            resplit(&local, mesh, axis, dim as i64, [sizes[dim].clone(), wanted])
        }
    };
    let local = free.iter().try_fold(local.shallow_clone(), rebalance)?;
    Ok((layout, local))
}

/// This rank's part when the members of an axis, which hold `before` indices of `dim` in turn, hold `after`.
fn resplit(local: &Tensor, mesh: &Mesh, axis: usize, dim: i64, [before, after]: [Vec<i64>; 2]) -> Result<Tensor> {
    let (me, rows) = (mesh.coords()[axis], local.f_detach()?.f_movedim(dim, 0)?);
    let mut shape = rows.size();
    let row: i64 = shape[1..].iter().product();
    let overlaps = |mine: &[i64], theirs: &[i64]| {
        let start: i64 = mine[..me].iter().sum();
        let overlap = |end: &mut i64, size: &i64| {
            *end += size;
            Some((((*end).min(start + mine[me]) - (*end - size).max(start)).max(0) * row) as usize)
        };
        theirs.iter().scan(0, overlap).collect::<Vec<usize>>()
    };
    shape[0] = after[me];
    let moved = mesh.group(axis).all_to_all(
        &Label::unchecked("from_local"),
        &rows,
        &overlaps(&before, &after),
        &overlaps(&after, &before),
    )?;
    let (moved, mesh) = (moved.f_view(&shape[..])?.f_movedim(0, dim)?.f_data()?, mesh.clone());
    attach(moved, &[local], &[], move |grad, _, _| {
        Ok(vec![Some(resplit(grad, &mesh, axis, dim, [after.clone(), before.clone()])?)])
    })
}
