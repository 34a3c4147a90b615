//! Above autograd: ops for which libtorch would pick a kernel, or a backward, that cannot stay sharded.

use tch::{Kind, Tensor};

use super::hooks::differentiated;
use crate::Result;
use crate::ffi::autograd::attach;
use crate::ffi::{Op, Value, Values};
use crate::tensor::{self, Sharded};

pub(super) const HOOKED: [&str; 9] = [
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "scaled_dot_product_attention",
    "index.Tensor",
    "index_select",
    "max.dim",
    "min.dim",
    "topk",
    "sort",
];

pub(super) fn takes(name: &str) -> bool {
    HOOKED.iter().any(|hooked| hooked.split('.').next() == Some(name))
}

pub(super) fn run(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    match op.name.as_str() {
        "cudnn_batch_norm" | "miopen_batch_norm" => batch_norm(op, arguments),
        "scaled_dot_product_attention" => attention(arguments),
        _ => differentiated(arguments, |input, sharded| pick(op, arguments, input, &sharded)),
    }
}

/// The vendors' kernels know only their own rank's batch. They take the arguments of libtorch's, which has a rule.
fn batch_norm(op: &Op, arguments: &[Value]) -> Result<Option<Values>> {
    let mut results = Op::call_named("native_batch_norm", arguments.iter().cloned())?;
    let reserve = Tensor::f_empty([0], (Kind::Uint8, results[0].to_tensor().unwrap_or_default().device()))?;
    results.resize(op.returns.len(), reserve.into());
    Ok(Some(results))
}

/// A fused kernel draws its dropout mask by local position. The unfused form draws it as a DTensor.
fn attention(arguments: &[Value]) -> Result<Option<Values>> {
    let ([query, key, value, mask, dropout, causal, scale, grouped], Some(like)) = (arguments, arguments[0].tensor())
    else {
        return Ok(None);
    };
    if dropout.float() == Some(0.0) {
        return Ok(None);
    }
    let mask = match mask.to_tensor() {
        Some(allowed) if allowed.f_kind()? == Kind::Bool => allowed.f_to_kind(like.f_kind()?)?.f_log()?.into(),
        _ => mask.clone(),
    };
    let arguments = [query, key, value, &mask, dropout, causal, &Value::none(), scale, grouped];
    let results = Op::call_named("_scaled_dot_product_attention_math", arguments.into_iter().cloned())?;
    Ok(Some(results.into_iter().take(1).collect()))
}

/// An op that picks elements. libtorch's backward puts the gradient into zeros that are whole on every rank; these
/// are laid out as the input is.
fn pick(op: &'static Op, arguments: &[Value], input: &Tensor, sharded: &Sharded) -> Result<Option<Values>> {
    let layout = sharded.lasting_cuts(|_| true);
    if layout.is_whole() {
        return Ok(None);
    }
    let mut results = tch::no_grad(|| op.call(arguments.iter().cloned().collect()))?;
    let indices = match op.name.as_str() {
        "index" => arguments[1].items(),
        "index_select" => &arguments[2..],
        _ => &results[1..],
    };
    let present: Vec<bool> = indices.iter().map(|index| index.tensor().is_some()).collect();
    let indices: Vec<Tensor> = indices.iter().filter_map(Value::to_tensor).collect();
    let (mesh, dim) = (sharded.mesh().clone(), op.position("dim").and_then(|at| arguments[at].int()).unwrap_or(0));
    let backward = move |grad: &Tensor, indices: &[Tensor], _: &[bool]| {
        let local = Tensor::f_zeros(&layout.local_shape(mesh.coords())[..], (grad.f_kind()?, grad.device()))?;
        let zeros = tensor::wrap(&local, &mesh, &layout)?;
        let kept = |it: &Tensor| if it.dim() < zeros.dim() { it.f_unsqueeze(dim) } else { Ok(it.shallow_clone()) };
        Ok(vec![Some(match op.name.as_str() {
            "index" => {
                let mut indices = indices.iter();
                let indices: Vec<_> = present.iter().map(|&it| if it { indices.next() } else { None }).collect();
                zeros.f_index_put(&indices, grad, true)?
            }
            "index_select" => zeros.f_index_add(dim, &indices[0].f_reshape([indices[0].numel() as i64])?, grad)?,
            _ => zeros.f_scatter(dim, &kept(&indices[0])?, &kept(grad)?)?,
        })])
    };
    let picked = results[0].to_tensor().unwrap_or_default();
    results[0] = attach(picked, &[input], &indices.iter().collect::<Vec<_>>(), backward)?.into();
    Ok(Some(results))
}
