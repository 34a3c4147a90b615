//! Records tensors as expressions of FSDP-sharded variables, and says whether an expression is still valid.

use std::sync::Arc;

use tch::Tensor;

use super::membership::Membership;
use super::unit::Member;
use crate::Mesh;
use crate::ffi::autograd::grad_enabled;
use crate::tensor::expression::{CallResult, Expression, Term};
use crate::tensor::{Buffer, Shard, Sharded, Stamp, VariableInfo};

/// Gathered memory of fewer elements stays, since it is not worth making again.
pub(super) const FEWEST_EVICTED: usize = 1 << 14;
/// The most parts of an expression. A tensor that takes more is gathered by itself.
const MOST_PARTS: usize = 32;

/// Whether the tensor may be an FSDP-sharded variable, or an expression of such.
#[inline]
pub(crate) fn applies_to(shard: &Shard) -> bool {
    shard.expression.is_some() || !shard.sharding.fsdp_axes.is_empty()
}

/// `sharded`, which was taken from `tensor`, with an expression only if it has a valid one.
pub(crate) fn with_expression(mut sharded: Sharded, tensor: &Tensor) -> Sharded {
    if !applies_to(&sharded.shard) {
        return sharded;
    }
    sharded.shard.expression = match Membership::of(tensor, sharded.mesh()).zip(VariableInfo::of(tensor)) {
        Some((membership, variable)) => Member::of(sharded.clone(), membership.unit.axis)
            .map(|_| expression(&sharded, Term::Variable(Arc::downgrade(&variable)))),
        None => sharded.shard.expression.take().filter(|it| is_valid(it, sharded.mesh())),
    };
    sharded
}

/// The result of a call whose operands are all expressions, as an expression itself. `None` where that is of no use.
pub(crate) fn with_recorded_call(mut result: Sharded, of_call: CallResult, is_view: bool) -> Option<Sharded> {
    let parts = Vec::from_iter(of_call.call.inputs.iter().flat_map(Expression::parts));
    let Sharded { shard, geometry } = &result;
    if parts.len() >= MOST_PARTS || !shard.pending().is_empty() || !shard.is_current() && !is_view {
        return None;
    }
    let term = if is_view {
        Term::View(of_call)
    } else {
        let is_worth_evicting = grad_enabled() && geometry.elements() >= FEWEST_EVICTED && geometry.is_dense();
        if shard.sharding.fsdp_axes.is_empty() && !(is_worth_evicting && geometry.offset == 0) {
            return None;
        }
        let mut stamps = vec![Stamp::of(&shard.memory)];
        for variable in parts.into_iter().filter(|it| matches!(it.term, Term::Variable(_))) {
            stamps.push(Stamp::of(&unmoved(variable, result.mesh())?.shard.memory));
        }
        Term::Computed(of_call, stamps)
    };
    if !is_view && shard.buffer.is_none() {
        result.shard.buffer = Some(Buffer::whole(&shard.local, geometry.elements()));
    }
    result.shard.expression = Some(expression(&result, term));
    Some(result)
}

fn expression(tensor: &Sharded, term: Term) -> Arc<Expression> {
    let Sharded { shard, geometry } = tensor;
    Arc::new(Expression {
        term,
        buffer: shard.buffer.as_ref().map(Arc::downgrade).unwrap_or_default(),
        geometry: geometry.clone(),
        fsdp_axes: shard.sharding.fsdp_axes,
        layout: tensor.layout(),
        kind: shard.local().f_kind().ok(),
        label: tensor.label(""),
    })
}

/// Whether evaluating the expression would give the values that its tensor has now.
pub(super) fn is_valid(expression: &Arc<Expression>, mesh: &Mesh) -> bool {
    match &expression.term {
        Term::Variable(_) => unmoved(expression, mesh).is_some(),
        Term::View(result) => is_valid(&result.call.inputs[0], mesh),
        Term::Computed(_, stamps) => {
            let mut variables = expression.parts().into_iter().filter(|it| matches!(it.term, Term::Variable(_)));
            stamps.iter().all(Stamp::is_current) && variables.all(|it| unmoved(it, mesh).is_some())
        }
    }
}

/// The variable of this expression, unless it is gone, or has another buffer, geometry or layout than it had.
fn unmoved(variable: &Expression, mesh: &Mesh) -> Option<Sharded> {
    let now = Membership::of_expression(variable, mesh)?.member().ok()??.sharded;
    let has_buffer = now.shard.buffer.as_ref().is_some_and(|it| Arc::as_ptr(it) == variable.buffer.as_ptr());
    (has_buffer && now.geometry == variable.geometry && now.layout() == variable.layout).then_some(now)
}
