//! `cross_entropy_loss` as one differentiable function.

use tch::{Kind, Reduction, Tensor};

use super::fit::Fit;
use super::frame::Frame;
use super::rows::wide;
use super::targets::{LossOptions, Target, Targets};
use crate::Result;
use crate::ffi::autograd::grad_enabled;
use crate::scopes::Move;
use crate::tensor::attach;
use crate::trace::Label;

const OP: &str = "cross_entropy";

/// The loss of logits that have at least one dim and one class. Pending sums of the logits are done on a copy.
pub(super) fn cross_entropy(label: &Label, logits: &Tensor, target: &Tensor, options: &LossOptions) -> Result<Tensor> {
    let inputs: Vec<&Tensor> = [logits, target].into_iter().chain(&options.weight).collect();
    let frame = Frame::of(OP, label, logits, &inputs, Move::LossOperand)?;
    frame.admit(logits)?;
    let targets = Targets::new(frame, logits.f_kind()?, target, options)?;
    let local = targets.frame.take_rows(logits)?;
    let fit = Fit::of(&local, &targets)?;
    let (loss, divisor) = targets.reduce(&fit.loss, &fit.weight)?;
    attach(label, loss, &inputs, &[&[&local], &inputs[..]].concat(), move |label, grad, saved, needed| {
        let targets = targets.for_backward(label)?;
        let (local, inputs) = (&saved[0], &saved[1..]);
        let fast = needed[0] && !grad_enabled();
        let mut grads = by_ops(&targets, &divisor, grad, inputs, &[&[needed[0] && !fast], &needed[1..]].concat())?;
        if fast {
            let out = Tensor::f_empty(local.size(), (local.f_kind()?, local.device()))?;
            fit.gradient(local, &targets, &targets.upstream(grad, &divisor)?, &out)?;
            grads[0] = Some(targets.frame.put_rows(&out)?);
        }
        Ok(grads)
    })
}

/// The `needed` gradients of the logits, the target and the class weights, from ordinary ops on the global tensors.
///
/// It is slower than the kernel and can be differentiated again.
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
    let (frame, logits) = (&targets.frame, &inputs[0]);
    let (dim, kind) = (frame.dim as i64, wide(targets.kind));
    let log_p = logits.f_log_softmax(dim, kind)?;
    let mut upstream = grad.f_to_kind(kind)?;
    if targets.reduction == Reduction::Mean {
        // As a plain tensor it would count as replicated, and an absent rank has no divisor.
        upstream = upstream.f_div(&frame.put(&divisor.f_to_dtype(kind, false, true)?, &frame.whole(&[]))?)?;
    }
    let q = match &targets.target {
        Target::Index { column, counted, .. } => {
            upstream =
                upstream.f_where_scalarother(&frame.put(&counted.copy(), &frame.per_row())?, 0)?.f_unsqueeze(dim)?;
            let classes = frame.logits.local_shape(frame.coords())[frame.dim];
            let classes = Tensor::f_arange(classes, (Kind::Int64, column.device()))?;
            let hot = targets.weight_at(column)?.f_mul_scalar(1.0 - targets.smoothing)?.f_to_kind(kind)?;
            let mut q = hot.f_unsqueeze(-1)?.f_mul(&column.f_unsqueeze(-1)?.f_eq_tensor(&classes)?)?;
            if let Some(spread) = targets.spread(&q)? {
                q = q.f_add_(&spread)?;
            }
            frame.put_rows(&q)?
        }
        Target::Probabilities(_) => {
            if targets.reduction == Reduction::None {
                upstream = upstream.f_unsqueeze(dim)?;
            }
            let mut along = vec![1; logits.dim()];
            along[frame.dim] = frame.classes();
            let weight = inputs.get(2).map(|weight| weight.f_to_kind(kind)?.f_reshape(&along)).transpose()?;
            let weighted = |values: &Tensor| weight.as_ref().map_or(Ok(values.shallow_clone()), |it| values.f_mul(it));
            let kept = 1.0 - targets.smoothing;
            let smooth = || {
                inputs[1].f_to_kind(kind)?.f_mul_scalar(kept)?.f_add_scalar(targets.smoothing / along[frame.dim] as f64)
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
    let slope = log_p.f_exp()?.f_mul(&q.f_sum_dim_intlist(dim, true, None)?)?.f_sub(&q)?;
    grads[0] = Some(slope.f_mul(&upstream)?.f_to_kind(logits.f_kind()?)?);
    Ok(grads)
}
