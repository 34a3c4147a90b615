//! Ops whose indices or masks are global positions.

use tch::{Kind, Tensor};

use super::Site;
use crate::ffi::{Type, Value};
use crate::layout::{Ranges, count};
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
    let size = x.size()[dim as usize];
    site.set("self", with_spare(&x, dim)?);
    site.set("index", position.f_masked_fill(&foreign, size)?);
    Ok(site.call_one()?.f_narrow(dim, 0, size)?)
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
    // The indices' dims take the place of the dims that they index if those are adjacent, and else come first.
    let at = if dims.windows(2).all(|pair| pair[1] == pair[0] + 1) { dims[0] } else { 0 };
    let shape = [foreign.size(), vec![1; result.dim() - at - foreign.dim()]].concat();
    Ok(result.f_masked_fill_(&foreign.f_reshape(shape)?, 0)?)
}

pub(super) fn place_advanced(site: &Site) -> Result<Tensor> {
    let (x, (dims, mut positions, foreign)) = (site.first(), locate_advanced(site)?);
    if x.numel() == 0 {
        return Ok(x.copy());
    }
    let (dim, size) = (dims[0], x.size()[dims[0]]);
    positions[dim] = positions[dim].as_ref().map(|position| position.f_masked_fill(&foreign, size)).transpose()?;
    let accumulate = site.int("accumulate") == Some(1);
    let written = with_spare(&x, dim as i64)?.f_index_put_(&positions, &site.tensor("values")?, accumulate)?;
    Ok(written.f_narrow(dim as i64, 0, size)?)
}

/// Writes that belong to other ranks land in one spare slice, which is then dropped.
fn with_spare(x: &Tensor, dim: i64) -> Result<Tensor> {
    let mut spare = x.size();
    spare[dim as usize] = 1;
    Ok(Tensor::f_cat(&[x, &x.f_new_zeros(spare, (x.f_kind()?, x.device()))?], dim)?)
}

pub(super) fn triangle(site: &Site) -> Result<Tensor> {
    let x = site.first();
    let (rows, columns) = (index_tensor(&site.owned(x.dim() - 2), &x)?, index_tensor(&site.owned(x.dim() - 1), &x)?);
    let above = columns.f_sub(&rows.f_unsqueeze(1)?)?;
    let diagonal = site.int("diagonal").unwrap_or(0);
    let outside = if site.op.name.starts_with("tril") { above.f_gt(diagonal)? } else { above.f_lt(diagonal)? };
    Ok(x.f_masked_fill(&outside, 0)?)
}
