//! Keeps a leaf's gradient placed as the leaf is.

use tch::Tensor;

use super::fsdp::{self, Gradient};
use super::{overlap, pipeline};
use crate::Result;
use crate::ffi::autograd::{GradHook, grad_enabled, hook_grad};
use crate::ffi::{Geometry, Info};
use crate::layout::{Axes, strides};
use crate::tensor::convert::redistribute;
use crate::tensor::{Sharded, copy_as};

/// `grad`, dense and cut as `leaf` is, under the name of that variable's gradient.
pub(crate) fn placed_like(leaf: &Sharded, grad: &Tensor) -> Result<Tensor> {
    let grad = dense(leaf, grad)?;
    let target = leaf.layout().for_leaf_gradient(&Sharded::on(&grad, leaf.mesh(), "backward")?.layout());
    for (axis, _) in target.partials() {
        leaf.shard.memory.add_data_parallel_axis(axis);
    }
    named(leaf, redistribute(&grad, leaf.mesh(), &target)?)
}

fn dense(leaf: &Sharded, grad: &Tensor) -> Result<Tensor> {
    let is_dense = Info::of(grad).is_some_and(|info| info.is_strided());
    named(leaf, if is_dense { grad.shallow_clone() } else { grad.f_to_dense(None, false)? })
}

fn named(leaf: &Sharded, grad: Tensor) -> Result<Tensor> {
    if let Some(it) = Sharded::of(&grad)?.filter(|it| !it.shard.memory.name().is_variable()) {
        it.shard.memory.set_name(leaf.shard.memory.name().gradient());
    }
    Ok(grad)
}

/// `grad` in a form that autograd keeps as it is. Autograd would copy a gradient that is `shared` or has other strides than `leaf`, and
/// that copy would do the pending reductions.
fn ready_to_keep(leaf: &Sharded, grad: Tensor, shared: bool) -> Result<Tensor> {
    let Some(source) = Sharded::of(&grad)?.filter(|it| !it.shard.pending().is_empty() && !grad_enabled()) else {
        return Ok(grad);
    };
    let (order, Geometry { shape, strides: has, .. }) = (leaf.geometry.order(), &source.geometry);
    if !shared && strides::equivalent(shape, has, &strides::dense(shape, &order)) {
        return Ok(grad);
    }
    let terms = source.terms("backward")?;
    let terms = copy_as(&terms, &Geometry::dense(&terms.size(), &order))?;
    let (local, label) = (source.rounded(&terms)?, source.label("backward"));
    let copy = Sharded::new(&local, source.mesh(), &source.layout(), &order, Axes::NONE, &label)?;
    copy.shard.keep_wide_terms(&terms)?;
    Ok(copy.into_tensor())
}

/// Has every gradient of `leaf` placed as the leaf is at the time.
pub(crate) fn shard_gradient(leaf: &Tensor) -> Result<()> {
    struct LikeLeaf;
    impl GradHook for LikeLeaf {
        fn apply(leaf: &Tensor, grad: &Tensor, shared: bool) -> Result<Option<Tensor>> {
            let Some(sharded) = Sharded::of(leaf)? else { return Ok(Some(grad.shallow_clone())) };
            let memory = &sharded.shard.memory;
            if memory.name().is_variable() {
                sharded.mesh().world().compare_in_backward(memory.clone())?;
            }
            if pipeline::take_gradient(leaf, grad, || placed_like(&sharded, grad))? {
                return Ok(None);
            }
            overlap::before_gradient(leaf, grad)?;
            let grad = dense(&sharded, grad)?;
            let placed = match fsdp::take_gradient(leaf, &sharded, &grad)? {
                Gradient::Taken => return Ok(None),
                Gradient::Kept => grad,
                Gradient::Left => placed_like(&sharded, &grad)?,
            };
            Ok(Some(if leaf.grad().defined() { placed } else { ready_to_keep(&sharded, placed, shared)? }))
        }
    }
    if leaf.f_is_floating_point()? || leaf.f_is_complex()? { hook_grad::<LikeLeaf>(leaf) } else { Ok(()) }
}
