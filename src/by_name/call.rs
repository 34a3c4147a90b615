//! Calls an op by its name.

use tch::Tensor;

use super::infer;
use super::request::{Argument, Family, Request};
use crate::ffi::{Op, Value};
use crate::ops::widened;
use crate::rules::refusal::Names;
use crate::scopes::{self, Move};
use crate::tensor::Sharded;
use crate::{Error, Result};

/// Calls the op of this name through the dispatcher, as the matching tch method would.
///
/// ```
/// # use tch::Tensor;
/// use tch_dtensor::by_name::call;
///
/// let x = Tensor::from_slice(&[1.0f32, 2.0, 3.0]);
/// let sums = call("CumsumExt", &[&x], &[("dim", 0.into())])?;
/// assert_eq!(Vec::<f32>::try_from(&sums[0])?, [1.0, 3.0, 6.0]);
/// # Ok::<(), anyhow::Error>(())
/// ```
pub fn call(name: &str, tensors: &[&Tensor], arguments: &[(&str, Argument)]) -> Result<Vec<Tensor>> {
    if tensors.iter().any(|tensor| !tensor.defined()) {
        return Err(Error::invalid(name, "a tensor is undefined"));
    }
    let request = Request::new(name, tensors.len(), tensors.first().map_or(0, |first| first.dim()), arguments)?;
    let (x, dim) = (tensors[0], request.dims.first().map_or(0, |&dim| dim as i64));
    let Request { reduction, ignore_index, keepdim, dtype, .. } = request;
    let weight = |count: usize| tensors.get(count - 1).filter(|_| tensors.len() == request.family.tensors().1).copied();
    Ok(match request.family {
        Family::CrossEntropy => {
            vec![x.f_cross_entropy_loss(tensors[1], weight(3), reduction, ignore_index, request.smoothing)?]
        }
        Family::NllLoss => vec![x.f_nll_loss_nd(tensors[1], weight(3), reduction, ignore_index)?],
        Family::NllLossForward => call_dispatcher(
            "nll_loss_forward",
            [x.into(), tensors[1].into(), weight(3).into(), reduction.to_int().into(), ignore_index.into()],
        )?,
        Family::NllLossBackward => {
            vec![Tensor::f_nll_loss_backward(
                tensors[1],
                x,
                tensors[2],
                weight(4),
                reduction,
                ignore_index,
                tensors[tensors.len() - 1],
            )?]
        }
        Family::Softmax { log } if request.dims.len() > 1 => vec![softmax_over(name, x, &request, log)?],
        Family::Softmax { log: false } => vec![x.f_softmax(dim, dtype)?],
        Family::Softmax { log: true } => vec![x.f_log_softmax(dim, dtype)?],
        Family::SoftmaxBackward { log: false } => {
            vec![Tensor::f_internal_softmax_backward_data(x, tensors[1], dim, x.f_kind()?)?]
        }
        Family::SoftmaxBackward { log: true } => {
            vec![Tensor::f_internal_log_softmax_backward_data(x, tensors[1], dim, x.f_kind()?)?]
        }
        Family::Cumsum => vec![x.f_cumsum(dim, dtype)?],
        Family::Histc => {
            call_dispatcher("histc", [x.into(), request.bins.into(), request.range.0.into(), request.range.1.into()])?
        }
        Family::Best { max: true, values: true } => <[Tensor; 2]>::from(x.f_max_dim(dim, keepdim)?).into(),
        Family::Best { max: false, values: true } => <[Tensor; 2]>::from(x.f_min_dim(dim, keepdim)?).into(),
        Family::Best { max: true, values: false } => vec![x.f_argmax(dim, keepdim)?],
        Family::Best { max: false, values: false } => vec![x.f_argmin(dim, keepdim)?],
    })
}

fn call_dispatcher(name: &str, arguments: impl IntoIterator<Item = Value>) -> Result<Vec<Tensor>> {
    Ok(Op::call_named(name, arguments)?.iter().filter_map(Value::to_tensor).collect())
}

/// libtorch has no softmax over several dims. So the scopes check this call as a whole, and are suspended for its ops.
fn softmax_over(name: &str, x: &Tensor, request: &Request, log: bool) -> Result<Tensor> {
    if let Some(sharded) = Sharded::of(x)? {
        let layout = sharded.layout();
        let names = Names { operands: vec![sharded.describe()], axes: sharded.mesh().names() };
        if let Some((axis, _)) = layout.cuts().find(|(_, cut)| request.dims.contains(&cut.dim)) {
            scopes::check(name, Move::AcrossShards, &names.refusal(&names.fact(0, &layout, axis), 0, &layout))?;
        }
        if !scopes::allows(name, Move::Operand) {
            infer::checked_layouts(name, request, vec![layout], &names)?;
        }
        sharded.reduce("")?;
    }
    scopes::suspended(|| {
        let dims: Vec<i64> = request.dims.iter().map(|&dim| dim as i64).collect();
        let kind = request.dtype.unwrap_or(x.f_kind()?);
        let x = widened(&x.f_to_kind(kind)?)?;
        if !x.f_is_floating_point()? {
            return Err(Error::invalid(name, format!("it needs a floating-point dtype, not {kind:?}")));
        }
        // Subtract the maximum first: next to a large maximum, the logarithm of the sum would be rounded away.
        let x = if x.numel() == 0 { x } else { x.f_sub(&x.f_detach()?.f_amax(&dims[..], true)?)? };
        let logs = x.f_sub(&x.f_logsumexp(&dims[..], true)?)?;
        Ok(if log { logs } else { logs.f_exp()? }.f_to_kind(kind)?)
    })
}
