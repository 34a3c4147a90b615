//! The forward and backward pass over some rows of this rank's logits, with the one collective between them.

use parking_lot::Mutex;
use tch::{Kind, Tensor};

use super::loss_context::LossContext;
use super::rows::{self, Exponentials};
use super::targets::{Target, Targets, pick};
use crate::Result;

/// Per row, `softmax(x) = share * exp(x - max)` on this rank's classes.
pub(super) struct Softmax {
    pub max: Tensor,
    pub share: Tensor,
}

/// The row statistics of all ranks that hold classes of the same rows. The first are those of [`rows::statistics`].
pub(super) struct MergedStatistics {
    pub softmax: Softmax,
    /// The statistics of each rank and row.
    all: Tensor,
    /// Per rank and row, how far the rank's maximum is below the row's.
    below_max: Tensor,
    /// Per row, `sum(exp(x - max))` over all classes.
    sum: Tensor,
}

impl MergedStatistics {
    pub(super) fn of(ctx: &LossContext, own: &Tensor) -> Result<Self> {
        let (all, max) = (ctx.gather_classes(own)?, own.f_select(-1, 0)?);
        let (maxima, sums) = (all.f_select(-1, 0)?, all.f_select(-1, 1)?);
        let top = maxima.f_amax(0, false)?;
        let below_max = top.f_sub(&maxima)?;
        let sum = over_ranks(&sums.f_mul(&below_max.f_neg()?.f_exp()?)?)?;
        let share = max.f_sub(&top)?.f_exp()?.f_div(&sum)?;
        Ok(Self { softmax: Softmax { max, share }, all, below_max, sum })
    }

    /// Per row, `logsumexp(x)` as two terms: the largest logit and the rest. Adding them here would lose digits.
    pub(super) fn log_sum_exp(&self) -> Result<[Tensor; 2]> {
        Ok([self.all.f_select(-1, 0)?.f_amax(0, false)?, self.sum.f_log()?])
    }
}

fn over_ranks(values: &Tensor) -> Result<Tensor> {
    Ok(values.f_sum_dim_intlist(0, false, None)?)
}

/// The forward pass's results, in f64 per row. Besides the operands, backward keeps only these.
pub(super) struct RowLosses {
    pub merged: MergedStatistics,
    pub loss: Tensor,
    /// What the row adds to the divisor of a mean.
    pub weight: Tensor,
    /// `sum(q)` over all classes.
    mass: Tensor,
    /// The target's position among this rank's classes, or -1.
    column: Tensor,
    /// The target's one-hot part of `q`.
    hot: Tensor,
    /// Of all logits, on a GPU. The first backward pass frees them.
    exponentials: Mutex<Option<Exponentials>>,
}

impl RowLosses {
    /// `logits` has this rank's classes last.
    pub(super) fn of(logits: &Tensor, targets: &Targets) -> Result<Self> {
        let dense_q = targets.dense_q(logits)?;
        let (found, exponentials) = rows::statistics(logits, dense_q.as_ref())?;
        let (max, sum, mut gap) = (found.f_select(-1, 0)?, found.f_select(-1, 1)?, found.f_select(-1, 2)?);
        let (column, weight) = match &targets.target {
            Target::Index { column, .. } => (column.shallow_clone(), targets.weight_at(column)?),
            Target::Probabilities(_) => (max.f_full_like(-1)?, max.f_zeros_like()?),
        };
        let hot = weight.f_mul_scalar(1.0 - targets.smoothing)?;
        if let Target::Index { column, .. } = &targets.target {
            gap = gap.f_addcmul(&hot, &max.f_sub(&pick(logits, column)?)?.f_masked_fill(&column.f_lt(0)?, 0)?)?;
        }
        let mass = match dense_q {
            Some(dense_q) => hot.f_add(&dense_q.f_sum_dim_intlist(-1, false, None)?.f_to_kind(Kind::Double)?)?,
            None => hot.shallow_clone(),
        };
        let merged = MergedStatistics::of(&targets.ctx, &Tensor::f_stack(&[max, sum, gap, mass, weight], -1)?)?;

        let of_ranks = |index| merged.all.f_select(-1, index);
        let mass = over_ranks(&of_ranks(3)?)?;
        let loss = over_ranks(&of_ranks(2)?.f_addcmul(&of_ranks(3)?, &merged.below_max)?)?;
        let loss = targets.mask(&loss.f_addcmul(&mass, &merged.sum.f_log()?)?)?;
        let weight = match targets.target {
            Target::Index { .. } => over_ranks(&of_ranks(4)?)?,
            Target::Probabilities(_) => loss.f_ones_like()?,
        };
        Ok(Self { merged, loss, weight, mass, column, hot, exponentials: exponentials.into() })
    }

    /// Writes the logits' gradient to `out`, which is contiguous and may be `logits`.
    pub(super) fn gradient(&self, logits: &Tensor, targets: &Targets, upstream: &Tensor, out: &Tensor) -> Result<()> {
        let Softmax { max, share } = &self.merged.softmax;
        let upstream = targets.mask(&upstream.f_expand_as(&self.mass)?)?;
        let scale = upstream.f_mul(&self.mass)?.f_mul(share)?;
        let terms = Tensor::f_stack(&[max, &scale, &upstream, &self.column.f_to_kind(Kind::Double)?, &self.hot], -1)?;
        rows::gradient(logits, self.exponentials.lock().take(), targets.dense_q(logits)?.as_ref(), &terms, out)
    }
}
