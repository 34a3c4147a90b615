//! Ops that select by order, with global indices. Along a split dim, the ranks all-gather their best candidates of each
//! row.

use tch::{Kind, Tensor};

use super::backward::with_sharded_scatter_backward;
use super::entry::Table;
use super::site::{KernelCall, identity};
use crate::ffi::{Op, Value, Values};
use crate::rules::patterns::{along, dims, over, reduction_by, unary};
use crate::rules::{Call, KernelKind, Rule};
use crate::tensor::regions::index_tensor;
use crate::trace::Label;
use crate::{Reduce, Result};

pub(super) fn register(table: &mut Table) {
    table.ops("max.dim").rule(best_rule).kernel(|site| best(site, Reduce::Max)).own_backward(by_its_indices);
    table.ops("min.dim").rule(best_rule).kernel(|site| best(site, Reduce::Min)).own_backward(by_its_indices);
    table.ops("argmax").rule(best_rule).kernel(|site| best(site, Reduce::Max));
    table.ops("argmin").rule(best_rule).kernel(|site| best(site, Reduce::Min));
    table.ops("topk").rule(top_k_rule).kernel(top_k).own_backward(by_its_indices);
    table.ops("kthvalue mode median.dim nanmedian.dim").rule(|call| Some(over(call, &[call.dim("dim")?], false)));
}

/// The backward override for an op whose second result holds the indices of its first.
pub(super) fn by_its_indices(op: &'static Op, arguments: &[Value], label: &Label) -> Result<Option<Values>> {
    let dim = op.argument(arguments, "dim").and_then(Value::int).unwrap_or(0);
    with_sharded_scatter_backward(
        op,
        arguments,
        label,
        |results| Vec::from_iter(results[1].to_tensor()),
        move |zeros, grad, indices| {
            let kept = |it: &Tensor| if it.dim() < zeros.dim() { it.f_unsqueeze(dim) } else { Ok(it.shallow_clone()) };
            Ok(zeros.f_scatter(dim, &kept(&indices[0])?, &kept(grad)?)?)
        },
    )
}

fn best_rule(call: &Call) -> Option<Rule> {
    reduction_by(call, KernelKind::Exchanging)
}

fn best(site: &KernelCall, op: Reduce) -> Result<Vec<Tensor>> {
    let (x, shape) = (site.first(), site.result_shape());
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

    // One all-gather carries the indices and the values, as the bits of an f64 or i64, which holds every dtype exactly.
    let wide = if x.f_is_floating_point()? { Kind::Double } else { Kind::Int64 };
    let all = site.stack(&Tensor::f_stack(&[value.f_to_kind(wide)?.f_view_dtype(Kind::Int64)?, index], 0)?)?;
    // With the candidates sorted by index, the op breaks ties and picks among NaNs as it does on one device.
    let (indices, order) = all.f_select(1, 1)?.f_sort(0, false)?;
    let (value, winner) = best(&all.f_select(1, 0)?.f_gather(0, &order, false)?.f_view_dtype(wide)?, 0)?;
    let index = indices.f_gather(0, &winner.f_unsqueeze(0)?, false)?.f_squeeze_dim(0)?;
    Ok(if site.op.returns.len() == 1 { vec![index] } else { vec![value, index] })
}

/// Each rank sends `k` candidates, which is cheaper than gathering the dim only if `k` is small.
fn top_k_rule(call: &Call) -> Option<Rule> {
    let (dim, k) = (call.dim("dim")?, call.int("k")?);
    let few = call.shape().get(dim).is_some_and(|size| (1..=size / 2).contains(&k));
    let exchanging =
        || unary(dims(call.ndim(), &[]), dims(call.ndim(), &[dim])).exchanging(KernelKind::Exchanging, &[dim]);
    Some(if few { exchanging() } else { along(call.ndim(), &[dim]) })
}

fn top_k(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    let (x, dim, k) = (site.first(), site.dims()[0], site.int("k").unwrap_or(0));
    let (largest, floating) = (site.int("largest") == Some(1), x.f_is_floating_point()?);
    let wide = if floating { Kind::Double } else { Kind::Int64 };
    let held = k.min(x.size()[dim as usize]);
    let (value, index) = x.f_topk(held, dim, largest, false)?;
    let index = if index.numel() == 0 { index } else { global_index(site, &x, &[dim], index)? };

    // A shard with fewer than `k` elements pads its candidates with the worst value, at an index after all others. When
    // selecting the smallest floats, the worst value is NaN.
    let mut shape = x.size();
    shape[dim as usize] = k - held;
    let worst = identity(if largest { Reduce::Max } else { Reduce::Min }, &shape, wide, x.device())?;
    let worst = if floating && !largest { worst.f_full_like(f64::NAN)? } else { worst };
    let value = Tensor::f_cat(&[value.f_to_kind(wide)?, worst], dim)?.f_view_dtype(Kind::Int64)?;
    let index = Tensor::f_cat(&[index, Tensor::f_full(shape, i64::MAX, (Kind::Int64, x.device()))?], dim)?;
    let all = site.stack(&Tensor::f_stack(&[value, index], 0)?)?.f_movedim(0, dim + 1)?.f_flatten(dim + 1, dim + 2)?;

    let (indices, order) = all.f_get(1)?.f_sort(dim, false)?;
    let values = all.f_get(0)?.f_gather(dim, &order, false)?.f_view_dtype(wide)?;
    let (values, order) = values.f_sort_stable(true, dim, largest)?;
    Ok(vec![values.f_narrow(dim, 0, k)?, indices.f_gather(dim, &order.f_narrow(dim, 0, k)?, false)?])
}

/// Converts a row-major position over the local `dims` into the position over the global `dims`.
fn global_index(site: &KernelCall, x: &Tensor, dims: &[i64], mut local: Tensor) -> Result<Tensor> {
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
