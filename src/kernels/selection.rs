//! Max and min with their global index. Each rank offers one candidate per row.

use tch::{Kind, Tensor};

use super::{Site, identity};
use crate::tensor::movement::index_tensor;
use crate::{Reduce, Result};

pub(super) fn with_index(site: &Site) -> Result<Vec<Tensor>> {
    let (x, shape) = (site.first(), site.result_shape());
    let op = if site.op.name.ends_with("max") { Reduce::Max } else { Reduce::Min };
    let best = |x: &Tensor, dim| if op == Reduce::Max { x.f_max_dim(dim, false) } else { x.f_min_dim(dim, false) };
    let (value, index) = if x.numel() == 0 {
        (
            identity(op, &shape, x.f_kind()?, x.device())?,
            Tensor::f_full(&shape[..], i64::MAX, (Kind::Int64, x.device()))?,
        )
    } else {
        let dims = site.dims();
        let (value, index) = if let [dim] = dims[..] { best(&x, dim)? } else { best(&x.f_flatten(0, -1)?, 0)? };
        (value.f_reshape(&shape[..])?, global_index(site, &x, &dims, index)?.f_reshape(&shape[..])?)
    };

    // Values travel beside the indices as the bits of a 64-bit number, which every dtype fits exactly.
    let wide = if x.f_is_floating_point()? { Kind::Double } else { Kind::Int64 };
    let all = site.stack(&Tensor::f_stack(&[value.f_to_kind(wide)?.f_view_dtype(Kind::Int64)?, index], 0)?)?;
    // In index order, the op breaks ties and picks among NaNs as it does on one device.
    let (indices, order) = all.f_select(1, 1)?.f_sort(0, false)?;
    let (value, winner) = best(&all.f_select(1, 0)?.f_gather(0, &order, false)?.f_view_dtype(wide)?, 0)?;
    let index = indices.f_gather(0, &winner.f_unsqueeze(0)?, false)?.f_squeeze_dim(0)?;
    Ok(if site.op.returns.len() == 1 { vec![index] } else { vec![value, index] })
}

/// The row-major position over the global `dims` of a row-major position over the local ones.
fn global_index(site: &Site, x: &Tensor, dims: &[i64], mut local: Tensor) -> Result<Tensor> {
    let (mut global, mut stride) = (local.f_zeros_like()?, 1);
    for dim in dims.iter().rev().map(|&dim| dim as usize) {
        let (owned, size) = (site.owned(dim), x.size()[dim]);
        let along = local.f_remainder(size)?;
        let along = if let [run] = &owned[..] {
            along.f_add_scalar(run.start)?
        } else {
            index_tensor(&owned, x)?.f_take(&along)?
        };
        global = global.f_add(&along.f_mul_scalar(stride)?)?;
        (local, stride) = (local.f_floor_divide_scalar(size)?, stride * site.layout().shape[dim]);
    }
    Ok(global)
}
