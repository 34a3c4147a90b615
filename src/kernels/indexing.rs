//! Ops whose indices or masks are global positions.

use tch::{Kind, Tensor};

use super::Site;
use crate::ffi::{Type, Value};
use crate::layout::{Ranges, count};
use crate::rules::place_of_indices;
use crate::tensor::movement::index_tensor;
use crate::{Error, Result};

/// Where global indices lie among those `owned`, and which are `foreign`; the position of those means nothing.
pub(super) struct Located {
    pub position: Tensor,
    pub foreign: Tensor,
}

pub(super) fn locate(index: &Tensor, owned: &Ranges) -> Result<Located> {
    let index = index.f_to_kind(Kind::Int64)?;
    if owned.len() <= 1 {
        let position = index.f_sub_scalar(owned.first().map_or(0, |run| run.start))?;
        return Ok(Located { foreign: position.f_lt(0)?.f_logical_or(&position.f_ge(count(owned))?)?, position });
    }
    let held = index_tensor(owned, &index)?;
    let position = index.f_contiguous()?.f_bucketize(&held, false, false)?.f_clamp_max(count(owned) - 1)?;
    Ok(Located { foreign: held.f_take(&position)?.f_ne_tensor(&index)?, position })
}

/// Whether the op takes a list with an index or none for each leading dim, as `x[i, :, j]` does.
pub(super) fn is_advanced(site: &Site) -> bool {
    site.op.arguments[1].ty == Type::Tensor && site.op.arguments[1].spelling.contains('[')
}

/// Locates the op's index along `dim` of the first operand. The local op could not see that one is out of range.
fn locate_checked(site: &Site, index: &Tensor, dim: usize) -> Result<Located> {
    let size = site.layout().shape[dim];
    let least = if site.op.name.starts_with("index_fill") || is_advanced(site) { -size } else { 0 };
    if index.numel() > 0 {
        let ends = [index.f_min()?.f_int64_value(&[])?, index.f_max()?.f_int64_value(&[])?];
        if let Some(bad) = ends.iter().find(|end| !(least..size).contains(end)) {
            return Err(Error::invalid(
                &site.op.name,
                format!("index {bad} is out of range for dim {dim} of size {size}"),
            ));
        }
    }
    locate(&index.f_remainder(size.max(1))?, &site.owned(dim))
}

pub(super) fn lookup(site: &mut Site) -> Result<Tensor> {
    let (name, dim) = if site.op.name == "embedding" { ("indices", 0) } else { ("index", site.dims()[0] as usize) };
    let Located { position, foreign } = locate_checked(site, &site.tensor(name)?, dim)?;
    if site.first().numel() == 0 {
        return site.filled(0.0);
    }
    site.set(name, position.f_masked_fill(&foreign, 0)?);
    let mut result = site.call_one()?;
    let foreign = match site.op.name.as_str() {
        "embedding" => foreign.f_unsqueeze(-1)?,
        "index_select" => {
            foreign.f_reshape([vec![foreign.numel() as i64], vec![1; result.dim() - dim - 1]].concat())?
        }
        _ => foreign,
    };
    Ok(result.f_masked_fill_(&foreign, 0)?)
}

pub(super) fn place(site: &mut Site) -> Result<Tensor> {
    let (x, dim) = (site.first(), site.dims()[0]);
    let Located { position, foreign } = locate_checked(site, &site.tensor("index")?, dim as usize)?;
    if site.op.name.starts_with("scatter") {
        // Its index cannot be thinned out, so the writes that belong to other ranks land in a spare slice.
        let mut spare = x.size();
        let size = std::mem::replace(&mut spare[dim as usize], 1);
        site.set("self", Tensor::f_cat(&[&x, &x.f_new_zeros(spare, (x.f_kind()?, x.device()))?], dim)?);
        site.set("index", position.f_masked_fill(&foreign, size)?);
        return Ok(site.call_one()?.f_narrow(dim, 0, size)?);
    }
    let mine = foreign.f_flatten(0, -1)?.f_logical_not()?.f_nonzero()?.f_squeeze_dim(1)?;
    site.set("index", position.f_take(&mine)?);
    if let Some(source) = site.optional("source") {
        site.set("source", source.f_atleast_1d()?.f_index_select(dim, &mine)?);
    }
    site.call_one()
}

/// The indexed dims, the local positions along each (0 where foreign), and which elements of the indices are foreign.
fn locate_advanced(site: &Site) -> Result<(Vec<usize>, Vec<Option<Tensor>>, Tensor)> {
    let (mut dims, mut positions) = (vec![], vec![]);
    let mut any_foreign = Tensor::f_zeros([0i64; 0], (Kind::Bool, site.first().device()))?;
    for (dim, index) in site.arguments[1].items().iter().map(Value::to_tensor).enumerate() {
        positions.push(None);
        if let Some(index) = index {
            let Located { position, foreign } = locate_checked(site, &index.f_to_device(any_foreign.device())?, dim)?;
            (positions[dim], any_foreign) =
                (Some(position.f_masked_fill(&foreign, 0)?), any_foreign.f_logical_or(&foreign)?);
            dims.push(dim);
        }
    }
    Ok((dims, positions, any_foreign))
}

pub(super) fn lookup_advanced(site: &Site) -> Result<Tensor> {
    let (x, (dims, positions, foreign)) = (site.first(), locate_advanced(site)?);
    if x.numel() == 0 {
        return site.filled(0.0);
    }
    let mut result = x.f_index(&positions)?;
    let at = place_of_indices(&dims);
    let shape = [foreign.size(), vec![1; result.dim() - at - foreign.dim()]].concat();
    Ok(result.f_masked_fill_(&foreign.f_reshape(shape)?, 0)?)
}

pub(super) fn place_advanced(site: &Site) -> Result<Tensor> {
    let (mut x, (dims, positions, foreign)) = (site.first(), locate_advanced(site)?);
    if x.numel() == 0 {
        return Ok(x.copy());
    }
    let (mine, at) = (foreign.f_logical_not()?, place_of_indices(&dims));
    let positions = positions.iter().map(|it| it.as_ref().map(|it| it.f_masked_select(&mine)).transpose());
    let positions = positions.collect::<Result<Vec<_>, _>>()?;
    let mut shape: Vec<i64> = (0..).zip(x.size()).filter(|(dim, _)| !dims.contains(dim)).map(|(_, it)| it).collect();
    shape.splice(at..at, mine.size());
    let values = site.tensor("values")?.f_to_device(x.device())?.f_expand(shape, false)?;
    // A mask needs a dim.
    let values =
        values.f_unsqueeze(at as i64)?.f_index(&[vec![None; at], vec![Some(&mine.f_unsqueeze(0)?)]].concat())?;
    let accumulate = site.int("accumulate") == Some(1);
    Ok(match site.op.arguments[0].written {
        true => x.f_index_put_(&positions, &values, accumulate)?,
        false => x.f_index_put(&positions, &values, accumulate)?,
    })
}

pub(super) fn triangle(site: &Site) -> Result<Tensor> {
    let x = site.first();
    let (rows, columns) = (index_tensor(&site.owned(x.dim() - 2), &x)?, index_tensor(&site.owned(x.dim() - 1), &x)?);
    let diagonal = rows.f_unsqueeze(1)?.f_add_scalar(site.int("diagonal").unwrap_or(0).min(i64::MAX / 2))?;
    let lower = site.op.name.starts_with("tril");
    let outside = if lower { columns.f_gt_tensor(&diagonal)? } else { columns.f_lt_tensor(&diagonal)? };
    Ok(x.f_masked_fill(&outside, 0)?)
}
