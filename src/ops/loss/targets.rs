//! The target, the class weights and the options, as this rank's share of `q`.

use tch::{Device, Kind, Reduction, Tensor};

use super::loss_context::{LossContext, layout_of};
use super::rows::wide;
use crate::ffi::devices::autocast_kind;
use crate::ops::locate::{self, Located};
use crate::ops::site::accumulator;
use crate::scopes::Move;
use crate::trace::Label;
use crate::{Error, Result};

/// The options of [`Tensor::cross_entropy_loss`], for [`linear_cross_entropy`](crate::linear_cross_entropy).
///
/// The default is libtorch's: a mean, no class weights, no smoothing, and a target of -100 ignored.
#[derive(Debug)]
pub struct LossOptions {
    pub(crate) weight: Option<Tensor>,
    pub(crate) reduction: Reduction,
    pub(crate) ignore_index: i64,
    pub(crate) label_smoothing: f64,
}

impl Default for LossOptions {
    fn default() -> Self {
        Self { weight: None, reduction: Reduction::Mean, ignore_index: -100, label_smoothing: 0.0 }
    }
}

impl LossOptions {
    /// One weight per class.
    #[must_use]
    pub fn class_weights(self, weights: &Tensor) -> Self {
        Self { weight: Some(weights.shallow_clone()), ..self }
    }

    /// Whether the result is one loss per target, their sum or their mean.
    #[must_use]
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// The target that adds nothing to the loss or its gradient.
    #[must_use]
    pub fn ignore_index(self, ignore_index: i64) -> Self {
        Self { ignore_index, ..self }
    }

    /// The share of each target, from 0 to 1, that is spread evenly over all classes.
    #[must_use]
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self { label_smoothing, ..self }
    }
}

/// A loss's operands besides the logits, on this rank.
pub(super) struct Targets {
    pub ctx: LossContext,
    /// The loss's dtype.
    pub kind: Kind,
    /// The dtype of `q`.
    wide: Kind,
    pub reduction: Reduction,
    pub smoothing: f64,
    pub target: Target,
    /// The weights of this rank's classes.
    weight: Option<Tensor>,
}

pub(super) enum Target {
    Index {
        /// Per row, the target's position among this rank's classes, or -1.
        column: Tensor,
        /// Per row, whether the target is not ignored.
        counted: Tensor,
        /// Set if the rows are split, so that this rank could check the bounds of only its own targets.
        unchecked: Option<Unchecked>,
    },
    /// This rank's probabilities, with the classes last.
    Probabilities(Tensor),
}

pub(super) struct Unchecked {
    target: Tensor,
    ignore_index: i64,
    /// How many of this rank's targets are out of bounds.
    out_of_bounds: Tensor,
}

impl Targets {
    /// Checks the operands as libtorch would for logits of `kind`, and takes this rank's part.
    pub(super) fn new(ctx: LossContext, kind: Kind, target: &Tensor, options: &LossOptions) -> Result<Self> {
        let (op, shape, rows) = (ctx.op, target.size(), ctx.per_row());
        let soft = shape == ctx.logits.shape[..] && target.f_is_floating_point()?;
        if !soft && shape != rows.shape[..] && !(rows.shape.is_empty() && shape == [1]) {
            let (logits, rows) = (&ctx.logits.shape, &rows.shape);
            let problem = format!(
                "logits of shape {logits:?} need class indices of shape {rows:?} or probabilities of their own shape, \
                 but the target is {:?} of shape {shape:?}",
                target.f_kind()?
            );
            return Err(Error::invalid(op, problem));
        }
        if let Some(shape) = options.weight.as_ref().map(Tensor::size).filter(|shape| *shape != [ctx.classes()]) {
            let problem =
                format!("{} classes need one weight each, but the weights have shape {shape:?}", ctx.classes());
            return Err(Error::invalid(op, problem));
        }
        let (wide, kind) = (wide(kind), result_kind(kind, target, soft, options)?);
        let weight = options.weight.as_ref().map(|weight| ctx.take(weight, &ctx.per_class())).transpose()?;
        let weight = weight.map(|weight| weight.f_to_kind(wide)).transpose()?;
        let target = if soft {
            Target::Probabilities(ctx.take_rows(target)?)
        } else {
            locate(&ctx, target, options.ignore_index)?
        };
        // libtorch treats a negative smoothing as zero.
        let smoothing = options.label_smoothing.max(0.0);
        Ok(Self { ctx, kind, wide, reduction: options.reduction, smoothing, target, weight })
    }

    /// The same targets, for the backward pass with this label.
    pub(super) fn for_backward(&self, label: &Label) -> Result<Self> {
        let ctx = LossContext { label: label.with_op(self.ctx.op), ..self.ctx.clone() };
        Ok(Self { ctx, ..self.of_rows(|all, _| Ok(all.shallow_clone()))? })
    }

    /// The targets of some rows, picked by `pick` from tensors that have the rows first and `tail` more dims.
    pub(super) fn of_rows(&self, pick: impl Fn(&Tensor, usize) -> Result<Tensor>) -> Result<Self> {
        let target = match &self.target {
            Target::Index { column, counted, .. } => {
                Target::Index { column: pick(column, 0)?, counted: pick(counted, 0)?, unchecked: None }
            }
            Target::Probabilities(target) => Target::Probabilities(pick(target, 1)?),
        };
        Ok(Self { ctx: self.ctx.clone(), target, weight: self.weight.as_ref().map(Tensor::shallow_clone), ..*self })
    }

    /// `q` without its one-hot part: the smoothing or the probabilities, weighted. It broadcasts over the rows of
    /// `logits`.
    pub(super) fn dense_q(&self, logits: &Tensor) -> Result<Option<Tensor>> {
        let floor = self.smoothing / self.ctx.classes() as f64;
        let even = match &self.target {
            Target::Index { .. } if floor == 0.0 => return Ok(None),
            Target::Index { .. } => Tensor::f_full([width(logits)], floor, (self.wide, logits.device()))?,
            Target::Probabilities(target) if floor == 0.0 => target.f_to_kind(self.wide)?,
            Target::Probabilities(target) => {
                target.f_to_kind(self.wide)?.f_mul_scalar(1.0 - self.smoothing)?.f_add_scalar_(floor)?
            }
        };
        Ok(Some(match &self.weight {
            Some(weight) => even.f_mul(weight)?,
            None => even,
        }))
    }

    /// Per row, the weight of the class at `column` in f64, or zero where that is -1.
    pub(super) fn weight_at(&self, column: &Tensor) -> Result<Tensor> {
        match &self.weight {
            Some(weight) => pick(&weight.f_expand([column.size(), weight.size()].concat(), false)?, column),
            None => Ok(column.f_ge(0)?.f_to_kind(Kind::Double)?),
        }
    }

    /// The loss that the caller gets and the divisor of its mean, given the f64 losses and weights of this rank's rows.
    pub(super) fn reduce(&self, losses: &Tensor, weights: &Tensor) -> Result<(Tensor, Tensor)> {
        let unchecked = if let Target::Index { unchecked, .. } = &self.target { unchecked.as_ref() } else { None };
        let mut totals = vec![losses.f_sum(None)?, weights.f_sum(None)?];
        totals.extend(unchecked.map(|unchecked| unchecked.out_of_bounds.shallow_clone()));
        let totals = Tensor::f_stack(&totals, 0)?;
        if self.reduction != Reduction::None || unchecked.is_some() {
            self.ctx.sum_over(false, &totals)?;
        }
        if let Some(Unchecked { target, ignore_index, .. }) = unchecked
            && totals.f_double_value(&[2])? > 0.0
        {
            let whole = LossContext { moves: Move::Allowed, ..self.ctx.clone() }
                .take(target, &self.ctx.whole(&target.size()))?;
            check_range(self.ctx.op, &whole, self.ctx.classes(), *ignore_index)?;
        }
        let (sum, divisor) = (totals.f_get(0)?, totals.f_get(1)?);
        let (loss, layout) = match self.reduction {
            Reduction::None => (losses.shallow_clone(), self.ctx.per_row()),
            Reduction::Mean => (sum.f_div(&divisor)?, self.ctx.whole(&[])),
            _ => (sum, self.ctx.whole(&[])),
        };
        Ok((self.ctx.put(&loss.f_to_dtype(self.kind, false, true)?, &layout)?, divisor))
    }

    /// The gradient of the loss of each of this rank's rows, in f64. Under a sum or a mean it is one number for all
    /// rows.
    pub(super) fn upstream(&self, grad: &Tensor, divisor: &Tensor) -> Result<Tensor> {
        let layout = if self.reduction == Reduction::None { self.ctx.per_row() } else { self.ctx.whole(&[]) };
        let grad = self.ctx.take(grad, &layout)?.f_to_kind(Kind::Double)?;
        Ok(if self.reduction == Reduction::Mean { grad.f_div(divisor)? } else { grad })
    }

    /// `values` per row, with zero where the target is ignored, even in place of NaN.
    pub(super) fn mask(&self, values: &Tensor) -> Result<Tensor> {
        match &self.target {
            Target::Index { counted, .. } => Ok(values.f_where_scalarother(counted, 0)?),
            Target::Probabilities(_) => Ok(values.shallow_clone()),
        }
    }
}

pub(super) fn width(rows: &Tensor) -> i64 {
    rows.size().last().copied().unwrap_or(1)
}

/// Per row, the value at `column` in f64, or zero where that is -1.
pub(super) fn pick(rows: &Tensor, column: &Tensor) -> Result<Tensor> {
    if width(rows) == 0 {
        return Ok(Tensor::f_zeros(column.size(), (Kind::Double, column.device()))?);
    }
    let values = rows.f_gather(-1, &column.f_clamp_min(0)?.f_unsqueeze(-1)?, false)?.f_squeeze_dim(-1)?;
    Ok(values.f_to_kind(Kind::Double)?.f_masked_fill(&column.f_lt(0)?, 0)?)
}

/// Runs libtorch's loss on one logit on the CPU, which checks the dtypes and the options and gives the result's dtype.
fn result_kind(kind: Kind, target: &Tensor, soft: bool, options: &LossOptions) -> Result<Kind> {
    // Autocast computes a loss in f32.
    let autocast = autocast_kind(target.device()).is_some();
    let zeros =
        |shape: &[i64], kind| Tensor::f_zeros(shape, (if autocast { accumulator(kind) } else { kind }, Device::Cpu));
    let like = |weight: &Tensor| zeros(&[1], weight.f_kind()?)?.f_set_requires_grad(weight.requires_grad());
    let target = zeros(&[1, 1][..1 + usize::from(soft)], target.f_kind()?)?;
    let weight = options.weight.as_ref().map(like);
    let LossOptions { ignore_index, label_smoothing, .. } = *options;
    let logits = zeros(&[1, 1], kind)?;
    Ok(logits
        .f_cross_entropy_loss(&target, weight.transpose()?, Reduction::Sum, ignore_index, label_smoothing)?
        .f_kind()?)
}

/// Finds each row's class among this rank's.
fn locate(ctx: &LossContext, target: &Tensor, ignore_index: i64) -> Result<Target> {
    let (op, rows, whole) = (ctx.op, ctx.per_row(), ctx.whole(&target.size()));
    let local = ctx.take(target, if rows.shape.is_empty() { &whole } else { &rows })?.f_to_kind(Kind::Int64)?;
    // A single target may have the shape `[1]`, whose local tensor is empty on an absent rank.
    let local = if rows.shape.is_empty() { local.f_sum(Kind::Int64)? } else { local };
    // Every rank must notice a target that is out of bounds, or the others would wait for the rank that fails.
    let placed = layout_of(op, target, ctx.mesh.as_ref())?;
    let mut unchecked = None;
    if locate::is_checked_on_device(&local, ctx.mesh.as_ref()) {
        let problem = format!("a target is out of bounds for {} classes", ctx.classes());
        locate::assert_on_device(&out_of_bounds(&local, ctx.classes(), ignore_index)?.f_logical_not_()?, op, &problem)?;
    } else if rows.is_distributed() && placed.is_whole() {
        check_range(op, &ctx.take(target, &placed)?, ctx.classes(), ignore_index)?;
    } else if !rows.is_split() {
        check_range(op, &local, ctx.classes(), ignore_index)?;
    } else {
        let out_of_bounds = out_of_bounds(&local, ctx.classes(), ignore_index)?.f_sum(Kind::Double)?;
        unchecked = Some(Unchecked { target: target.shallow_clone(), ignore_index, out_of_bounds });
    }
    let counted = local.f_ne(ignore_index)?;
    let Located { position, remote } = locate::locate(&local, &ctx.logits.owned(ctx.dim, ctx.coords()))?;
    let column = position.f_masked_fill(&remote.f_logical_or(&counted.f_logical_not()?)?, -1)?;
    Ok(Target::Index { column, counted, unchecked })
}

fn out_of_bounds(target: &Tensor, classes: i64, ignore_index: i64) -> Result<Tensor> {
    Ok(target.f_lt(0)?.f_logical_or(&target.f_ge(classes)?)?.f_logical_and(&target.f_ne(ignore_index)?)?)
}

fn check_range(op: &str, target: &Tensor, classes: i64, ignore_index: i64) -> Result<()> {
    let target = target.f_to_kind(Kind::Int64)?;
    let out_of_bounds = out_of_bounds(&target, classes, ignore_index)?;
    if out_of_bounds.f_any()?.f_int64_value(&[])? == 0 {
        return Ok(());
    }
    let first_bad = target.f_masked_select(&out_of_bounds)?.f_int64_value(&[0])?;
    let problem =
        format!("target {first_bad} is out of bounds for {classes} classes, and ignore_index is {ignore_index}");
    Err(Error::invalid(op, problem))
}
