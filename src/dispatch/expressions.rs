//! Tells FSDP of a call that reads sharded variables, and records the call's results as expressions of them.

use std::sync::Arc;

use super::operands::{Operand, Operands};
use crate::ffi::{Value, Values, View};
use crate::ops::OpSpec;
use crate::parallel::fsdp;
use crate::rules::Algebra;
use crate::tensor::expression::{CallResult, Expression};
use crate::tensor::{Callee, RecordedCall, Sharded};
use crate::{Mesh, Result};

/// The expression of each operand that has one.
pub(super) struct Expressions(Vec<Option<Arc<Expression>>>);

impl Expressions {
    /// `None` for the many calls in which no operand has one.
    #[inline]
    pub(super) fn of(operands: &Operands) -> Option<Self> {
        if !operands.shards().any(fsdp::applies_to) {
            return None;
        }
        let expression =
            |it: &Operand| fsdp::with_expression(it.sharded().filter(|_| !it.written)?, &it.tensor).shard.expression;
        Some(Self(operands.iter().map(expression).collect())).filter(|it| it.0.iter().any(Option::is_some))
    }

    /// Call it before the operands are brought up to date.
    pub(super) fn note_use(&self, operands: &Operands, mesh: &Mesh) -> Result<()> {
        let is_activation = |(operand, expression): (&Operand, &Option<Arc<Expression>>)| {
            let is_fsdp = operand.shard.is_some_and(|shard| !shard.sharding.fsdp_axes.is_empty());
            expression.is_none() && !is_fsdp && !operand.written && operand.tensor.numel() > 1
        };
        if operands.iter().zip(&self.0).any(is_activation) {
            fsdp::note_use(mesh, self.0.iter().flatten())?;
        }
        Ok(())
    }

    /// Gives the results expressions, if the call can be made again from the variables alone.
    pub(super) fn record(self, spec: &OpSpec, operands: &Operands, results: &mut [Value]) -> Result<()> {
        let (op, quirks) = (spec.op, &spec.quirks);
        let is_pure = !op.random && quirks.algebra != Algebra::Constant && quirks.also_writes.is_empty();
        let of_tensors = operands.iter().zip(self.0).filter(|(operand, _)| !operand.info.is_number());
        let inputs: Option<Vec<_>> = of_tensors.map(|(_, expression)| expression).collect();
        let Some(mut inputs) = inputs.filter(|_| is_pure).map(Vec::into_iter) else { return Ok(()) };
        let next_input = |_, _: &_| Ok(inputs.next().expect("each operand has an expression"));
        let call = Arc::new(RecordedCall::new(Callee::Op(op), operands.arguments, next_input)?);
        let (device, mut count) = (operands[0].info.device(), 0);
        let mut with_expression = |item: &Value| {
            let of_call = CallResult { call: call.clone(), is_cast: quirks.algebra == Algebra::Cast, index: count };
            count += 1;
            let made =
                item.tensor().filter(|it| it.info().device() == device).and_then(|it| Sharded::from_info(&it.info()));
            match made.and_then(|made| fsdp::with_recorded_call(made, of_call, quirks.view)) {
                Some(recorded) => recorded.into_tensor().into(),
                None => item.clone(),
            }
        };
        for result in results {
            *result = match result.view() {
                View::List(items) => {
                    Value::list(Some(result), &items.iter().map(&mut with_expression).collect::<Values>())
                }
                _ => with_expression(result),
            };
        }
        Ok(())
    }
}
