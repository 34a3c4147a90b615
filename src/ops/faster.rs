//! Products on the CPU, where libtorch's own choice of kernel can be slow.
//!
//! - libtorch gives f32 to MKL, which leaves AVX-512 unused on AMD's CPUs. oneDNN, which libtorch also contains, uses
//!   it. Without AVX-512, the crate's [own kernel](super::gemm) is the fastest.
//! - On a CPU with no instructions for bf16 or f16, libtorch is many times slower in those dtypes than in f32.
//! - For a few rows, as in decoding, the crate's [own kernel](super::gemv) reads the matrix faster.
//!
//! The choice follows from the CPU and the shapes, and never from a timing, so replicas get the same bits.

use tch::{Device, Kind, Tensor};

use super::cpu::{CPU, OneDnn};
use super::entry::one;
use super::{gemm, gemv};
use crate::ffi::devices::{is_narrow, onednn_linear, onednn_product};
use crate::ffi::{Info, Op, Parameter, Value, Values, is_fake_mode, on_local_tensors};
use crate::{Error, Result};

/// With fewer elements in all operands together, inspecting a product costs more than a faster kernel could save.
const FEWEST_ELEMENTS: i64 = 2048;
/// Another kernel takes some microseconds to set up. That pays from this many multiplications on, if no side of the
/// product is shorter than [`SHORTEST_SIDE`].
const FEWEST_MULTIPLICATIONS: i64 = 1 << 22;
const SHORTEST_SIDE: i64 = 16;
/// The kernel for a few rows takes up to so many, if the matrix has enough elements to pay for the call.
pub(super) const FEW_ROWS: i64 = 8;
const SMALLEST_MATRIX: i64 = 1 << 15;

/// The number of elements in the smallest product that is worth inspecting.
pub(crate) fn fewest_elements() -> Result<i64> {
    CPU.check()?;
    Ok(if CPU.onednn == OneDnn::All { 0 } else { FEWEST_ELEMENTS })
}

/// Whether products in this dtype are faster by way of f32. A simulation counts the same work on every CPU.
pub(super) fn lacks_instructions(kind: Kind, device: Device) -> bool {
    let has_instructions = if kind == Kind::Half { CPU.has_f16 } else { CPU.has_bf16 };
    device == Device::Cpu && is_narrow(kind) && !has_instructions && !is_fake_mode()
}

/// What multiplies in place of libtorch's choice. The first two give f32, and the last the operands' dtype.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kernel {
    OneDnn,
    Own,
    FewRows,
}

impl Kernel {
    /// The kernel for `[m, k]` times `[k, n]` in this dtype, if libtorch's own is slower.
    pub(super) fn of(kind: Kind, device: Device, sides: [i64; 3]) -> Option<Self> {
        if device != Device::Cpu || sides.contains(&0) || is_fake_mode() {
            return None;
        }
        let [rows, depth, columns] = sides;
        let has_few_rows = rows <= FEW_ROWS && depth.saturating_mul(columns) >= SMALLEST_MATRIX;
        if has_few_rows && CPU.own_gemv && CPU.onednn != OneDnn::All && matches!(kind, Kind::Float | Kind::BFloat16) {
            return Some(Self::FewRows);
        }
        let is_large = sides.iter().all(|&side| side >= SHORTEST_SIDE)
            && sides.into_iter().fold(1, i64::saturating_mul) >= FEWEST_MULTIPLICATIONS;
        let widens = kind == Kind::BFloat16 && lacks_instructions(kind, device);
        match CPU.onednn {
            OneDnn::All => (kind == Kind::Float).then_some(Self::OneDnn),
            OneDnn::Large => (kind == Kind::Float && is_large).then_some(Self::OneDnn),
            OneDnn::None => (CPU.own_gemm && is_large && (kind == Kind::Float || widens)).then_some(Self::Own),
        }
    }

    /// Writes or adds the product of two plain matrices, or batches of them, to a contiguous `out`.
    fn run(self, out: &Tensor, a: &Tensor, b: &Tensor, add: bool) -> Result<()> {
        if self == Self::OneDnn && CPU.wide_vectors {
            return onednn_product(a, b, out, add);
        }
        if out.dim() == 3 {
            for batch in 0..out.size()[0] {
                self.run(&out.f_get(batch)?, &a.f_get(batch)?, &b.f_get(batch)?, add)?;
            }
            return Ok(());
        }
        if self == Self::Own {
            return gemm::multiply(out, a, b, add);
        }
        if self == Self::FewRows {
            return gemv::multiply(out, a, b, false, add);
        }
        // Only `TCH_DTENSOR_ONEDNN=1` leads here. Without AVX-512, libtorch reaches oneDNN's f32 product only as a linear
        // layer.
        let product = onednn_linear(a, &b.f_tr()?.f_contiguous()?)?;
        let mut out = out.shallow_clone();
        Ok(if add { out.f_add_(&product).map(drop) } else { out.f_copy_(&product) }?)
    }
}

/// Writes or adds the product of two plain matrices to `out`, on any device.
pub(super) fn multiply_into(out: &Tensor, a: &Tensor, b: &Tensor, add: bool) -> Result<()> {
    let ((m, k), (_, n), kind) = (a.size2()?, b.size2()?, out.f_kind()?);
    match Kernel::of(kind, out.device(), [m, k, n]).filter(|_| kind == Kind::Float && out.is_contiguous()) {
        Some(kernel) => kernel.run(out, a, b, add),
        None => Ok(if add { out.shallow_clone().f_addmm_(a, b) } else { a.f_mm_out(out, b) }.map(drop)?),
    }
}

/// For `mm`, `bmm` and `addmm`. An invalid call is left to libtorch, which raises its own error.
pub(super) fn matrix_product(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let operands: Vec<Tensor> = arguments.iter().filter_map(Value::to_tensor).collect();
    let ([addends @ .., a, b], Some(kind)) = (&operands[..], common_kind(&operands)) else { return Ok(None) };
    let (left, right, dims) = (a.size(), b.size(), if op.name == "bmm" { 3 } else { 2 });
    let ([batch @ .., m, k], [same_batch @ .., same_k, n]) = (&left[..], &right[..]) else { return Ok(None) };
    let shape = [batch, &[*m, *n]].concat();
    let fits = left.len() == dims && (batch, k) == (same_batch, same_k) && !shape.contains(&0);
    let unscaled = arguments[operands.len()..].iter().all(|factor| factor.float() == Some(1.0));
    // A program's plain f32 tensors keep libtorch's results.
    let is_ours = on_local_tensors() || kind != Kind::Float;
    let Some(kernel) = Kernel::of(kind, Device::Cpu, [*m, *k, *n]).filter(|_| fits && unscaled && is_ours) else {
        return in_f32(op, arguments);
    };
    let mut out = Tensor::f_empty(&shape, (if kernel == Kernel::FewRows { kind } else { Kind::Float }, Device::Cpu))?;
    for addend in addends {
        if out.f_copy_(addend).is_err() {
            return Ok(None);
        }
    }
    kernel.run(&out, a, b, !addends.is_empty())?;
    one(out.f_to_kind(kind)?)
}

/// For a `linear` that [stays whole](super::entry::EntryBuilder::whole_in_inference). Only a few rows gain from skipping its pieces.
pub(super) fn linear(_: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let operands: Vec<Tensor> = arguments.iter().filter_map(Value::to_tensor).collect();
    let ([input, weight, bias @ ..], Some(kind)) = (&operands[..], common_kind(&operands)) else { return Ok(None) };
    let (mut shape, Ok((outputs, inputs))) = (input.size(), weight.size2()) else { return Ok(None) };
    let fits = shape.pop() == Some(inputs) && bias.iter().all(|it| it.size() == [outputs]);
    if !fits || Kernel::of(kind, Device::Cpu, [shape.iter().product(), inputs, outputs]) != Some(Kernel::FewRows) {
        return Ok(None);
    }
    shape.push(outputs);
    let mut out = Tensor::f_empty(&shape, (kind, Device::Cpu))?;
    for bias in bias {
        out.f_copy_(bias)?;
    }
    gemv::multiply(&out, input, weight, true, !bias.is_empty())?;
    one(out)
}

/// The dtype of the operands, if all have the same dtype and are strided CPU tensors.
pub(super) fn common_kind(operands: &[Tensor]) -> Option<Kind> {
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
