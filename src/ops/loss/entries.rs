//! The losses' entries. They route cross-entropy by the registry, and fuse `log_softmax` with `nll_loss`.

use std::ops::RangeInclusive;

use tch::{Kind, Reduction, Tensor};

use super::fused::cross_entropy;
use super::loss_context::split_classes;
use super::targets::LossOptions;
use super::{nll, pointwise};
use crate::Result;
use crate::ffi::{Info, Op, Type, Value, Values, values};
use crate::ops::entry::{Override, Table, one};
use crate::scopes::{self, Move, registry};
use crate::trace::Label;

pub(in crate::ops) fn register(table: &mut Table) {
    pointwise::register(table);
    table.ops("cross_entropy_loss").above_autograd(fused).quirk(|it| it.known_as = Some("cross_entropy"));
    table
        .ops("nll_loss_nd nll_loss2d")
        .above_autograd(|op, arguments, label| fused_if_registered("nll_loss", op, arguments, label))
        .quirk(|it| it.known_as = Some("nll_loss"));
    table.ops("nll_loss_forward").intercept(|op, arguments, label| nll_loss(op, arguments, label, 1..=2));
    table.ops("nll_loss_backward").intercept(|op, arguments, label| nll_loss_backward(op, arguments, label, 1..=2));
    table
        .ops("nll_loss2d_forward")
        .intercept(|op, arguments, label| nll_loss(op, arguments, label, 4..=4))
        .quirk(|it| it.known_as = Some("nll_loss_forward"));
    table
        .ops("nll_loss2d_backward")
        .intercept(|op, arguments, label| nll_loss_backward(op, arguments, label, 4..=4))
        .quirk(|it| it.known_as = Some("nll_loss_backward"));
}

/// The override for an op that could be registered as a loss: any op on `self` and `target` with one result.
pub(in crate::ops) fn override_by_registry(op: &Op) -> Option<Override> {
    let first_two = op.arguments.iter().take(2).map(|it| (it.name.as_str(), it.ty));
    let is_loss = first_two.eq([("self", Type::Tensor), ("target", Type::Tensor)]) && op.returns.len() == 1;
    (is_loss && op.is_builtin() && !op.arguments.iter().any(|it| it.written))
        .then_some(Override::Compute(|op, arguments, label| fused_if_registered(&op.name, op, arguments, label)))
}

/// Runs the fused loss if `name` is registered as a loss and the classes are split. Otherwise the op keeps its own
/// meaning.
fn fused_if_registered(name: &str, op: &'static Op, arguments: &[Value], label: &Label) -> Result<Option<Values>> {
    let taken = registry::is_loss_parallel_op(name) && split_classes(&op.tensor(arguments, "self")?)?.is_some();
    if taken { fused(op, arguments, label) } else { Ok(None) }
}

fn fused(op: &'static Op, arguments: &[Value], label: &Label) -> Result<Option<Values>> {
    let call = LossArguments { op, arguments };
    let (logits, target) = (call.tensor("self")?, call.tensor("target")?);
    // Logits with no classes are left to libtorch.
    if logits.size().into_iter().take(2).next_back().is_none_or(|classes| classes == 0) {
        return Ok(None);
    }
    one(cross_entropy(label, &logits, &target, &call.options())?)
}

pub(in crate::ops) fn postpone_log_softmax(
    op: &'static Op,
    arguments: &[Value],
    label: &Label,
) -> Result<Option<Values>> {
    let call = LossArguments { op, arguments };
    // If a scope forbids these moves, the op takes its usual path, and the scope refuses it with the rule's message.
    let allowed = [Move::Operand, Move::AcrossShards].into_iter().all(|kind| scopes::allows("log_softmax", kind));
    let (logits, widens) = (call.tensor("self")?, call.int("half_to_float") == Some(1));
    // Only CUDA's kernel widens, and only f16.
    if !allowed || !call.along_classes() || widens && !(logits.device().is_cuda() && logits.f_kind()? == Kind::Half) {
        return Ok(None);
    }
    match nll::log_softmax(label, &logits, if widens { Kind::Float } else { logits.f_kind()? })? {
        Some(result) => one(result),
        None => Ok(None),
    }
}

pub(in crate::ops) fn fuse_log_softmax_backward(
    op: &'static Op,
    arguments: &[Value],
    label: &Label,
) -> Result<Option<Values>> {
    let call = LossArguments { op, arguments };
    let output = call.tensor("output")?;
    let narrows = call.int("input_dtype") != Info::of(&output).map(|info| info.dtype().into());
    if !call.along_classes() || narrows && !(output.device().is_cuda() && output.f_kind()? == Kind::Float) {
        return Ok(None);
    }
    let Some(grad) = nll::log_softmax_backward(label, &call.tensor("grad_output")?, &output)? else { return Ok(None) };
    one(if narrows { grad.f_to_kind(Kind::Half)? } else { grad })
}

fn nll_loss(
    op: &'static Op,
    arguments: &[Value],
    label: &Label,
    ndim: RangeInclusive<usize>,
) -> Result<Option<Values>> {
    let call = LossArguments { op, arguments };
    let Some(input) = call.nll_input("nll_loss", ndim)? else { return Ok(None) };
    Ok(Some(values(nll::forward(label, &input, &call.tensor("target")?, &call.options())?)))
}

fn nll_loss_backward(
    op: &'static Op,
    arguments: &[Value],
    label: &Label,
    ndim: RangeInclusive<usize>,
) -> Result<Option<Values>> {
    let call = LossArguments { op, arguments };
    let Some(input) = call.nll_input("nll_loss_backward", ndim)? else { return Ok(None) };
    let (grad, target, total) = (call.tensor("grad_output")?, call.tensor("target")?, call.tensor("total_weight")?);
    one(nll::backward(label, &grad, &input, &target, &call.options(), &total)?)
}

struct LossArguments<'a> {
    op: &'static Op,
    arguments: &'a [Value],
}

impl LossArguments<'_> {
    fn get(&self, name: &str) -> Option<&Value> {
        self.op.argument(self.arguments, name)
    }

    fn tensor(&self, name: &str) -> Result<Tensor> {
        self.op.tensor(self.arguments, name)
    }

    fn int(&self, name: &str) -> Option<i64> {
        self.get(name)?.int()
    }

    /// Whether the argument `dim` would name the classes of `[rows, classes]` logits.
    fn along_classes(&self) -> bool {
        matches!(self.int("dim"), Some(1 | -1))
    }

    /// The call's options, with defaults for those that the op lacks.
    fn options(&self) -> LossOptions {
        let defaults = LossOptions::default();
        LossOptions {
            weight: self.tensor("weight").ok(),
            reduction: match self.int("reduction") {
                Some(0) => Reduction::None,
                Some(1) | None => Reduction::Mean,
                Some(_) => Reduction::Sum,
            },
            ignore_index: self.int("ignore_index").unwrap_or(defaults.ignore_index),
            label_smoothing: self.get("label_smoothing").and_then(Value::float).unwrap_or(defaults.label_smoothing),
        }
    }

    /// The input of a form of `nll_loss`, after the scopes have allowed the call. `None` if its number of dims is
    /// outside `ndim`, which leaves the error to libtorch.
    fn nll_input(&self, name: &str, ndim: RangeInclusive<usize>) -> Result<Option<Tensor>> {
        let input = self.tensor("self")?;
        if !ndim.contains(&input.dim()) {
            return Ok(None);
        }
        if let Some(refusal) = split_classes(&input)? {
            scopes::check(name, Move::AcrossShards, &refusal)?;
            scopes::check(name, Move::Operand, &refusal)?;
        }
        Ok(Some(input))
    }
}
