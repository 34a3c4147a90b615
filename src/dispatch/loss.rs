//! Routes cross-entropy by the registry, and `nll_loss` and `log_softmax` to their join.

use tch::{Reduction, Tensor};

use super::table::Intercept;
use super::{registry, scopes};
use crate::ffi::{Op, Value, Values, eagerly, values};
use crate::kernels::loss::{self, LossOptions, nll};
use crate::{Error, Result, trace};

/// The cross-entropy of `hidden.linear(weight, bias)`, which never holds more than a few rows of those logits.
///
/// `hidden` is `[.., H]` and `weight` is `[V, H]`. `target` holds class indices `[..]` or probabilities `[.., V]`. Each
/// may be plain or a DTensor: typically the weight is split by vocabulary and the rows on another mesh axis.
///
/// Under a sum or a mean the call already does the work of backward, unless gradients are off. With no reduction, and
/// in f16, backward computes the logits again. A second derivative, or a gradient for the target or the class weights,
/// does hold all of a rank's logits.
///
/// ```
/// use tch::{Tensor, kind::FLOAT_CPU};
/// use tch_dtensor::{DTensor, LossOptions, Placement, linear_cross_entropy, simulate};
///
/// simulate(2, |world| {
///     let mesh = world.mesh(&[("tp", 2)])?;
///     let weight = Tensor::zeros([10, 4], FLOAT_CPU).distribute(&mesh, &[Placement::Shard(0)])?;
///     let (hidden, target) = (Tensor::ones([3, 4], FLOAT_CPU), Tensor::from_slice(&[1i64, 9, -100]));
///     let loss = linear_cross_entropy(&hidden, &weight, None, &target, &LossOptions::default().label_smoothing(0.1))?;
///     assert!((f64::try_from(loss)? - 10f64.ln()).abs() < 1e-6);
///     Ok(())
/// })?;
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
pub fn linear_cross_entropy(
    hidden: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    target: &Tensor,
    options: &LossOptions,
) -> Result<Tensor> {
    let _label = trace::in_op("linear_cross_entropy", false);
    eagerly(|| loss::linear_cross_entropy(hidden, weight, bias, target, options, entry_is_strict()))
}

fn entry_is_strict() -> bool {
    let scopes = scopes::current();
    scopes.strict && !scopes.loss_parallel
}

/// Above autograd: a forward op that takes `self` and `target`.
pub(super) fn route(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let call = Call { op, arguments };
    if op.returns.len() != 1 || !registry::is_loss_parallel_op(registry::platform_name(&op.name)) {
        return Ok(None);
    }
    let (logits, target) = (call.tensor("self")?, call.tensor("target")?);
    // An added name keeps its own meaning unless the classes are split. Without classes libtorch has its own answers.
    let taken = op.name == "cross_entropy_loss" || loss::split_classes(&logits)?.is_some();
    if !taken || logits.size().into_iter().take(2).next_back().is_none_or(|classes| classes == 0) {
        return Ok(None);
    }
    let _label = trace::in_op(&op.name, false);
    Ok(Some(values([loss::cross_entropy(&logits, &target, &call.options(), entry_is_strict())?])))
}

/// Below autograd: what takes this op before its operands are made ready.
pub(super) fn intercept(op: &Op) -> Option<Intercept> {
    let intercept: Intercept = match op.name.as_str() {
        "_log_softmax" => log_softmax,
        "_log_softmax_backward_data" => log_softmax_backward,
        "nll_loss_forward" | "nll_loss2d_forward" => nll_loss,
        "nll_loss_backward" | "nll_loss2d_backward" => nll_loss_backward,
        _ => return None,
    };
    op.overload.is_empty().then_some(intercept)
}

fn log_softmax(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let (call, scopes) = (Call { op, arguments }, scopes::current());
    // Where the join applies, both scopes refuse the op, in the words of its rule.
    if scopes.strict || scopes.loss_parallel || call.int("half_to_float") == Some(1) || !call.along_classes() {
        return Ok(None);
    }
    Ok(nll::log_softmax(&call.tensor("self")?)?.map(|result| values([result])))
}

fn log_softmax_backward(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let call = Call { op, arguments };
    let output = call.tensor("output")?;
    if !call.along_classes() || call.int("input_dtype") != output_dtype(&output) {
        return Ok(None);
    }
    Ok(nll::log_softmax_backward(&call.tensor("grad_output")?, &output)?.map(|result| values([result])))
}

fn output_dtype(output: &Tensor) -> Option<i64> {
    crate::ffi::Info::of(output).map(|info| info.dtype().into())
}

fn nll_loss(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let call = Call { op, arguments };
    let Some((input, strict)) = call.nll_input("nll_loss")? else { return Ok(None) };
    Ok(Some(values(nll::forward(&input, &call.tensor("target")?, &call.options(), strict)?)))
}

fn nll_loss_backward(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let call = Call { op, arguments };
    let Some((input, strict)) = call.nll_input("nll_loss_backward")? else { return Ok(None) };
    let (grad, target, total) = (call.tensor("grad_output")?, call.tensor("target")?, call.tensor("total_weight")?);
    Ok(Some(values([nll::backward(&grad, &input, &target, &call.options(), &total, strict)?])))
}

struct Call<'a> {
    op: &'static Op,
    arguments: &'a [Value],
}

impl Call<'_> {
    fn get(&self, name: &str) -> Option<&Value> {
        self.op.argument(self.arguments, name)
    }

    fn tensor(&self, name: &str) -> Result<Tensor> {
        self.op.tensor(self.arguments, name)
    }

    fn int(&self, name: &str) -> Option<i64> {
        self.get(name)?.int()
    }

    /// Whether `dim` would be the second of two.
    fn along_classes(&self) -> bool {
        matches!(self.int("dim"), Some(1 | -1))
    }

    /// Those that the op lacks are the defaults.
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

    /// The input of a form of `nll_loss` if the scopes allow it, and whether its operands must stay where they are.
    /// `None` leaves it to libtorch to refuse a wrong number of dims.
    fn nll_input(&self, name: &str) -> Result<Option<(Tensor, bool)>> {
        let (input, scopes) = (self.tensor("self")?, scopes::current());
        if !(if self.op.name.contains("2d") { 4..=4 } else { 1..=2 }).contains(&input.dim()) {
            return Ok(None);
        }
        match loss::split_classes(&input)? {
            Some((fact, _)) if scopes.loss_parallel => Err(scopes::decomposed(name, &fact)),
            Some((_, refusal)) if scopes.strict => Err(Error::refused(name, refusal.reason, refusal.remedy)),
            _ => Ok(Some((input, scopes.strict))),
        }
    }
}
