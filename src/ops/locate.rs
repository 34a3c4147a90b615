//! Finds global indices among those that a rank holds.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::site::KernelCall;
use crate::ffi::{Op, Value};
use crate::layout::{Ranges, count, wrap_dim};
use crate::tensor::Shard;
use crate::tensor::regions::index_tensor;
use crate::{Error, Mesh, Result};

/// Global indices as positions in this rank's shard. If the rank holds `4..8`, the indices `[5, 1]` have the positions
/// `[1, ?]`, and the second is remote: another rank holds it.
pub(super) struct Located {
    pub position: Tensor,
    pub remote: Tensor,
}

pub(super) fn locate(index: &Tensor, owned: &Ranges) -> Result<Located> {
    let index = index.f_to_kind(Kind::Int64)?;
    if owned.len() <= 1 {
        let position = index.f_sub_scalar(owned.first().map_or(0, |run| run.start))?;
        return Ok(Located { remote: position.f_lt(0)?.f_logical_or(&position.f_ge(count(owned))?)?, position });
    }
    let held = index_tensor(owned, &index)?;
    let position = index.f_contiguous()?.f_bucketize(&held, false, false)?.f_clamp_max(count(owned) - 1)?;
    Ok(Located { remote: held.f_take(&position)?.f_ne_tensor(&index)?, position })
}

/// Whether an op reads -1 as the last index.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Negative {
    Refused,
    FromTheEnd,
}

/// Locates the op's index along `dim` of the first operand. Also checks the index against the global size, which the
/// local op cannot do.
pub(super) fn locate_checked(site: &KernelCall, index: &Tensor, dim: usize, negative: Negative) -> Result<Located> {
    let size = site.layout().shape[dim];
    check_without_waiting(site.mesh, &site.op.name, index, dim, size, negative)?;
    locate(&index.f_remainder(size.max(1))?, &site.owned(dim))
}

/// Runs an op that reads along `dim` by the index called `name`. An element that another rank holds reads as zero, so
/// the ranks' results add up. `align` gets a mask of the index's shape and the result's number of dims, and reshapes
/// the mask to broadcast over the result.
pub(super) fn lookup(
    site: &mut KernelCall,
    name: &str,
    dim: usize,
    align: impl FnOnce(Tensor, usize) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    let Located { position, remote } = locate_checked(site, &site.tensor(name)?, dim, Negative::Refused)?;
    if site.first().numel() == 0 {
        return Ok(vec![site.filled(0.0)?]);
    }
    site.set(name, position.f_masked_fill(&remote, 0)?);
    let mut result = site.call_one()?;
    Ok(vec![result.f_masked_fill_(&align(remote, result.dim())?, 0)?])
}

/// Fails on every rank if an index that is split has an element out of range for `dim` of `indexed`.
///
/// All ranks know the least and the greatest value of what `shard_batch`, `distribute` and `from_local` were given. So
/// they can all see that such an index may be out of range, and communicate only then. Any other index is checked by
/// the ranks that hold it.
pub(super) fn check_everywhere(op: &Op, indexed: &Value, dim: i64, index: &Value, negative: Negative) -> Result<()> {
    let (Some(indexed), Some(index)) = (indexed.tensor(), index.tensor()) else { return Ok(()) };
    let range = index.info().payload::<Shard>().filter(|it| !it.is_replicated()).and_then(|it| it.memory.range());
    let (Some(range), Ok(dim)) = (range, wrap_dim(dim, indexed.dim())) else { return Ok(()) };
    let size = indexed.size().get(dim).copied().unwrap_or(1);
    let is_index = matches!(index.f_kind()?, Kind::Int64 | Kind::Int);
    if !is_index || indexed.numel() == 0 || out_of_range(range, size, negative).is_none() {
        return Ok(());
    }
    check_range(&op.name, &index, dim, size, negative)
}

fn valid(size: i64, negative: Negative) -> Range<i64> {
    if negative == Negative::FromTheEnd { -size..size } else { 0..size }
}

fn out_of_range(ends: [i64; 2], size: i64, negative: Negative) -> Option<i64> {
    ends.into_iter().find(|end| !valid(size, negative).contains(end))
}

/// Whether to check `index` on its GPU, as libtorch does, so that the host need not wait. Check mode does wait, to give
/// an error that names the index and that the program can recover from.
pub(super) fn is_checked_on_device(index: &Tensor, mesh: Option<&Mesh>) -> bool {
    index.device().is_cuda() && !mesh.is_some_and(|mesh| mesh.world().checking())
}

/// A device-side assert that all of `holds` is true. If it fails, every later call on that GPU fails.
pub(super) fn assert_on_device(holds: &Tensor, op: &str, problem: &str) -> Result<()> {
    let message = format!("{op}: {problem}; TCH_DTENSOR_CHECK=1 names it");
    Op::call_named("_assert_async.msg", [holds.f_all()?.into(), message.as_str().into()]).map(drop)
}

/// Fails if an index is out of range: at once on the CPU, and asynchronously on a GPU.
pub(super) fn check_without_waiting(
    mesh: &Mesh,
    op: &str,
    index: &Tensor,
    dim: usize,
    size: i64,
    negative: Negative,
) -> Result<()> {
    if !is_checked_on_device(index, Some(mesh)) {
        return check_range(op, index, dim, size, negative);
    }
    let (Range { start, end }, index) = (valid(size, negative), index.f_to_kind(Kind::Int64)?);
    let holds = index.f_ge(start)?.f_logical_and(&index.f_lt(end)?)?;
    assert_on_device(&holds, op, &format!("an index is out of range for dim {dim} of size {size}"))
}

fn check_range(op: &str, index: &Tensor, dim: usize, size: i64, negative: Negative) -> Result<()> {
    if index.numel() == 0 {
        return Ok(());
    }
    let ends = [index.f_min()?.f_int64_value(&[])?, index.f_max()?.f_int64_value(&[])?];
    let error = |bad| Error::invalid(op, format!("index {bad} is out of range for dim {dim} of size {size}"));
    match out_of_range(ends, size, negative) {
        Some(bad) => Err(error(bad)),
        None => Ok(()),
    }
}
