//! Products on the CPU, where libtorch's own choice of kernel can be slow.
//!
//! - libtorch gives f32 to MKL, which leaves AVX-512 unused on AMD's CPUs. oneDNN, which libtorch also contains, uses
//!   it.
//! - On a CPU with no instructions for bf16 or f16, libtorch is many times slower in those dtypes than in f32.
//!
//! The choice follows from the CPU and the shapes, and never from a timing, so replicas get the same bits.

use tch::{Device, Kind, Tensor};

use super::cpu::{CPU, OneDnn};
use super::entry::one;
use crate::ffi::devices::{is_narrow, onednn_linear, onednn_product};
use crate::ffi::{Info, Op, Parameter, Value, Values, is_fake_mode, on_local_tensors};
use crate::{Error, Result};

/// With fewer elements in all operands together, inspecting a product costs more than a faster kernel could save.
const FEWEST_ELEMENTS: i64 = 2048;
/// oneDNN compiles a kernel for each shape, and takes some microseconds to find it again. That pays from this many
/// multiplications on, if no side of the product is shorter than [`SHORTEST_SIDE`].
const FEWEST_MULTIPLICATIONS: i64 = 1 << 22;
const SHORTEST_SIDE: i64 = 16;

/// The number of elements in the smallest product that is worth inspecting.
pub(crate) fn fewest_elements() -> Result<i64> {
    CPU.check()?;
    Ok(if CPU.onednn == OneDnn::All { 0 } else { FEWEST_ELEMENTS })
}

/// Whether products in this dtype are faster by way of f32.
pub(super) fn lacks_instructions(kind: Kind, device: Device) -> bool {
    device == Device::Cpu && is_narrow(kind) && !if kind == Kind::Half { CPU.has_f16 } else { CPU.has_bf16 }
}

/// Whether oneDNN is to multiply `[m, k]` by `[k, n]`.
pub(super) fn prefers_onednn(kind: Kind, device: Device, sides: [i64; 3]) -> bool {
    let reach = |shortest: i64| kind == Kind::Float && device == Device::Cpu && sides.iter().all(|&it| it >= shortest);
    match CPU.onednn {
        _ if is_fake_mode() => false,
        OneDnn::Large => {
            reach(SHORTEST_SIDE) && sides.into_iter().fold(1, i64::saturating_mul) >= FEWEST_MULTIPLICATIONS
        }
        OneDnn::All => reach(1),
        OneDnn::None => false,
    }
}

/// Writes or adds the product of two plain matrices to `out`, on any device.
pub(super) fn multiply_into(out: &Tensor, a: &Tensor, b: &Tensor, add: bool) -> Result<()> {
    let ((m, k), (_, n)) = (a.size2()?, b.size2()?);
    if out.is_contiguous() && prefers_onednn(out.f_kind()?, out.device(), [m, k, n]) {
        return by_onednn(out, a, b, add);
    }
    Ok(if add { out.shallow_clone().f_addmm_(a, b) } else { a.f_mm_out(out, b) }.map(drop)?)
}

fn by_onednn(out: &Tensor, a: &Tensor, b: &Tensor, add: bool) -> Result<()> {
    if CPU.wide_vectors {
        return onednn_product(a, b, out, add);
    }
    // Only `TCH_DTENSOR_ONEDNN=1` leads here. Without AVX-512, libtorch reaches oneDNN's f32 product only as a linear
    // layer.
    if out.dim() == 3 {
        for batch in 0..out.size()[0] {
            by_onednn(&out.f_get(batch)?, &a.f_get(batch)?, &b.f_get(batch)?, add)?;
        }
        return Ok(());
    }
    let product = onednn_linear(a, &b.f_tr()?.f_contiguous()?)?;
    let mut out = out.shallow_clone();
    Ok(if add { out.f_add_(&product).map(drop) } else { out.f_copy_(&product) }?)
}

/// For `mm`, `bmm` and `addmm`. An invalid call is left to libtorch, which raises its own error.
pub(super) fn matrix_product(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let operands: Vec<Tensor> = arguments.iter().filter_map(Value::to_tensor).collect();
    let ([addends @ .., a, b], Some(Kind::Float)) = (&operands[..], common_kind(&operands)) else {
        return in_f32(op, arguments);
    };
    let (left, right, dims) = (a.size(), b.size(), if op.name == "bmm" { 3 } else { 2 });
    let ([batch @ .., m, k], [same_batch @ .., same_k, n]) = (&left[..], &right[..]) else { return Ok(None) };
    let shape = [batch, &[*m, *n]].concat();
    let fits = left.len() == dims && (batch, k) == (same_batch, same_k) && !shape.contains(&0);
    let unscaled = arguments[operands.len()..].iter().all(|factor| factor.float() == Some(1.0));
    if !(on_local_tensors() && fits && unscaled && prefers_onednn(Kind::Float, Device::Cpu, [*m, *k, *n])) {
        return Ok(None);
    }
    let mut out = Tensor::f_empty(&shape, (Kind::Float, Device::Cpu))?;
    for addend in addends {
        if out.f_copy_(addend).is_err() {
            return Ok(None);
        }
    }
    by_onednn(&out, a, b, !addends.is_empty())?;
    one(out)
}

/// The dtype of the operands, if all have the same dtype and are strided CPU tensors.
fn common_kind(operands: &[Tensor]) -> Option<Kind> {
    let kind = operands.first()?.f_kind().ok()?;
    operands
        .iter()
        .all(|it| Info::of(it).is_some_and(|it| it.is_strided_on_cpu()) && it.f_kind().is_ok_and(|it| it == kind))
        .then_some(kind)
}

/// Computes in f32 if the CPU has no instructions for the operands' dtype, and rounds the results once.
pub(super) fn in_f32(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    by_way_of_f32(op, arguments, |kind| lacks_instructions(kind, Device::Cpu))
}

/// As [`in_f32`], and always for local tensors on AMD's CPUs. Attention multiplies small blocks. On those CPUs MKL
/// emulates such products in bf16 and f16, and oneDNN takes longer to set one up than to compute it.
pub(super) fn attention(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let is_slow = |kind| lacks_instructions(kind, Device::Cpu) || is_narrow(kind) && CPU.is_amd && on_local_tensors();
    by_way_of_f32(op, arguments, is_slow)
}

/// As [`in_f32`], and always for f16. Autocast casts an LSTM's operands down on any CPU, and oneDNN may have no f16
/// LSTM kernel even where it has f16 products.
pub(super) fn lstm_layer(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    by_way_of_f32(op, arguments, |kind| kind == Kind::Half || kind == Kind::BFloat16 && !CPU.has_bf16_lstm)
}

fn by_way_of_f32(op: &'static Op, arguments: &[Value], is_slow: impl Fn(Kind) -> bool) -> Result<Option<Values>> {
    // Even with bf16 or f16 operands, attention's logsumexp and mask are f32, and an LSTM's workspace is bytes.
    let is_narrowed = |parameter: &Parameter| !["logsumexp", "attn_mask", "workspace"].contains(&&*parameter.name);
    let narrow = arguments.iter().zip(&op.arguments).filter(|(_, parameter)| is_narrowed(parameter));
    let operands: Vec<Tensor> = narrow.filter_map(|(value, _)| value.to_tensor()).collect();
    let Some(kind) = common_kind(&operands).filter(|&kind| is_slow(kind)) else { return Ok(None) };
    let cast = |value: &Value, from: Kind, to: Kind| match value.to_tensor().filter(|it| it.kind() == from) {
        Some(tensor) => Ok(tensor.f_to_kind(to)?.into()),
        None => Ok::<_, Error>(value.clone()),
    };
    let mut results = op.call(arguments.iter().map(|it| cast(it, kind, Kind::Float)).collect::<Result<_>>()?)?;
    for (result, _) in results.iter_mut().zip(&op.returns).filter(|(_, parameter)| is_narrowed(parameter)) {
        *result = cast(result, Kind::Float, kind)?;
    }
    Ok(Some(results))
}
