//! Brings a tensor into the form that a back end takes, and compares it with a replica.

use tch::{Device, Kind, Tensor};

use crate::{Error, Reduce, Result};

/// The dtype in which back ends reduce this one.
pub(super) fn reducible(dtype: Kind, op: Reduce) -> Result<Kind> {
    use Kind::*;
    match dtype {
        Bool | Uint8 | Int8 | Int16 | Int | Int64 | Half | BFloat16 | Float | Double => Ok(dtype),
        ComplexHalf | ComplexFloat | ComplexDouble if op == Reduce::Sum => Ok(dtype),
        Float8e5m2 | Float8e4m3fn | Float8e5m2fnuz | Float8e4m3fnuz => Ok(Float),
        _ => Err(Error::invalid("reduce", format!("{op:?} is not defined for {dtype:?}"))),
    }
}

pub(super) fn is_dense(t: &Tensor, dtype: Kind, device: Device) -> Result<bool> {
    Ok(t.is_contiguous() && t.f_kind()? == dtype && t.device() == device && !t.f_is_conj()? && !t.f_is_neg()?)
}

/// `t` itself if its memory holds its values in row-major order with this dtype and device, or else such a copy.
pub(super) fn dense(t: &Tensor, dtype: Kind, device: Device) -> Result<Tensor> {
    if is_dense(t, dtype, device)? {
        return Ok(t.shallow_clone());
    }
    let mut copy = Tensor::f_empty(t.size(), (dtype, device))?;
    copy.f_copy_(&t.f_data()?)?;
    Ok(copy)
}

/// Lets `f` overwrite `t`, by way of a dense copy if `t` is not dense with this dtype and device.
pub(super) fn in_place(t: &Tensor, dtype: Kind, device: Device, f: impl FnOnce(&Tensor) -> Result<()>) -> Result<()> {
    if is_dense(t, dtype, device)? {
        return f(t);
    }
    let result = dense(t, dtype, device)?;
    f(&result)?;
    // `data` is outside autograd and has a version counter of its own.
    let (mut target, mut source) = (t.f_data()?, result.shallow_clone());
    // All slices of an expanded dim share their memory, so one is written, and the others must equal it.
    for (dim, _) in t.stride().into_iter().enumerate().filter(|&(dim, stride)| stride == 0 && t.size()[dim] > 1) {
        (target, source) = (target.f_narrow(dim as i64, 0, 1)?, source.f_narrow(dim as i64, 0, 1)?);
    }
    if target.numel() < t.numel() && bytes(&source.f_expand_as(&result)?)? != bytes(&result)? {
        return Err(Error::invalid("collective", "the result does not fit into an expanded tensor; copy it first"));
    }
    Ok(target.f_copy_(&source)?)
}

pub(super) fn bytes(t: &Tensor) -> Result<Vec<u8>> {
    let mut bytes = vec![0; t.numel() * t.f_kind()?.elt_size_in_bytes()];
    dense(t, t.f_kind()?, Device::Cpu)?.f_copy_data_u8(&mut bytes, t.numel())?;
    Ok(bytes)
}

/// True if kernels on this tensor's dtype give the same bits on every run, on any device.
pub(super) fn is_exact(t: &Tensor) -> Result<bool> {
    Ok(!t.f_is_floating_point()? && !t.f_is_complex()?)
}

/// True if two replicas differ by no more than CUDA's atomics can explain. Atomics add their terms in any order.
pub(super) fn is_near(a: &Tensor, b: &Tensor) -> Result<bool> {
    let share = if matches!(a.f_kind()?, Kind::Half | Kind::BFloat16) { 1.0 / 32.0 } else { 1e-3 };
    let wide = if a.f_is_complex()? { Kind::ComplexDouble } else { Kind::Double };
    let (a, b) = (a.f_to_kind(wide)?, b.f_to_kind(wide)?);
    let largest = b.f_abs()?.f_nan_to_num(0.0, 0.0, 0.0)?.f_max()?.f_double_value(&[])?;
    Ok(a.f_allclose(&b, 0.0, share * largest, true)?)
}
