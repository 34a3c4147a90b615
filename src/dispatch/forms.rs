//! `out=` ops and in-place views, by way of their functional forms.

use tch::{Kind, Tensor};

use crate::Result;
use crate::ffi::autograd::grad_enabled;
use crate::ffi::{Exclusive, Info, Op, Value, Values};
use crate::layout::strides;
use crate::ops::{How, OpSpec};
use crate::tensor::convert::placed;
use crate::tensor::{Sharded, label_of};

/// `t_` and its kin: the wrapper becomes its own view.
pub(super) fn reshape_in_place(view: &Op, arguments: &mut [Value]) -> Result<Values> {
    let viewed = view.call(arguments.iter().cloned().collect())?;
    let target = arguments[0].to_tensor().unwrap_or_default();
    Exclusive::arguments(arguments).adopt(&target, &viewed[0].to_tensor().unwrap_or_default())?;
    Ok(arguments[..1].iter().cloned().collect())
}

/// `None` where the outputs' dtypes could change what the op computes, so that only the op itself can tell.
pub(super) fn write_out(op: &'static Op, functional: &Op, arguments: &mut [Value]) -> Result<Option<Values>> {
    let (inputs, outs) = arguments.split_at(functional.arguments.len());
    let mut inputs: Values = inputs.iter().cloned().collect();
    // What is drawn for a DTensor comes from the world's stream, even if every input is plain.
    if op.random
        && let Some(first) = inputs.first().and_then(Value::to_tensor)
        && let Some((mesh, ..)) = outs.iter().filter_map(Value::tensor).find_map(|out| placed(&out))
        && Sharded::of(&first)?.is_none()
    {
        let label = label_of(&mesh, &op.name, 0, &[&first], &[])?;
        inputs[0] = Sharded::labelled(&first, &mesh, &label)?.into_tensor().into();
    }
    let results = functional.call(inputs)?;
    let tensors = |values: &[Value]| values.iter().map(Value::to_tensor).collect::<Option<Vec<Tensor>>>();
    let (Some(targets), Some(results)) = (tensors(outs), tensors(&results)) else { return Ok(None) };
    let floating = |kind: Kind| matches!(kind, Kind::Half | Kind::BFloat16 | Kind::Float | Kind::Double);
    for (target, result) in targets.iter().zip(&results) {
        let (to, from) = (target.f_kind()?, result.f_kind()?);
        if to != from && !(op.pointwise && floating(to) && (floating(from) || from == Kind::Bool)) {
            return Ok(None);
        }
    }
    let outs: Values = outs.iter().cloned().collect();
    let exclusive = Exclusive::arguments(arguments);
    for (target, result) in targets.into_iter().zip(results) {
        store(target, &result, &exclusive)?;
    }
    Ok(Some(outs))
}

/// Writes a result into an `out` argument, which takes its shape.
fn store(mut target: Tensor, result: &Tensor, exclusive: &Exclusive) -> Result<()> {
    if target.size() != result.size() {
        // Resizing keeps the storage for the target's views. An empty or sharded target has none to keep.
        let replaced = Sharded::of(&target)?.is_some_and(|it| it.shard.buffer.is_some() || target.numel() == 0);
        if replaced && Sharded::of(result)?.is_some() {
            return exclusive.adopt(&target, &result.f_to_kind(target.f_kind()?)?);
        }
        let order = Info::of(result).map(|info| info.geometry().order()).unwrap_or_default();
        target = target.f_resize_(result.size())?.f_as_strided_(
            result.size(),
            &strides::dense(&result.size(), &order)[..],
            None,
        )?;
    }
    Ok(target.f_copy_(result)?)
}

/// An `out=` op that libtorch composes of others, above autograd.
///
/// For a tensor subclass some of those leave `out` as it is, and return a new tensor in its place. Others hand it to a
/// kernel directly. So the functional form is tried first.
pub(super) fn write_out_by_pieces(spec: &OpSpec, arguments: &mut [Value]) -> Result<Values> {
    let tensors = || arguments.iter().flat_map(Value::items).filter_map(Value::tensor);
    // With a gradient, only the op knows whether it is an error.
    if let How::Out(functional) = spec.how
        && !(grad_enabled() && tensors().any(|tensor| tensor.requires_grad()))
        && let Some(outs) = write_out(spec.op, functional, arguments)?
    {
        return Ok(outs);
    }
    let mut results = spec.op.decompose(arguments)?;
    for (result, returned) in results.iter_mut().zip(&spec.returned) {
        let Some((made, out)) = result.to_tensor().zip(returned.and_then(|index| arguments[index].to_tensor())) else {
            continue;
        };
        if Info::of(&made).map(|info| info.identity()) != Info::of(&out).map(|info| info.identity()) {
            *result = Value::from(&out);
            store(out, &made, &Exclusive::arguments(arguments))?;
        }
    }
    Ok(results)
}
