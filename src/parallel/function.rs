//! The path of a call for the crate's functions that are no ops of libtorch.

use tch::Tensor;

use super::pipeline::{Access, before_call, colocate, replicate_number};
use crate::ffi::devices::autocast_scope;
use crate::fingerprint::hash;
use crate::tensor::{Sharded, label_of};
use crate::trace::Label;
use crate::{Result, ffi};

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
