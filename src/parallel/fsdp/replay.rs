//! Gathers a tensor by evaluating its expression on gathered FSDP units.

use tch::{Kind, Tensor};

use super::backward::join_backward;
use super::expressions::is_valid;
use super::membership::Membership;
use crate::ffi::devices::is_narrow;
use crate::ffi::{Info, Value, eagerly};
use crate::layout::{Layout, Part, Step};
use crate::tensor::convert::required;
use crate::tensor::expression::{CallResult, Expression, Term};
use crate::tensor::{Sharded, flatten};
use crate::{Mesh, Result, comm};

/// As [`Sharded::local_as`], by way of the gathered unit if it can. The result may be that unit's memory.
pub(crate) fn local_as(op: &'static str, tensor: &Sharded, target: &Layout) -> Result<Tensor> {
    match from_unit(op, tensor, target)? {
        Some(local) => Ok(local),
        None => tensor.local_as(op, target),
    }
}

/// As [`local_as`]. `None` unless the tensor has a valid expression, and `target` gathers along an FSDP axis.
pub(crate) fn from_unit(op: &'static str, tensor: &Sharded, target: &Layout) -> Result<Option<Tensor>> {
    let Some(expression) = &tensor.shard.expression else { return Ok(None) };
    let gathers = |step: &Step| {
        tensor.shard.sharding.fsdp_axes.contains(step.axis) && step.to.parts[step.axis] == Part::Replicate
    };
    if !tensor.layout().steps_to(target).iter().any(gathers) || !is_valid(expression, tensor.mesh()) {
        return Ok(None);
    }
    evaluate_as(op, expression, tensor.mesh(), target).map(Some)
}

/// This rank's part under `target` of the tensor with this expression, which must be valid.
pub(super) fn evaluate_as(op: &'static str, expression: &Expression, mesh: &Mesh, target: &Layout) -> Result<Tensor> {
    let _lock = mesh.world().lock();
    // Recomputation keeps the results of a call that communicates. It gathers weights again, so it must not learn of this.
    let (local, _) =
        comm::communicates(|| required(&eagerly(|| evaluate(op, expression, mesh, None))?, op)?.local_as(op, target));
    local
}

/// A DTensor in no graph. It may already be in the `narrow` dtype, to which its reader will cast it.
fn evaluate(op: &'static str, expression: &Expression, mesh: &Mesh, narrow: Option<Kind>) -> Result<Tensor> {
    let CallResult { call, is_cast, index } = match &expression.term {
        Term::Variable(_) => return gathered_variable(op, expression, mesh, narrow),
        Term::View(result) | Term::Computed(result, _) => result,
    };
    let first = &call.inputs[0];
    let narrow = match expression.term {
        Term::View(_) => narrow.filter(|_| first.kind == expression.kind),
        _ => expression.kind.filter(|&kind| *is_cast && is_narrow(kind) && first.kind == Some(Kind::Float)),
    };
    let arguments = call.arguments(|input| Ok(evaluate(op, input, mesh, narrow)?.into()))?;
    // A variable that was gathered in the narrow dtype needs no cast.
    if let Some(operand) =
        arguments[0].to_tensor().filter(|it| *is_cast && narrow.is_some_and(|kind| it.kind() == kind))
        && Info::of(&operand).is_some_and(|it| it.geometry() == expression.geometry)
    {
        return Ok(operand);
    }
    Ok(flatten(&call.callee.call(arguments)?).get(*index).and_then(Value::to_tensor).unwrap_or_default())
}

fn gathered_variable(op: &'static str, variable: &Expression, mesh: &Mesh, narrow: Option<Kind>) -> Result<Tensor> {
    const VALID: &str = "the variables of a valid expression are members of their units";
    let membership = Membership::of_expression(variable, mesh).expect(VALID);
    join_backward(&membership.state, mesh)?;
    let member = membership.member()?.expect(VALID);
    let local = membership.state.all_gathers.lock().read(op, &membership.unit, (membership.index, &member), narrow)?;
    let (order, fsdp_axes) = (variable.geometry.order(), member.sharded.shard.sharding.fsdp_axes);
    Ok(Sharded::new(&local, mesh, &member.gathered, &order, fsdp_axes, &variable.label)?.into_tensor())
}
