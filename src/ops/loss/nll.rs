//! `nll_loss` on sharded input, and its fusion with `log_softmax`.
//!
//! Run one after the other, the two ops take a collective each. So `log_softmax` of class-sharded rows is lazy: it only
//! copies the logits, and normalises them when its result is read. `nll_loss` runs the fused loss on that copy instead
//! of reading it. Likewise the gradient of `nll_loss` stays one number a row until it is read, and `log_softmax`'s
//! backward takes it in that form. All this happens below autograd, whose graph is the same as on one device.

use std::sync::Arc;

use parking_lot::Mutex;
use tch::{Kind, Reduction, Tensor};

use super::loss_context::LossContext;
use super::row_losses::{MergedStatistics, RowLosses, Softmax};
use super::rows::{self, wide};
use super::targets::{LossOptions, Target, Targets, pick, width};
use crate::Result;
use crate::scopes::Move;
use crate::tensor::{Derived, Refill, Sharded};
use crate::trace::Label;

const OP: &str = "nll_loss";

/// The result of a lazy `log_softmax`, whose memory still holds the logits.
struct Unnormalised {
    ctx: LossContext,
    /// The rows' statistics, known once `nll_loss` has exchanged them.
    statistics: Mutex<Option<MergedStatistics>>,
}

impl Unnormalised {
    fn of<'a>(derived: &'a Derived, ctx: &LossContext) -> Option<&'a Self> {
        derived.refill::<Self>().filter(|it| is_alike(&it.ctx, ctx))
    }
}

impl Refill for Unnormalised {
    fn values(&self, local: &Tensor, _: Option<&Tensor>, label: &Label) -> Result<Option<Tensor>> {
        let known = self.statistics.lock().take();
        let _guard = tch::no_grad_guard();
        let merged = match known {
            Some(merged) => merged,
            None => MergedStatistics::of(
                &LossContext { label: label.clone(), ..self.ctx.clone() },
                &rows::statistics(local, None)?.0,
            )?,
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

/// A lazy gradient of `nll_loss`: per row, `-scale` at the target's column and zero elsewhere.
struct SparseGradient {
    ctx: LossContext,
    column_and_scale: Mutex<[Tensor; 2]>,
}

impl Refill for SparseGradient {
    fn values(&self, local: &Tensor, _: Option<&Tensor>, _: &Label) -> Result<Option<Tensor>> {
        let _guard = tch::no_grad_guard();
        let [column, scale] = &*self.column_and_scale.lock();
        let mut rows = local.f_movedim(self.ctx.dim as i64, -1)?.f_zero_()?;
        if width(&rows) > 0 {
            let values = scale.f_neg()?.f_masked_fill(&column.f_lt(0)?, 0)?.f_to_kind(local.f_kind()?)?;
            let _ = rows.f_scatter_(-1, &column.f_clamp_min(0)?.f_unsqueeze(-1)?, &values.f_unsqueeze(-1)?)?;
        }
        Ok(None)
    }
}

/// Whether the logits are `[rows, classes]`, as `nll_loss` takes them, and not empty, with split classes.
fn can_fuse(ctx: &LossContext) -> bool {
    ctx.logits.shape.len() == 2 && ctx.logits.largest_shard() > 0 && ctx.logits.axes_cutting(ctx.dim).next().is_some()
}

/// The DTensor whose part is `local`, which `refill` completes in place when it is first read.
fn lazy(ctx: &LossContext, local: &Tensor, refill: impl Refill) -> Result<Tensor> {
    let tensor = ctx.put(local, &ctx.logits)?;
    match Sharded::of(&tensor)?.and_then(|sharded| sharded.shard.buffer).filter(|_| can_fuse(ctx)) {
        Some(buffer) => buffer.derive(Derived::new(refill)),
        None => drop(refill.values(local, None, &ctx.label)?),
    }
    Ok(tensor)
}

/// If `tensor` is placed as the logits are and is still [`lazy`]: its refill, and its local tensor before that refill.
fn unfilled(tensor: &Tensor, ctx: &LossContext) -> Result<Option<(Arc<Derived>, Tensor)>> {
    let Some(sharded) = Sharded::of(tensor)?.filter(|it| tensor.is_contiguous() && it.layout() == ctx.logits) else {
        return Ok(None);
    };
    let derived = sharded.shard.buffer.as_ref().and_then(|buffer| buffer.derived());
    Ok(derived.map(|derived| (derived, sharded.shard.local().shallow_clone())))
}

fn is_alike(a: &LossContext, b: &LossContext) -> bool {
    a.logits == b.logits && a.mesh == b.mesh
}

/// A lazy `_log_softmax` over the classes with a result of `kind`, if `nll_loss` could fuse with it.
pub(super) fn log_softmax(label: &Label, logits: &Tensor, kind: Kind) -> Result<Option<Tensor>> {
    let ctx = LossContext::of("log_softmax", label, logits, &[], Move::Allowed)?;
    let supported = matches!(logits.f_kind()?, Kind::Float | Kind::Double | Kind::BFloat16 | Kind::Half);
    if !(supported && can_fuse(&ctx)) {
        return Ok(None);
    }
    // The caller may overwrite the logits before it reads the result.
    let local = ctx.take(logits, &ctx.logits)?;
    let mut copy = Tensor::f_empty(local.size(), (kind, local.device()))?;
    copy.f_copy_(&local)?;
    lazy(&ctx, &copy, Unnormalised { ctx: ctx.clone(), statistics: Mutex::default() }).map(Some)
}

/// `_log_softmax_backward_data` over the classes, if `grad` comes straight from `nll_loss`.
pub(super) fn log_softmax_backward(label: &Label, grad: &Tensor, output: &Tensor) -> Result<Option<Tensor>> {
    let ctx = LossContext::of("log_softmax", label, output, &[grad], Move::Allowed)?;
    let Some((lazy_grad, _)) = unfilled(grad, &ctx)? else { return Ok(None) };
    let Some(sparse) = lazy_grad.refill::<SparseGradient>().filter(|it| is_alike(&it.ctx, &ctx)) else {
        return Ok(None);
    };
    let [column, scale] = &sparse.column_and_scale.lock().each_ref().map(Tensor::shallow_clone);
    let one = scale.f_ones_like()?;
    let of_logits = unfilled(output, &ctx)?.and_then(|(derived, logits)| {
        let statistics = Unnormalised::of(&derived, &ctx)?.statistics.lock();
        let Softmax { max, share } = &statistics.as_ref()?.softmax;
        Some((logits, max.shallow_clone(), share.shallow_clone()))
    });
    let (values, max, share) = match of_logits {
        Some(known) => known,
        None => (ctx.take_rows(output)?, scale.f_zeros_like()?, one.shallow_clone()),
    };
    let terms = Tensor::f_stack(&[&max, &scale.f_mul(&share)?, scale, &column.f_to_kind(Kind::Double)?, &one], -1)?;
    let out = Tensor::f_empty(values.size(), (values.f_kind()?, values.device()))?;
    rows::gradient(&values, None, None, &terms, &out)?;
    ctx.put_rows(&out).map(Some)
}

/// This rank's targets, which must be class indices, and their columns.
fn indices(ctx: LossContext, input: &Tensor, target: &Tensor, options: &LossOptions) -> Result<(Targets, Tensor)> {
    let targets = Targets::new(ctx, input.f_kind()?, target, options)?;
    let Target::Index { column, .. } = &targets.target else {
        return Err(crate::Error::invalid(OP, "the target must hold class indices, not probabilities"));
    };
    let column = column.shallow_clone();
    Ok((targets, column))
}

/// `nll_loss_forward` and `nll_loss2d_forward`: the loss and the total weight.
pub(super) fn forward(label: &Label, input: &Tensor, target: &Tensor, options: &LossOptions) -> Result<[Tensor; 2]> {
    let others: Vec<&Tensor> = [target].into_iter().chain(&options.weight).collect();
    let (targets, column) =
        indices(LossContext::of(OP, label, input, &others, Move::Operand)?, input, target, options)?;
    let ctx = &targets.ctx;
    let lazy_input = unfilled(input, ctx)?;
    let unnormalised =
        lazy_input.as_ref().and_then(|(derived, logits)| Some((Unnormalised::of(derived, ctx)?, logits)));
    let (losses, weights) = match unnormalised {
        Some((unnormalised, logits)) => {
            let RowLosses { merged, loss, weight, .. } = RowLosses::of(logits, &targets)?;
            *unnormalised.statistics.lock() = Some(merged);
            (loss, weight)
        }
        None => {
            let weights = targets.weight_at(&column)?;
            let terms =
                Tensor::f_stack(&[pick(&ctx.take_rows(input)?, &column)?.f_mul(&weights)?.f_neg()?, weights], 0)?;
            ctx.sum_over(true, &terms)?;
            (targets.mask(&terms.f_get(0)?)?, terms.f_get(1)?)
        }
    };
    let (loss, total) = targets.reduce(&losses, &weights)?;
    // libtorch leaves the total at zero for a batch that is not reduced.
    let total = if options.reduction == Reduction::None && input.dim() > 1 { total.f_zeros_like()? } else { total };
    Ok([loss, ctx.put(&total.f_to_dtype(targets.kind, false, true)?, &ctx.whole(&[]))?])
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
    let (targets, column) =
        indices(LossContext::of(OP, label, input, &others, Move::Operand)?, input, target, options)?;
    let ctx = &targets.ctx;
    let total = ctx.take(total, &ctx.whole(&total.size()))?.f_to_kind(Kind::Double)?;
    let mut scale = targets.upstream(grad, &total)?.f_expand_as(&column)?;
    if options.weight.is_some() {
        // `log_softmax`'s backward needs the target's weight on every rank, not only on the rank that has its class.
        let ctx = if can_fuse(ctx) { ctx.with_unsplit_classes() } else { ctx.clone() };
        let (unsplit, column) = indices(ctx, input, target, options)?;
        scale = scale.f_mul(&unsplit.weight_at(&column)?)?;
    }
    let local = Tensor::f_empty(&ctx.logits.local_shape(ctx.coords())[..], (input.f_kind()?, input.device()))?;
    lazy(
        ctx,
        &local,
        SparseGradient { ctx: ctx.clone(), column_and_scale: Mutex::new([column, targets.mask(&scale)?]) },
    )
}
