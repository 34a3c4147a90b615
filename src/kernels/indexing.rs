//! Ops whose indices or masks are global positions.

use tch::{Kind, Tensor};

use super::Site;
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

/// Locates the op's index along `dim` of the first operand. The local op could not see that one is out of range.
fn locate_checked(site: &Site, index: &Tensor, dim: usize) -> Result<Located> {
    let size = site.layout().shape[dim];
    let least = if site.op.name.starts_with("index_fill") { -size } else { 0 };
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

/// Writes that belong to other ranks land in one spare slice, which is then dropped.
pub(super) fn place(site: &mut Site) -> Result<Tensor> {
    let (x, dim) = (site.first(), site.dims()[0]);
    let Located { position, foreign } = locate_checked(site, &site.tensor("index")?, dim as usize)?;
    let mut spare = x.size();
    let size = std::mem::replace(&mut spare[dim as usize], 1);
    site.set("self", Tensor::f_cat(&[&x, &x.f_new_zeros(spare, (x.f_kind()?, x.device()))?], dim)?);
    site.set("index", position.f_masked_fill(&foreign, size)?);
    Ok(site.call_one()?.f_narrow(dim, 0, size)?)
}

pub(super) fn triangle(site: &Site) -> Result<Tensor> {
    let x = site.first();
    let (rows, columns) = (index_tensor(&site.owned(x.dim() - 2), &x)?, index_tensor(&site.owned(x.dim() - 1), &x)?);
    let above = columns.f_sub(&rows.f_unsqueeze(1)?)?;
    let diagonal = site.int("diagonal").unwrap_or(0);
    let outside = if site.op.name.starts_with("tril") { above.f_gt(diagonal)? } else { above.f_lt(diagonal)? };
    Ok(x.f_masked_fill(&outside, 0)?)
}
