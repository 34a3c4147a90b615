//! The path of a call for the crate's functions that are no ops of libtorch.

use std::sync::Arc;

use tch::Tensor;

use super::pipeline::{Access, before_call, colocate, record, replicate_number};
use crate::ffi::devices::autocast_scope;
use crate::ffi::{Value, Values};
use crate::fingerprint::hash;
use crate::graph::trace_call;
use crate::tensor::{Callee, Sharded, label_of};
use crate::trace::Label;
use crate::{Result, ffi};

/// The result of a call that a trace or a pipeline has recorded, to make it later by `function`. `None` if it is to run now.
pub(crate) fn record_function(
    name: &'static str,
    operands: &[Option<&Tensor>],
    function: impl Fn(&[Option<Tensor>]) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Option<Tensor>> {
    let function = move |all: Values| Ok(ffi::values([function(&Vec::from_iter(all.iter().map(Value::to_tensor)))?]));
    let (callee, arguments) = (Callee::Function(name, Arc::new(function)), ffi::values(operands.iter().copied()));
    let results = match trace_call(&callee, &arguments) {
        Some(results) => Some(results?),
        None => record(&callee, &arguments)?,
    };
    Ok(results.and_then(|all| all[0].to_tensor()))
}

/// Does for a function what the dispatcher does for an op, and then runs `kernel` on the `operands` with the call's label.
///
/// The operands are sent to one stage. The call also reads the `others`, which stay where they are. `options` is a hash of its
/// arguments that are neither tensors nor `numbers`.
pub(crate) fn call_function(
    name: &'static str,
    (operands, others): (&[&Tensor], &[&Tensor]),
    (options, numbers): (u64, &[f64]),
    kernel: impl FnOnce(&[Tensor], &Label) -> Result<Tensor>,
) -> Result<Tensor> {
    before_call(&Vec::from_iter(operands.iter().chain(others).map(|&it| (it, Access::Read))))?;
    let call = || {
        let mut mesh = None;
        for tensor in operands.iter().chain(others) {
            mesh = mesh.or(Sharded::of(tensor)?.map(|it| it.mesh().clone()));
        }
        let mut colocated = Vec::from_iter(operands.iter().map(|it| it.shallow_clone()));
        for (index, copy) in colocate(name, &Vec::from_iter(operands.iter().map(|&it| (it, false))))? {
            colocated[index] = copy;
        }
        let read = Vec::from_iter(colocated.iter().chain(others.iter().copied()));
        // The kernel casts its operands itself, so the fingerprint must say whether it will.
        let label = match mesh {
            Some(mesh) => label_of(&mesh, name, hash((options, autocast_scope())), &read, numbers)?,
            None => Label::unchecked(name),
        };
        kernel(&colocated, &label)
    };
    // The kernel's own calls differ by rank.
    let result = ffi::unobserved(|| ffi::eagerly(call))?;
    Ok(replicate_number(&result)?.unwrap_or(result))
}
