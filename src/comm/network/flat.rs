//! Flat views of contiguous tensors, as elements or as bytes, and their local reduction.

use tch::{Kind, Tensor};

use crate::{Reduce, Result};

/// Reduces the consecutive parts of `all`, each as long as `out`, in order.
pub(super) fn reduce(all: &Tensor, op: Reduce, out: &Tensor) -> Result<()> {
    if out.numel() == 0 {
        return Ok(());
    }
    if all.f_is_complex()? {
        // libtorch's complex sum multiplies by one, which spreads a NaN to the other component.
        return reduce(&flat(&all.f_view_as_real()?)?, op, &flat(&out.f_view_as_real()?)?);
    }
    let wide = match all.f_kind()? {
        Kind::Half | Kind::BFloat16 => Kind::Float,
        dtype => dtype,
    };
    let parts = all.f_split(out.numel() as i64, 0)?;
    let mut total = parts[0].f_to_kind(wide)?;
    for part in &parts[1..] {
        total = match op {
            Reduce::Sum => total.f_add_(part)?,
            Reduce::Max => total.f_maximum(part)?,
            Reduce::Min => total.f_minimum(part)?,
        };
    }
    Ok(out.shallow_clone().f_copy_(&total)?)
}

/// A contiguous tensor's elements, outside autograd and with a version counter of their own.
pub(super) fn flat(t: &Tensor) -> Result<Tensor> {
    Ok(t.f_data()?.f_as_strided([t.numel() as i64], [1], None)?)
}

pub(super) fn bytes(t: &Tensor) -> Result<Tensor> {
    Ok(flat(t)?.f_view_dtype(Kind::Uint8)?)
}

/// Counts of `t`'s elements, in bytes.
pub(super) fn lengths(counts: &[usize], t: &Tensor) -> Result<Vec<i64>> {
    let element = t.f_kind()?.elt_size_in_bytes();
    Ok(counts.iter().map(|count| (count * element) as i64).collect())
}
