//! The two passes over a rank's logits, on any device. Classes are the last dim.

use tch::{Kind, Tensor};

use super::cpu;
use crate::Result;
use crate::ffi::devices::is_narrow;

/// The dtype in which sums over logits of `kind` are accumulated.
pub(super) fn wide(kind: Kind) -> Kind {
    if kind == Kind::Double { Kind::Double } else { Kind::Float }
}

/// Up to here, f16 holds every bf16 logit that counts for a row's softmax.
const LARGEST_IN_F16: f64 = 16384.0;

/// `exp(x - max)`, as `values` times a `factor` per row. libtorch's ops must write it out for its sum, so the gradient reuses it.
pub(super) struct Exponentials {
    values: Tensor,
    factor: Tensor,
}

/// Per row, in f64 along a last dim: `max`, `sum(exp(x - max))` and `sum(q * (max - x))`.
///
/// `q` has the [`wide`] type and broadcasts. `max` is at least the lowest finite number, so a row that is empty or
/// all `-inf` has a sum of zero and drops out when shards are merged.
pub(super) fn statistics(logits: &Tensor, q: Option<&Tensor>) -> Result<(Tensor, Option<Exponentials>)> {
    if cpu::supports(logits) { Ok((cpu::statistics(logits, q)?, None)) } else { portable_statistics(logits, q) }
}

/// Writes `scale * exp(x - max) - upstream * (q + hot * [class == column])` to `out`, which is contiguous and may be
/// `logits` itself.
///
/// `terms` holds `max`, `scale`, `upstream`, `column` and `hot` per row, in f64 along a last dim.
pub(super) fn gradient(
    logits: &Tensor,
    known: Option<Exponentials>,
    q: Option<&Tensor>,
    terms: &Tensor,
    out: &Tensor,
) -> Result<()> {
    match cpu::supports(logits) {
        true => cpu::gradient(logits, q, terms, out),
        false => portable_gradient(logits, known, q, terms, out),
    }
}

fn portable_statistics(logits: &Tensor, q: Option<&Tensor>) -> Result<(Tensor, Option<Exponentials>)> {
    if q.is_none() && is_narrow(logits.kind()) && logits.numel() > 0 {
        return statistics_by_softmax(logits);
    }
    let kind = wide(logits.kind());
    let lowest = if kind == Kind::Double { f64::MIN } else { f32::MIN.into() };
    let max = match logits.size().last() {
        Some(0) => logits.f_sum_dim_intlist(-1, true, kind)?.f_add_scalar(lowest)?,
        _ => logits.f_amax(-1, true)?.f_to_kind(kind)?.f_clamp_min(lowest)?,
    };
    let mut below = logits.f_sub(&max)?;
    let gap = match q {
        Some(q) => below.f_mul(q)?.f_sum_dim_intlist(-1, true, kind)?.f_neg()?,
        None => max.f_zeros_like()?,
    };
    let exponentials = Exponentials { values: below.f_exp_()?, factor: max.f_ones_like()? };
    let sum = exponentials.values.f_sum_dim_intlist(-1, true, kind)?;
    Ok((Tensor::f_cat(&[max, sum, gap], -1)?.f_to_kind(Kind::Double)?, Some(exponentials)))
}

/// For 16-bit logits. CUDA has one kernel from f16 logits to their softmax in f32, whose largest value is 1 over the row's sum.
///
/// A logit's bytes are 2 for the maximum, 4 for the copy in f16, 6 for the softmax, and later 6 for the gradient. A softmax in
/// bf16 would save some, and leave the loss wrong in its third digit.
fn statistics_by_softmax(logits: &Tensor) -> Result<(Tensor, Option<Exponentials>)> {
    let (max, at_max) = logits.f_max_dim(-1, true)?;
    let max = max.f_to_kind(Kind::Float)?;
    let is_empty = max.f_isneginf()?;
    // Logits near a large maximum have its exponent, so their distance from it is exact.
    let shift = max.f_masked_fill(&max.f_abs()?.f_le(LARGEST_IN_F16)?.f_logical_or(&is_empty)?, 0)?;
    let mut in_f16 = logits.f_sub_out(&Tensor::f_empty(logits.size(), (Kind::Half, logits.device()))?, &shift)?;
    // The softmax of a row that is all `-inf` would be NaN.
    let largest = in_f16.f_gather(-1, &at_max, false)?.f_masked_fill(&is_empty, 0)?;
    let values = in_f16.f_scatter_(-1, &at_max, &largest)?.f_softmax(-1, Kind::Float)?;
    let sum = values.f_gather(-1, &at_max, false)?.f_reciprocal()?.f_masked_fill(&is_empty, 0)?;
    let numbers = Tensor::f_cat(&[&max.f_clamp_min(f64::from(f32::MIN))?, &sum, &sum.f_zeros_like()?], -1)?;
    Ok((numbers.f_to_kind(Kind::Double)?, Some(Exponentials { values, factor: sum })))
}

fn portable_gradient(
    logits: &Tensor,
    known: Option<Exponentials>,
    q: Option<&Tensor>,
    terms: &Tensor,
    out: &Tensor,
) -> Result<()> {
    if out.numel() == 0 {
        return Ok(());
    }
    let kind = wide(logits.kind());
    let term = |index| terms.f_narrow(-1, index, 1)?.f_to_kind(kind);
    let (mut values, scale) = match known {
        Some(Exponentials { values, factor }) => (values, term(1)?.f_mul(&factor)?),
        None => (logits.f_sub(&term(0)?)?.f_exp_()?, term(1)?),
    };
    let minus_upstream = term(2)?.f_neg()?;
    let column = terms.f_narrow(-1, 3, 1)?.f_to_kind(Kind::Int64)?;
    let (hot, column) = (minus_upstream.f_mul(&term(4)?)?.f_masked_fill(&column.f_lt(0)?, 0)?, column.f_clamp_min(0)?);
    if let Some(q) = q {
        values = values.f_mul_(&scale)?.f_addcmul_(q, &minus_upstream)?.f_scatter_add_(-1, &column, &hot)?;
        return Ok(out.shallow_clone().f_copy_(&values)?);
    }
    let at_column = values.f_gather(-1, &column, false)?.f_mul(&scale)?.f_add(&hot)?.f_to_kind(out.kind())?;
    Ok(values.f_mul_out(out, &scale)?.f_scatter_(-1, &column, &at_column).map(drop)?)
}

#[cfg(test)]
mod tests {
    use tch::Device::Cpu;

    use super::*;

    const KINDS: [Kind; 4] = [Kind::Float, Kind::Double, Kind::BFloat16, Kind::Half];
    type Statistics = fn(&Tensor, Option<&Tensor>) -> Result<(Tensor, Option<Exponentials>)>;
    type Gradient = fn(&Tensor, Option<Exponentials>, Option<&Tensor>, &Tensor, &Tensor) -> Result<()>;
    const PATHS: [(Statistics, Gradient); 2] = [
        (|x, q| Ok((cpu::statistics(x, q)?, None)), |x, _, q, terms, out| cpu::gradient(x, q, terms, out)),
        (portable_statistics, portable_gradient),
    ];

    fn noise(shape: &[i64]) -> Tensor {
        Tensor::arange(shape.iter().product::<i64>(), (Kind::Double, Cpu)).square().sin().view(shape)
    }

    /// Checks both paths against libtorch's loss with `q` plus one on the last class as its probability target.
    fn check(logits: &Tensor, q: Option<&Tensor>) {
        let (kind, last) = (logits.kind(), logits.size()[logits.dim() - 1] - 1);
        let exact = logits.to_kind(Kind::Double).detach().set_requires_grad(true);
        let log_p = exact.log_softmax(-1, None);
        let spread = q.map_or(Tensor::from(0.0), |q| (&log_p * q).sum_dim_intlist(-1, false, None));
        let expected = -(log_p.select(-1, last) + spread);
        (expected.sum(None) * 0.5f64).backward();
        let q = q.map(|q| q.to_kind(wide(kind)));
        let mass = q.as_ref().map_or(Tensor::from(0.0), |q| q.sum_dim_intlist(-1, false, Kind::Double)) + 1.0;
        let (summed, rounded) = match kind {
            Kind::Double => (1e-13, 1e-13),
            Kind::Float => (2e-6, 2e-6),
            Kind::Half => (2e-6, 5e-4),
            _ => (2e-6, 4e-3),
        };
        for (statistics, gradient) in PATHS {
            let (numbers, exponentials) = statistics(logits, q.as_ref()).unwrap();
            let [max, sum, gap] = numbers.unbind(-1).try_into().unwrap();
            let loss = gap + (&max - logits.select(-1, last)) + &mass * sum.log();
            assert!(loss.allclose(&expected, summed, summed, true), "{logits:?}: {loss} for {expected}");
            let one = max.ones_like();
            let terms = Tensor::stack(&[max, &mass * 0.5 / sum, &one * 0.5, &one * last, one], -1);
            let (out, own) = (Tensor::empty(logits.size(), (kind, Cpu)), logits.contiguous().copy());
            gradient(logits, exponentials, q.as_ref(), &terms, &out).unwrap();
            gradient(&own, None, q.as_ref(), &terms, &own).unwrap();
            for out in [out, own] {
                assert!(out.to_kind(Kind::Double).allclose(&exact.grad(), rounded, summed / 10.0, true), "{logits:?}");
            }
        }
    }

    fn check_every_kind_and_target(logits: &Tensor) {
        let shape = logits.size();
        let classes = shape[shape.len() - 1];
        for kind in KINDS {
            for q in [None, Some(noise(&[classes]).abs() / classes), Some(noise(&shape).abs() / classes)] {
                check(&logits.to_kind(kind), q.map(|q| q.to_kind(Kind::Float).to_kind(Kind::Double)).as_ref());
            }
        }
    }

    #[test]
    fn rows_of_any_length_give_libtorchs_loss_and_gradient() {
        for classes in [1, 3, 8, 31, 32, 77, 1024, 1025, 3333] {
            check_every_kind_and_target(&(noise(&[3, classes]) * 9.0));
        }
    }

    #[test]
    fn a_rising_maximum_and_a_far_offset_lose_no_precision() {
        let ramp = Tensor::arange(5000, (Kind::Double, Cpu));
        check_every_kind_and_target(&Tensor::stack(&[&ramp / 100.0, &ramp / -4.0, noise(&[5000]) + 3e4], 0));
    }

    #[test]
    fn infinities_and_nan_come_out_as_in_libtorch() {
        for special in [f64::NEG_INFINITY, f64::INFINITY, f64::NAN] {
            let logits = noise(&[5, 2085]);
            for (row, start, length) in [(0, 0, 1), (1, 0, 1500), (2, 2083, 1), (3, 0, 2085), (4, 1030, 1055)] {
                let _ = logits.get(row).narrow(0, start, length).fill_(special);
            }
            check_every_kind_and_target(&logits);
        }
    }

    #[test]
    fn strided_rows_are_read_in_place() {
        let logits = noise(&[3, 4, 50]);
        for view in [logits.narrow(1, 1, 2), logits.transpose(0, 1), logits.transpose(1, 2), logits.get(0).get(1)] {
            check(&view, None);
        }
    }

    #[test]
    fn an_empty_shard_adds_nothing_to_the_sum() {
        for (statistics, _) in PATHS {
            let found = statistics(&noise(&[2, 0]), None).unwrap().0;
            assert_eq!(Vec::<f64>::try_from(found.get(1)).unwrap(), [f64::MIN, 0.0, 0.0]);
        }
    }
}
