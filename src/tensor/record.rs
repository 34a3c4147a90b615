//! A call that can be made again on other tensors.

use std::sync::Arc;

use tch::Tensor;

use crate::Result;
use crate::ffi::{Op, Value, Values, View};

#[derive(Clone)]
pub(crate) enum Callee {
    Op(&'static Op),
    /// A function of the crate that is no op, with its name.
    Function(&'static str, Arc<dyn Fn(Values) -> Result<Values> + Send + Sync>),
}

impl Callee {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Op(op) => &op.name,
            Self::Function(name, _) => name,
        }
    }

    pub(crate) fn op(&self) -> Option<&'static Op> {
        match self {
            Self::Op(op) => Some(op),
            Self::Function(..) => None,
        }
    }

    pub(crate) fn call(&self, arguments: Values) -> Result<Values> {
        match self {
            Self::Op(op) => op.call(arguments),
            Self::Function(_, function) => function(arguments),
        }
    }
}

/// A call without its operands. In place of each it holds an `I` that says where the operand comes from.
///
/// Deferred tensors, FSDP, recomputation, tracing and pipelines each link such calls into a graph of their own, with their own `I`.
#[derive(Clone)]
pub(crate) struct RecordedCall<I> {
    pub callee: Callee,
    pub inputs: Vec<I>,
    /// Of each input: among the arguments, and within that argument if it is a list.
    positions: Vec<(usize, usize)>,
    /// With undefined tensors at those positions.
    arguments: Values,
}

impl<I> RecordedCall<I> {
    /// `input` gets each operand in order, after the index of its argument. A number that libtorch has made a tensor is no operand.
    pub(crate) fn new(
        callee: Callee,
        arguments: &[Value],
        mut input: impl FnMut(usize, &Tensor) -> Result<I>,
    ) -> Result<Self> {
        let (mut inputs, mut positions) = (Vec::new(), Vec::new());
        for (index, argument) in arguments.iter().enumerate() {
            for (item, value) in argument.items().iter().enumerate() {
                if let Some(operand) = value.tensor().filter(|it| !it.info().is_number()) {
                    inputs.push(input(index, &operand)?);
                    positions.push((index, item));
                }
            }
        }
        let arguments = substitute(arguments, &positions, |_| Ok(Tensor::new().into()))?;
        Ok(Self { callee, inputs, positions, arguments })
    }

    /// The arguments, with the operand that `operand` gives for each input.
    pub(crate) fn arguments(&self, mut operand: impl FnMut(&I) -> Result<Value>) -> Result<Values> {
        substitute(&self.arguments, &self.positions, |input| operand(&self.inputs[input]))
    }

    /// Makes the call again.
    pub(crate) fn replay(&self, operand: impl FnMut(&I) -> Result<Value>) -> Result<Values> {
        self.callee.call(self.arguments(operand)?)
    }
}

/// `arguments` with `value(i)` at the `i`th of the `positions`, which are sorted.
fn substitute(
    arguments: &[Value],
    positions: &[(usize, usize)],
    mut value: impl FnMut(usize) -> Result<Value>,
) -> Result<Values> {
    let (mut arguments, mut count): (Values, _) = (arguments.iter().cloned().collect(), 0);
    for in_one_argument in positions.chunk_by(|a, b| a.0 == b.0) {
        let argument = &mut arguments[in_one_argument[0].0];
        if let View::List(items) = argument.view() {
            let mut items = items.to_vec();
            for (offset, &(_, item)) in in_one_argument.iter().enumerate() {
                items[item] = value(count + offset)?;
            }
            *argument = Value::list(Some(argument), &items);
        } else {
            *argument = value(count)?;
        }
        count += in_one_argument.len();
    }
    Ok(arguments)
}

/// A call's results with their lists taken apart. A graph names a result by its index among these.
pub(crate) fn flatten(results: &[Value]) -> Vec<Value> {
    results.iter().flat_map(Value::items).cloned().collect()
}
