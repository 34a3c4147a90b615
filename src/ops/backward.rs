//! Helpers for the overrides that give an op another backward, or none.

use tch::Tensor;

use crate::Result;
use crate::ffi::autograd::{grad_enabled, in_backward};
use crate::ffi::{self, Op, Value, Values};
use crate::tensor::{self, Shard, Sharded, attach};
use crate::trace::Label;

/// The first argument, if it is a DTensor that needs a gradient.
pub(super) fn differentiated(arguments: &[Value]) -> Result<Option<(Tensor, Sharded)>> {
    let Some(input) = arguments[0].to_tensor().filter(|input| input.requires_grad() && grad_enabled()) else {
        return Ok(None);
    };
    Ok(Sharded::of(&input)?.map(|sharded| (input, sharded)))
}

/// The op's results, with no autograd graph.
pub(super) fn forward(op: &Op, arguments: &[Value]) -> Result<Values> {
    tch::no_grad(|| op.call(arguments.iter().cloned().collect()))
}

/// Runs an op that picks elements of its first argument.
///
/// libtorch's backward puts the gradient into zeros that are whole on every rank. Here the zeros are placed as the
/// input is. `indices` finds the op's indices, given its results. `put` gets the zeros, the gradient and those indices.
pub(super) fn with_sharded_scatter_backward(
    op: &Op,
    arguments: &[Value],
    label: &Label,
    indices: impl FnOnce(&[Value]) -> Vec<Tensor>,
    put: impl Fn(&Tensor, &Tensor, &[Tensor]) -> Result<Tensor> + Send + 'static,
) -> Result<Option<Values>> {
    let Some((input, sharded)) = differentiated(arguments)? else { return Ok(None) };
    let (layout, mesh) = (sharded.non_fsdp_cuts(|_| true), sharded.mesh().clone());
    if !layout.is_split() {
        return Ok(None);
    }
    let mut results = forward(op, arguments)?;
    let (picked, indices) = (results[0].to_tensor().unwrap_or_default(), indices(&results));
    let backward = move |label: &Label, grad: &Tensor, indices: &[Tensor], _: &[bool]| {
        let local = Tensor::f_zeros(&layout.local_shape(mesh.coords())[..], (grad.f_kind()?, grad.device()))?;
        Ok(vec![Some(put(&tensor::wrap(&local, &mesh, &layout, label)?, grad, indices)?)])
    };
    results[0] = attach(label, picked, &[&input], &indices.iter().collect::<Vec<_>>(), backward)?.into();
    Ok(Some(results))
}

/// Runs a composite op as one call, if its rule `fits` the call and gradients are off. Stages must see each of its pieces.
pub(super) fn whole_if(fits: bool, op: &Op, arguments: &[Value]) -> Result<Option<Values>> {
    let has_owner = |value: &Value| {
        let shard = value.tensor().and_then(|it| it.info().payload::<Shard>());
        shard.is_some_and(|it| it.sharding.has_owner)
    };
    if !fits || grad_enabled() || in_backward() || ffi::is_observed() || arguments.iter().any(has_owner) {
        return Ok(None);
    }
    ffi::below_autograd(|| op.call(arguments.iter().cloned().collect())).map(Some)
}
