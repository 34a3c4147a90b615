//! Softmax and batch norm across shards. Ranks exchange a few statistics per row or channel.

use tch::{Kind, Tensor};

use super::{Site, identity, widened};
use crate::{Reduce, Result};

pub(super) fn softmax(site: &Site) -> Result<Tensor> {
    let (x, dims) = (site.first().f_to_kind(site.kind)?, site.dims());
    let x = widened(&x)?;
    let peak = if x.numel() == 0 {
        identity(Reduce::Max, &x.f_sum_dim_intlist(&dims[..], true, None)?.size(), x.f_kind()?, x.device())?
    } else {
        x.f_amax(&dims[..], true)?
    };
    // A shard that is all -inf must add nothing, not NaN.
    let shift = peak.f_masked_fill(&peak.f_isneginf()?, 0.0)?;
    let sum = x.f_sub(&shift)?.f_exp_()?.f_sum_dim_intlist(&dims[..], true, None)?;
    let all = site.stack(&Tensor::f_stack(&[peak, sum], 0)?)?;
    let (peaks, sums) = (all.f_select(1, 0)?, all.f_select(1, 1)?);
    let peak = peaks.f_amax(0, false)?;
    let sum = peaks.f_sub(&peak)?.f_exp_()?.f_mul_(&sums)?.f_sum_dim_intlist(0, false, None)?;
    let mut shifted = x.f_sub(&peak)?;
    Ok(match site.op.name.as_str() {
        "_log_softmax" => shifted.f_sub_(&sum.f_log()?)?,
        "_safe_softmax" => shifted.f_exp_()?.f_div_(&sum)?.f_masked_fill_(&peak.f_isneginf()?, 0.0)?,
        _ => shifted.f_exp_()?.f_div_(&sum)?,
    })
}

pub(super) fn softmax_backward(site: &Site) -> Result<Tensor> {
    let (grad, output) = (widened(&site.first())?, widened(&site.tensor("output")?)?);
    let total = |terms: &Tensor| site.reduce(terms.f_sum_dim_intlist(&site.dims()[..], true, None)?, Reduce::Sum);
    Ok(if site.op.name.starts_with("_log") {
        output.f_exp()?.f_mul_(&total(&grad)?.f_neg_()?)?.f_add_(&grad)?
    } else {
        grad.f_sub(&total(&grad.f_mul(&output)?)?)?.f_mul_(&output)?
    })
}

/// The dims that batch norm reduces, and the shape that broadcasts one value per channel.
fn channels(x: &Tensor) -> (Vec<i64>, Vec<i64>) {
    let shape = x.size().iter().enumerate().map(|(dim, &size)| if dim == 1 { size } else { 1 }).collect();
    ((0..x.dim() as i64).filter(|&dim| dim != 1).collect(), shape)
}

/// Each channel's mean and variance over the whole batch, in f64.
fn moments(site: &Site, x: &Tensor, dims: &[i64]) -> Result<[Tensor; 2]> {
    let (channels, exact) = (x.size()[1], x.f_kind()? == Kind::Double);
    let zeros = || Tensor::f_zeros([channels], (Kind::Double, x.device()));
    let (variance, mean) = if x.numel() == 0 { (zeros()?, zeros()?) } else { x.f_var_mean_dim(dims, false, false)? };
    let share = x.numel() as f64 / (channels as f64 * site.count(dims)).max(1.0);
    let average = |terms: &Tensor| site.reduce(terms.f_mul_scalar(share)?, Reduce::Sum);
    // Moments about zero cancel. f64 has digits to spare for narrower input; its own needs the mean first.
    let origin = if exact { average(&mean)? } else { zeros()? };
    let (variance, shift) = (variance.f_to_kind(Kind::Double)?, mean.f_sub(&origin)?);
    let both = average(&Tensor::f_stack(&[&shift, &variance.f_addcmul(&shift, &shift)?], 0)?)?;
    let shift = both.f_get(0)?;
    Ok([origin.f_add(&shift)?, both.f_get(1)?.f_sub(&shift.f_square()?)?.f_clamp_min(0.0)?])
}

pub(super) fn batch_norm(site: &Site) -> Result<Vec<Tensor>> {
    let x = widened(&site.first())?;
    let (dims, shape) = channels(&x);
    let count = site.count(&dims);
    let [mean, variance] = moments(site, &x, &dims)?;
    for (name, value) in [("running_mean", &mean), ("running_var", &variance.f_mul_scalar(count / (count - 1.0))?)] {
        if let Some(mut running) = site.optional(name) {
            let _ = running.f_lerp_(&value.f_to_kind(running.f_kind()?)?, site.float("momentum").unwrap_or(0.0))?;
        }
    }
    let inverse = variance.f_add_scalar(site.float("eps").unwrap_or(0.0))?.f_rsqrt()?;
    let per_channel = |values: &Tensor| values.f_to_kind(x.f_kind()?)?.f_reshape(&shape[..]);
    let scale = site.optional("weight").map_or(Ok(inverse.shallow_clone()), |weight| inverse.f_mul(&weight))?;
    let mut y = x.f_sub(&per_channel(&mean)?)?.f_mul_(&per_channel(&scale)?)?;
    if let Some(bias) = site.optional("bias") {
        y = y.f_add_(&per_channel(&bias)?)?;
    }
    Ok(vec![y, mean, inverse])
}

pub(super) fn batch_norm_backward(site: &Site) -> Result<Vec<Tensor>> {
    let (grad, x) = (widened(&site.first())?, widened(&site.tensor("input")?)?);
    let (dims, shape) = channels(&x);
    let per_channel = |values: &Tensor| values.f_to_kind(x.f_kind()?)?.f_reshape(&shape[..]);
    let inverse = per_channel(&site.tensor("save_invstd")?)?;
    let normal = x.f_sub(&per_channel(&site.tensor("save_mean")?)?)?.f_mul_(&inverse)?;
    let sum = |terms: &Tensor| terms.f_sum_dim_intlist(&dims[..], false, None);
    let sums = site.reduce(Tensor::f_stack(&[sum(&grad.f_mul(&normal)?)?, sum(&grad)?], 0)?, Reduce::Sum)?;
    let (for_weight, for_bias) = (sums.f_get(0)?, sums.f_get(1)?);
    let mean = |sum: &Tensor| per_channel(sum)?.f_div_scalar(site.count(&dims));
    let scale =
        site.optional("weight").map_or(Ok(inverse.shallow_clone()), |weight| inverse.f_mul(&per_channel(&weight)?))?;
    let for_input = grad.f_sub(&mean(&for_bias)?)?.f_sub_(&normal.f_mul(&mean(&for_weight)?)?)?.f_mul_(&scale)?;
    Ok(vec![for_input, for_weight.copy(), for_bias.copy()])
}
