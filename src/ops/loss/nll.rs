//! `nll_loss` on sharded input, and its join with `log_softmax` into the fused loss.
//!
//! Run one after the other, the two ops take a collective each. So `log_softmax` of class-sharded rows only copies the
//! logits and leaves the rest for when its result is read, and `nll_loss` runs the fused loss on that copy instead.
//! Likewise the gradient of `nll_loss` stays one number a row until it is read, and `log_softmax`'s backward takes it
//! in that form. All this happens below autograd, whose graph is the one that it has on one device.

use std::sync::Arc;

use parking_lot::Mutex;
use tch::{Kind, Reduction, Tensor};

use super::fit::{Fit, Merged, Softmax};
use super::frame::Frame;
use super::rows::{self, wide};
use super::targets::{LossOptions, Target, Targets, pick, width};
use crate::Result;
use crate::scopes::Move;
use crate::tensor::{Derived, Refill, Sharded};
use crate::trace::Label;

const OP: &str = "nll_loss";

/// A `log_softmax` whose memory still holds the logits.
struct Unnormalised {
    frame: Frame,
    /// Known once `nll_loss` has exchanged them.
    statistics: Mutex<Option<Merged>>,
}

impl Unnormalised {
    fn of<'a>(derived: &'a Derived, frame: &Frame) -> Option<&'a Self> {
        derived.refill::<Self>().filter(|it| is_alike(&it.frame, frame))
    }
}

impl Refill for Unnormalised {
    fn values(&self, local: &Tensor, _: Option<&Tensor>, label: &Label) -> Result<Option<Tensor>> {
        let (known, _guard) = (self.statistics.lock().take(), tch::no_grad_guard());
        let merged = match known {
            Some(merged) => merged,
            None => Merged::of(&Frame { label: label.clone(), ..self.frame.clone() }, &rows::statistics(local, None)?)?,
        };
        let kind = wide(local.f_kind()?);
        let mut values = local.f_to_kind(kind)?;
        for term in merged.log_sum_exp()? {
            values = values.f_sub_(&term.f_to_kind(kind)?.f_unsqueeze(-1)?)?;
        }
        local.shallow_clone().f_copy_(&values)?;
        Ok(None)
    }
}

/// A gradient of `nll_loss` that is not written out: per row, `-pull` at the target and zero elsewhere.
struct Spikes {
    frame: Frame,
    column_and_pull: Mutex<[Tensor; 2]>,
}

impl Refill for Spikes {
    fn values(&self, local: &Tensor, _: Option<&Tensor>, _: &Label) -> Result<Option<Tensor>> {
        let _guard = tch::no_grad_guard();
        let [column, pull] = &*self.column_and_pull.lock();
        let mut rows = local.f_movedim(self.frame.dim as i64, -1)?.f_zero_()?;
        if width(&rows) > 0 {
            let values = pull.f_neg()?.f_masked_fill(&column.f_lt(0)?, 0)?.f_to_kind(local.f_kind()?)?;
            let _ = rows.f_scatter_(-1, &column.f_clamp_min(0)?.f_unsqueeze(-1)?, &values.f_unsqueeze(-1)?)?;
        }
        Ok(None)
    }
}

/// Whether these are rows of logits, as `nll_loss` takes them, with split classes.
fn joins(frame: &Frame) -> bool {
    frame.logits.shape.len() == 2
        && frame.logits.largest_shard() > 0
        && frame.logits.axes_cutting(frame.dim).next().is_some()
}

/// The DTensor whose part is `local`, which `refill` completes in place when it is first read.
fn lazy(frame: &Frame, local: &Tensor, refill: impl Refill) -> Result<Tensor> {
    let tensor = frame.put(local, &frame.logits)?;
    match Sharded::of(&tensor)?.and_then(|sharded| sharded.shard.buffer).filter(|_| joins(frame)) {
        Some(buffer) => buffer.derive(Derived::new(refill)),
        None => drop(refill.values(local, None, &frame.label)?),
    }
    Ok(tensor)
}

/// If `tensor` is placed as the logits and is still [`lazy`]: how it is to be completed, and its local tensor as it is now.
fn unfilled(tensor: &Tensor, frame: &Frame) -> Result<Option<(Arc<Derived>, Tensor)>> {
    let Some(sharded) = Sharded::of(tensor)?.filter(|it| tensor.is_contiguous() && it.layout() == frame.logits) else {
        return Ok(None);
    };
    let derived = sharded.shard.buffer.as_ref().and_then(|buffer| buffer.derived());
    Ok(derived.map(|derived| (derived, sharded.shard.local().shallow_clone())))
}

fn is_alike(a: &Frame, b: &Frame) -> bool {
    a.logits == b.logits && a.mesh == b.mesh
}

/// `_log_softmax` over the classes with a result of `kind`, if `nll_loss` could join it.
pub(super) fn log_softmax(label: &Label, logits: &Tensor, kind: Kind) -> Result<Option<Tensor>> {
    let frame = Frame::of("log_softmax", label, logits, &[], Move::Allowed)?;
    let supported = matches!(logits.f_kind()?, Kind::Float | Kind::Double | Kind::BFloat16 | Kind::Half);
    if !(supported && joins(&frame)) {
        return Ok(None);
    }
    // The caller may overwrite the logits before it reads the result.
    let local = frame.take(logits, &frame.logits)?;
    let mut copy = Tensor::f_empty(local.size(), (kind, local.device()))?;
    copy.f_copy_(&local)?;
    lazy(&frame, &copy, Unnormalised { frame: frame.clone(), statistics: Mutex::default() }).map(Some)
}

/// `_log_softmax_backward_data` over the classes, if `grad` comes straight from `nll_loss`.
pub(super) fn log_softmax_backward(label: &Label, grad: &Tensor, output: &Tensor) -> Result<Option<Tensor>> {
    let frame = Frame::of("log_softmax", label, output, &[grad], Move::Allowed)?;
    let Some((lazy_grad, _)) = unfilled(grad, &frame)? else { return Ok(None) };
    let Some(spikes) = lazy_grad.refill::<Spikes>().filter(|it| is_alike(&it.frame, &frame)) else { return Ok(None) };
    let [column, pull] = &spikes.column_and_pull.lock().each_ref().map(Tensor::shallow_clone);
    let one = pull.f_ones_like()?;
    let of_logits = unfilled(output, &frame)?.and_then(|(derived, logits)| {
        let statistics = Unnormalised::of(&derived, &frame)?.statistics.lock();
        let Softmax { max, share } = &statistics.as_ref()?.softmax;
        Some((logits, max.shallow_clone(), share.shallow_clone()))
    });
    let (values, max, share) = match of_logits {
        Some(known) => known,
        None => (frame.take_rows(output)?, pull.f_zeros_like()?, one.shallow_clone()),
    };
    let terms = Tensor::f_stack(&[&max, &pull.f_mul(&share)?, pull, &column.f_to_kind(Kind::Double)?, &one], -1)?;
    let out = Tensor::f_empty(values.size(), (values.f_kind()?, values.device()))?;
    rows::gradient(&values, None, &terms, &out)?;
    frame.put_rows(&out).map(Some)
}

/// The labels in `frame`, and the target's column.
fn indices(frame: Frame, input: &Tensor, target: &Tensor, options: &LossOptions) -> Result<(Targets, Tensor)> {
    let targets = Targets::new(frame, input.f_kind()?, target, options)?;
    let Target::Index { column, .. } = &targets.target else {
        return Err(crate::Error::invalid(OP, "the target must hold class indices, not probabilities"));
    };
    let column = column.shallow_clone();
    Ok((targets, column))
}

/// `nll_loss_forward` and `nll_loss2d_forward`: the loss and the total weight.
pub(super) fn forward(label: &Label, input: &Tensor, target: &Tensor, options: &LossOptions) -> Result<[Tensor; 2]> {
    let others: Vec<&Tensor> = [target].into_iter().chain(&options.weight).collect();
    let (targets, column) = indices(Frame::of(OP, label, input, &others, Move::Operand)?, input, target, options)?;
    let frame = &targets.frame;
    let lazy_input = unfilled(input, frame)?;
    let unnormalised =
        lazy_input.as_ref().and_then(|(derived, logits)| Some((Unnormalised::of(derived, frame)?, logits)));
    let (losses, weights) = match unnormalised {
        Some((unnormalised, logits)) => {
            let Fit { merged, loss, weight, .. } = Fit::of(logits, &targets)?;
            *unnormalised.statistics.lock() = Some(merged);
            (loss, weight)
        }
        None => {
            let weights = targets.weight_at(&column)?;
            let terms =
                Tensor::f_stack(&[pick(&frame.take_rows(input)?, &column)?.f_mul(&weights)?.f_neg()?, weights], 0)?;
            frame.sum_over(true, &terms)?;
            (targets.mask(&terms.f_get(0)?)?, terms.f_get(1)?)
        }
    };
    let (loss, total) = targets.reduce(&losses, &weights)?;
    // libtorch leaves the total at zero for a batch that is not reduced.
    let total = if options.reduction == Reduction::None && input.dim() > 1 { total.f_zeros_like()? } else { total };
    Ok([loss, frame.put(&total.f_to_dtype(targets.kind, false, true)?, &frame.whole(&[]))?])
}

/// `nll_loss_backward` and `nll_loss2d_backward`.
pub(super) fn backward(
    label: &Label,
    grad: &Tensor,
    input: &Tensor,
    target: &Tensor,
    options: &LossOptions,
    total: &Tensor,
) -> Result<Tensor> {
    let others: Vec<&Tensor> = [target, grad, total].into_iter().chain(&options.weight).collect();
    let (targets, column) = indices(Frame::of(OP, label, input, &others, Move::Operand)?, input, target, options)?;
    let frame = &targets.frame;
    let total = frame.take(total, &frame.whole(&total.size()))?.f_to_kind(Kind::Double)?;
    let mut pull = targets.upstream(grad, &total)?.f_expand_as(&column)?;
    if options.weight.is_some() {
        // `log_softmax`'s backward needs the target's weight on every rank, not only on the one that has its class.
        let frame = if joins(frame) { frame.with_unsplit_classes() } else { frame.clone() };
        let (unsplit, column) = indices(frame, input, target, options)?;
        pull = pull.f_mul(&unsplit.weight_at(&column)?)?;
    }
    let local = Tensor::f_empty(&frame.logits.local_shape(frame.coords())[..], (input.f_kind()?, input.device()))?;
    lazy(frame, &local, Spikes { frame: frame.clone(), column_and_pull: Mutex::new([column, targets.mask(&pull)?]) })
}
