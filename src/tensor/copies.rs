//! Helpers for plain tensors: copies with given strides, and names of dtypes.

use tch::{Kind, Tensor};

use crate::Result;
use crate::ffi::{self, Geometry, Info, Op, Value};
use crate::layout::strides;

/// Whether a tensor has the strides and the offset of `geometry`.
fn conforms(info: &Info, geometry: &Geometry) -> bool {
    info.offset() == geometry.offset && strides::equivalent(&geometry.shape, info.strides(), &geometry.strides)
}

/// `tensor`, or a copy of it if it lacks the strides or the offset of `geometry`.
pub(crate) fn conform(tensor: &Tensor, geometry: &Geometry) -> Result<Tensor> {
    match Info::of(tensor) {
        Some(info) if !conforms(&info, geometry) => copy_as(tensor, geometry),
        _ => Ok(tensor.shallow_clone()),
    }
}

/// A copy of `tensor` with exactly these strides and this offset.
pub(crate) fn copy_as(tensor: &Tensor, geometry: &Geometry) -> Result<Tensor> {
    let Geometry { shape, strides, offset } = geometry;
    let memory = tensor.f_new_empty([geometry.elements() as i64], (tensor.f_kind()?, tensor.device()))?;
    let copy = ffi::alias(&memory.f_as_strided(&shape[..], &strides[..], *offset)?, None)?;
    copy_into(&copy, tensor)?;
    Ok(copy)
}

/// Zeros on this device, or else on that of `like`. The dtype is libtorch's number, so tch need have no name for it.
pub(crate) fn new_zeros(like: &Value, shape: &[i64], dtype: i8, device: Option<&Value>) -> Result<Tensor> {
    let device = device.map_or_else(Value::none, Value::clone);
    let arguments = [like.clone(), shape.into(), i64::from(dtype).into(), Value::none(), device, Value::none()];
    Ok(Op::call_named("new_zeros", arguments)?[0].to_tensor().unwrap_or_default())
}

/// `copy_`, also into a broadcast tensor, whose repeats `source` must agree on.
pub(super) fn copy_into(target: &Tensor, source: &Tensor) -> Result<()> {
    let (mut narrowed, mut source) = (target.shallow_clone(), source.shallow_clone());
    for (dim, (size, stride)) in target.size().into_iter().zip(target.stride()).enumerate() {
        if size > 1 && stride == 0 {
            (narrowed, source) = (narrowed.f_narrow(dim as i64, 0, 1)?, source.f_narrow(dim as i64, 0, 1)?);
        }
    }
    Ok(narrowed.f_copy_(&source)?)
}

/// New memory's `values`, lazily conjugated or negated as `like` is. libtorch picks its next ops by those marks.
pub(crate) fn marked_like(values: Tensor, like: &Tensor) -> Result<Tensor> {
    let (conjugated, negated) = (like.f_is_conj()?, like.f_is_neg()?);
    let Some(geometry) = Info::of(&values).map(|info| info.geometry()).filter(|_| conjugated || negated) else {
        return Ok(values);
    };
    let mut marked = copy_as(&values, &geometry)?;
    if conjugated {
        marked = marked.f_internal_conj()?;
    }
    if negated {
        marked = marked.f_internal_neg_view()?;
    }
    copy_into(&marked, &values)?;
    ffi::alias(&marked, None)
}

/// The element type as Rust spells it.
pub(crate) fn dtype_name(tensor: &Tensor) -> String {
    match tensor.f_kind() {
        Ok(Kind::Float) => "f32".into(),
        Ok(Kind::Double) => "f64".into(),
        Ok(Kind::Half) => "f16".into(),
        Ok(Kind::BFloat16) => "bf16".into(),
        Ok(Kind::Int64) => "i64".into(),
        Ok(Kind::Int) => "i32".into(),
        Ok(kind) => format!("{kind:?}").to_lowercase(),
        Err(_) => "tensor".into(),
    }
}
