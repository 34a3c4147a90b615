//! `multinomial` in ops that draw by global position, and that gather neither the rows nor the classes.

use tch::{Kind, Tensor};

use crate::ffi::{Op, Value, Values, is_fake_mode};
use crate::ops::entry::{one, tensors};
use crate::ops::locate::{assert_on_device, is_checked_on_device};
use crate::tensor::convert::required;
use crate::{Error, Result};

const PROBLEM: &str = "each row of probabilities needs a positive sum, and no inf, NaN or negative element";

/// A call with invalid shapes or options is left to libtorch, which raises its own error.
pub(super) fn multinomial(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let ([weights], count, replaces) =
        (tensors(arguments), arguments[1].int().unwrap_or(0), arguments[2].int() == Some(1));
    let ([classes @ (1..)] | [_, classes @ (1..)]) = weights.size()[..] else { return Ok(None) };
    if !weights.f_is_floating_point()? || count < 1 || count > classes && !replaces {
        return Ok(None);
    }
    // An invalid element becomes NaN, which the reductions that the draw needs anyway pass on.
    let is_valid = weights.f_ge(0)?.f_logical_and(&weights.f_lt(f64::INFINITY)?)?;
    let weights = weights.f_to_kind(Kind::Double)?.f_where_scalarother(&is_valid, f64::NAN)?;
    let (drawn, positive) =
        if replaces && count > 1 { with_replacement(&weights, count)? } else { without_replacement(&weights, count)? };

    let holds = positive.f_gt(0)?;
    let sharded = required(&holds, &op.name)?;
    if is_checked_on_device(&holds, Some(sharded.mesh())) {
        assert_on_device(&sharded.local(&op.name)?, &op.name, PROBLEM)?;
    } else if holds.f_all()?.f_int64_value(&[])? == 0 && !is_fake_mode() {
        return Err(Error::invalid(&op.name, PROBLEM));
    }
    one(drawn.f_contiguous()?)
}

/// The Gumbel trick: the classes with the greatest `weight / noise`, for exponential noise. Also gives a number for each row
/// that is positive if the row is valid.
fn without_replacement(weights: &Tensor, count: i64) -> Result<(Tensor, Tensor)> {
    let noise = weights.f_empty_like()?.f_exponential_(1.0)?;
    // Classes of weight 0 come last. Ties among them would be broken differently on each mesh.
    let scores = noise.f_neg()?.f_where_self(&weights.f_eq(0)?, &weights.f_div(&noise)?)?;
    let (scores, drawn) = scores.f_topk(count, -1, true, true)?;
    Ok((drawn, scores.f_narrow(-1, 0, 1)?))
}

/// As [`without_replacement`], by the inverse of the cumulative distribution.
fn with_replacement(weights: &Tensor, count: i64) -> Result<(Tensor, Tensor)> {
    let cumulative = weights.f_cumsum(-1, None)?.f_contiguous()?;
    let totals = cumulative.f_amax(-1, true)?;
    let mut shape = totals.size();
    shape[totals.dim() - 1] = count;
    let points = totals.f_new_empty(shape, (Kind::Double, totals.device()))?.f_uniform_(0.0, 1.0)?.f_mul(&totals)?;
    Ok((points.f_searchsorted(&cumulative, false, true, "right", None::<Tensor>)?, totals))
}
