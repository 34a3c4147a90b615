//! Reductions whose ranks' results do not simply add up.

use tch::{Kind, Tensor};

use super::{Site, accumulator};
use crate::{Reduce, Result};

pub(super) fn mean(site: &Site) -> Result<Tensor> {
    let dims = site.dims();
    let sum = site.first().f_to_kind(site.kind)?.f_sum_dim_intlist(&dims[..], true, accumulator(site.kind))?;
    Ok(sum.f_div_scalar(site.count(&dims))?.f_reshape(&site.result_shape()[..])?)
}

/// The local mean, or its gradient, weighted by this rank's share of the elements.
pub(super) fn mean_loss(site: &Site) -> Result<Tensor> {
    let mut shares = vec![1.0; site.choice.inputs.iter().map(|layout| layout.shape.len()).max().unwrap_or(0)];
    // The operands broadcast, so a dim may be cut in some of them only. Some ops divide by the size of `self` alone.
    let counted = match site.op.name.as_str() {
        "binary_cross_entropy" => &site.choice.inputs[..1],
        name if name.ends_with("_backward") => &site.choice.inputs[1..2],
        _ => &site.choice.inputs[..],
    };
    for layout in counted {
        let sizes = layout.shape.iter().zip(layout.local_shape(site.mesh.coords()));
        for (share, (&global, local)) in shares.iter_mut().zip(sizes.rev()) {
            *share = f64::min(*share, local as f64 / global as f64);
        }
    }
    Ok(site.call_one()?.f_mul_scalar(shares.iter().product::<f64>())?)
}

/// A product of products is the product, and likewise for norms and logsumexp.
pub(super) fn twice(site: &Site) -> Result<Tensor> {
    let order = site.float("ord").or(site.float("p")).unwrap_or(2.0);
    let neutral = match site.op.name.as_str() {
        "prod" => 1.0,
        "logsumexp" => f64::NEG_INFINITY,
        _ if order < 0.0 => f64::INFINITY,
        _ => 0.0,
    };
    let all = site.stack(&if site.first().numel() == 0 { site.filled(neutral)? } else { site.call_one()? })?;
    Ok(match site.op.name.as_str() {
        "prod" => all.f_prod_dim_int(0, false, site.kind)?,
        "logsumexp" => all.f_logsumexp(0, false)?,
        _ if order == 0.0 => all.f_sum_dim_intlist(0, false, site.kind)?,
        _ => all.f_norm_scalaropt_dim(order, 0, false)?,
    })
}

/// The global mean first, because a sum of squares about zero cancels badly. As on one CPU, it works in f64.
pub(super) fn variance(site: &Site) -> Result<Vec<Tensor>> {
    let (x, dims) = (site.first(), site.dims());
    let (count, wide) = (site.count(&dims), if x.f_is_complex()? { Kind::ComplexDouble } else { Kind::Double });
    let total = |terms: &Tensor| site.reduce(terms.f_sum_dim_intlist(&dims[..], true, None)?, Reduce::Sum);
    let mut x = x.f_to_dtype(wide, false, true)?;
    let mean = total(&x)?.f_div_scalar(count)?;
    let mut distances = if wide == Kind::Double { x.f_sub_(&mean)? } else { x.f_sub_(&mean)?.f_abs()? };
    let squares = total(&distances.f_square_()?)?;
    let variance = squares.f_div_scalar((count - site.float("correction").unwrap_or(1.0)).max(0.0))?;
    let spread = if site.op.name.starts_with("std") { variance.f_sqrt()? } else { variance };
    [spread, mean].iter().map(|result| Ok(result.f_reshape(&site.result_shape()[..])?)).collect()
}

pub(super) fn histogram(site: &mut Site) -> Result<Tensor> {
    let x = site.first();
    if site.float("min") == site.float("max") && !site.layout().shape.contains(&0) {
        let ends = if x.numel() == 0 {
            Tensor::f_full([2], f64::NEG_INFINITY, (Kind::Double, x.device()))?
        } else {
            Tensor::f_stack(&[x.f_min()?.f_to_kind(Kind::Double)?.f_neg()?, x.f_max()?.f_to_kind(Kind::Double)?], 0)?
        };
        let ends = site.reduce(ends, Reduce::Max)?;
        site.set("min", -ends.f_double_value(&[0])?);
        site.set("max", ends.f_double_value(&[1])?);
        // Where all values are equal, the op widens the range about the local ones, which are those same values.
        if site.float("min") == site.float("max") && x.numel() == 0 {
            site.set("self", ends.f_get(1)?.f_to_kind(site.kind)?);
            return Ok(site.call_one()?.f_zeros_like()?);
        }
    }
    site.call_one()
}
