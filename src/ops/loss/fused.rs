//! `cross_entropy_loss` as one differentiable function.

use tch::{Kind, Reduction, Tensor};

use super::loss_context::LossContext;
use super::row_losses::RowLosses;
use super::rows::wide;
use super::targets::{LossOptions, Target, Targets};
use crate::ffi::autograd::grad_enabled;
use crate::scopes::Move;
use crate::tensor::{Sharded, Staleness, Stamp, attach};
use crate::trace::Label;
use crate::{Error, Result};

const OP: &str = "cross_entropy";

/// The loss of logits that have at least one dim and one class. Partial logits are reduced in a copy.
pub(super) fn cross_entropy(label: &Label, logits: &Tensor, target: &Tensor, options: &LossOptions) -> Result<Tensor> {
    let inputs: Vec<&Tensor> = [logits, target].into_iter().chain(&options.weight).collect();
    let ctx = LossContext::of(OP, label, logits, &inputs, Move::LossOperand)?;
    ctx.check_scopes(logits)?;
    let targets = Targets::new(ctx, logits.f_kind()?, target, options)?;
    let local = targets.ctx.take_rows(logits)?;
    let row_losses = RowLosses::of(&local, &targets)?;
    let (loss, divisor) = targets.reduce(&row_losses.loss, &row_losses.weight)?;
    let stamp = Sharded::of(logits)?.map(|it| Stamp::of(&it.shard.memory));
    attach(label, loss, &inputs, &[&[&local], &inputs[..]].concat(), move |label, grad, saved, needed| {
        let targets = targets.for_backward(label)?;
        let (local, inputs) = (&saved[0], &saved[1..]);
        check_unwritten(stamp.as_ref(), &inputs[0])?;
        let fast = needed[0] && !grad_enabled();
        let mut grads = by_ops(&targets, &divisor, grad, inputs, &[&[needed[0] && !fast], &needed[1..]].concat())?;
        if fast {
            let out = Tensor::f_empty(local.size(), (local.f_kind()?, local.device()))?;
            row_losses.gradient(local, &targets, &targets.upstream(grad, &divisor)?, &out)?;
            grads[0] = Some(targets.ctx.put_rows(&out)?);
        }
        Ok(grads)
    })
}

/// One device's backward does not read the logits. This one does, and autograd does not notice a write through `data()`.
fn check_unwritten(stamp: Option<&Stamp>, logits: &Tensor) -> Result<()> {
    let (Some(stamp), Some(logits)) = (stamp, Sharded::of(logits)?) else { return Ok(()) };
    // Recomputed logits have other memory.
    if stamp.is_of(&logits.shard.memory) && stamp.staleness() == Staleness::Written {
        let reason = "its backward reads the logits again, and they have been overwritten";
        return Err(Error::refused(OP, reason, "Write to a copy() of the logits"));
    }
    Ok(())
}

/// The `needed` gradients of the logits, the target and the class weights, from ordinary ops on the global tensors.
///
/// This is slower than the kernel, but can be differentiated again.
pub(super) fn by_ops(
    targets: &Targets,
    divisor: &Tensor,
    grad: &Tensor,
    inputs: &[Tensor],
    needed: &[bool],
) -> Result<Vec<Option<Tensor>>> {
    let mut grads: Vec<_> = inputs.iter().map(|_| None).collect();
    if !needed.contains(&true) {
        return Ok(grads);
    }
    let (ctx, logits) = (&targets.ctx, &inputs[0]);
    let (dim, kind) = (ctx.dim as i64, wide(targets.kind));
    let log_p = logits.f_log_softmax(dim, kind)?;
    let mut upstream = grad.f_to_kind(kind)?;
    if targets.reduction == Reduction::Mean {
        // The divisor is wrapped because a plain tensor would count as replicated, and an absent rank has no divisor.
        upstream = upstream.f_div(&ctx.put(&divisor.f_to_dtype(kind, false, true)?, &ctx.whole(&[]))?)?;
    }
    let q = match &targets.target {
        Target::Index { column, counted, .. } => {
            upstream = upstream.f_where_scalarother(&ctx.put(&counted.copy(), &ctx.per_row())?, 0)?.f_unsqueeze(dim)?;
            let classes = ctx.logits.local_shape(ctx.coords())[ctx.dim];
            let classes = Tensor::f_arange(classes, (Kind::Int64, column.device()))?;
            let hot = targets.weight_at(column)?.f_mul_scalar(1.0 - targets.smoothing)?.f_to_kind(kind)?;
            let mut q = hot.f_unsqueeze(-1)?.f_mul(&column.f_unsqueeze(-1)?.f_eq_tensor(&classes)?)?;
            if let Some(dense_q) = targets.dense_q(&q)? {
                q = q.f_add_(&dense_q)?;
            }
            ctx.put_rows(&q)?
        }
        Target::Probabilities(_) => {
            if targets.reduction == Reduction::None {
                upstream = upstream.f_unsqueeze(dim)?;
            }
            let mut along = vec![1; logits.dim()];
            along[ctx.dim] = ctx.classes();
            let weight = inputs.get(2).map(|weight| weight.f_to_kind(kind)?.f_reshape(&along)).transpose()?;
            let weighted = |values: &Tensor| weight.as_ref().map_or(Ok(values.shallow_clone()), |it| values.f_mul(it));
            let kept = 1.0 - targets.smoothing;
            let smooth = || {
                inputs[1].f_to_kind(kind)?.f_mul_scalar(kept)?.f_add_scalar(targets.smoothing / along[ctx.dim] as f64)
            };
            let of_q = || log_p.f_mul(&upstream.f_neg()?);
            if needed[1] {
                grads[1] = Some(weighted(&of_q()?.f_mul_scalar(kept)?)?);
            }
            if needed.get(2) == Some(&true) {
                grads[2] = Some(of_q()?.f_mul(&smooth()?)?.f_sum_to_size(&along)?.f_reshape([-1])?);
            }
            if !needed[0] {
                return Ok(grads);
            }
            weighted(&smooth()?)?
        }
    };
    let row_gradient = log_p.f_exp()?.f_mul(&q.f_sum_dim_intlist(dim, true, None)?)?.f_sub(&q)?;
    grads[0] = Some(row_gradient.f_mul(&upstream)?.f_to_kind(logits.f_kind()?)?);
    Ok(grads)
}
