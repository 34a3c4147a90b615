//! Fills a shard with the values of its global positions, on the device that holds it.

use tch::kind::Element;
use tch::{Device, Kind, Tensor};

use super::bits::Bits;
use crate::Result;
use crate::ffi::{Value, is_fake_mode};
use crate::layout::{Dims, Ranges, part_of, strides};
use crate::mesh::{SPLIT_MIX_STEP, split_mix};
use crate::ops::site::KernelCall;
use crate::tensor::regions::index_tensor;

/// The most values that are generated at once. On a GPU each takes up to 64 bytes of temporaries.
const CPU_PIECE: usize = 1 << 16;
const GPU_PIECE: usize = 1 << 23;

/// The global positions of a tensor's elements on a GPU.
#[derive(Clone)]
pub(super) struct Positions<'a> {
    /// The indices along each dim.
    owned: Vec<Ranges>,
    /// Those of the whole tensor in row-major order.
    strides: Dims,
    like: &'a Tensor,
}

impl Positions<'_> {
    /// `first + step * position`, which is a sum of one vector per dim. It wraps as u64 does.
    pub fn linear(&self, first: u64, step: u64) -> Result<Tensor> {
        let mut sums = Tensor::f_full([0; 0], first as i64, (Kind::Int64, self.like.device()))?;
        for (owned, stride) in self.owned.iter().zip(&self.strides) {
            let terms = index_tensor(owned, self.like)?.f_mul_scalar_(stride.wrapping_mul(step as i64))?;
            sums = sums.f_unsqueeze(-1)?.f_add(&terms)?;
        }
        Ok(sums)
    }

    /// The numbers of the groups of `size` consecutive positions, if the last dim holds only whole groups.
    pub fn in_groups_of(&self, size: i64) -> Option<Self> {
        let mut groups = self.clone();
        let (_, outer_strides) = groups.strides.split_last_mut()?;
        let ends = groups.owned.last_mut()?.iter_mut().flat_map(|range| [&mut range.start, &mut range.end]);
        for number in outer_strides.iter_mut().chain(ends) {
            if *number % size != 0 {
                return None;
            }
            *number /= size;
        }
        Some(groups)
    }
}

/// Fills the contiguous `out`, which has the first operand's local shape, with a value for each output of SplitMix64.
pub(super) fn draw<T: Element + Copy>(
    site: &mut KernelCall,
    out: Tensor,
    on_cpu: impl Fn(u64) -> T,
    on_gpu: impl Fn(Bits) -> Result<Tensor>,
) -> Result<Tensor> {
    draw_by_position(
        site,
        out,
        |key, position| on_cpu(split_mix(key, position)),
        |key, positions| on_gpu(Bits::of(positions.linear(key.wrapping_add(SPLIT_MIX_STEP), SPLIT_MIX_STEP)?)?),
    )
}

/// As [`draw`], with the values that the op's key and their positions give.
pub(super) fn draw_by_position<T: Element + Copy>(
    site: &mut KernelCall,
    out: Tensor,
    on_cpu: impl Fn(u64, u64) -> T,
    on_gpu: impl Fn(u64, &Positions) -> Result<Tensor>,
) -> Result<Tensor> {
    check_arguments(site)?;
    let key = site.mesh.world().next_key(site.label);
    let strides = strides::contiguous(&site.layout().shape);
    if out.device() == Device::Cpu {
        fill_on_cpu(site, &out, &strides, |position| on_cpu(key, position))?;
    } else if out.numel() > 0 {
        let owned = Vec::from_iter((0..strides.len()).map(|dim| site.owned(dim)));
        fill_on_gpu(&out, &Positions { owned, strides, like: &out }, &|positions| on_gpu(key, positions))?;
    }
    Ok(out)
}

/// Lets the plain op check the arguments, on one element and with a generator that nothing else uses.
fn check_arguments(site: &KernelCall) -> Result<()> {
    let Some(generator) = site.op.position("generator") else { return Ok(()) };
    let (x, mut arguments) = (site.first(), site.arguments.clone());
    let shape = site.optional("p").map_or(vec![1], |chances| chances.size());
    arguments[0] = Tensor::f_empty(shape, (site.kind, x.device()))?.into();
    arguments[generator] = Value::generator(&x, 0)?;
    site.op.call(arguments).map(drop)
}

/// `global_strides` are the strides of the whole tensor in row-major order.
fn fill_on_cpu<T: Element + Copy>(
    site: &KernelCall,
    out: &Tensor,
    global_strides: &[i64],
    value: impl Fn(u64) -> T,
) -> Result<()> {
    if is_fake_mode() {
        return Ok(out.shallow_clone().f_zero_().map(drop)?);
    }
    // Unsplit trailing dims merge into the index ranges of the last split dim.
    let last = site.layout().cuts().map(|(_, cut)| cut.dim).max();
    let rows = (0..last.unwrap_or(0)).fold(vec![0], |rows, dim| {
        let (owned, step) = (site.owned(dim), global_strides[dim]);
        rows.iter().flat_map(|row| owned.iter().cloned().flatten().map(move |index| row + index * step)).collect()
    });
    let runs: Vec<_> = match last {
        Some(dim) => {
            site.owned(dim).iter().map(|run| run.start * global_strides[dim]..run.end * global_strides[dim]).collect()
        }
        None => std::iter::once(0..site.layout().shape.iter().product()).collect(),
    };
    let (flat, mut done) = (out.f_view([out.numel() as i64])?, 0);
    let mut piece: Vec<T> = Vec::with_capacity(CPU_PIECE.min(out.numel()));
    let mut flush = |piece: &mut Vec<T>| -> Result<()> {
        flat.f_narrow(0, done, piece.len() as i64)?.f_copy_(&Tensor::f_from_slice(piece)?)?;
        done += piece.len() as i64;
        piece.clear();
        Ok(())
    };
    for (row, run) in rows.iter().flat_map(|row| runs.iter().map(move |run| (row, run))) {
        let mut start = row + run.start;
        while start < row + run.end {
            let end = (row + run.end).min(start + (CPU_PIECE - piece.len()) as i64);
            piece.extend((start..end).map(|position| value(position as u64)));
            if piece.len() == CPU_PIECE {
                flush(&mut piece)?;
            }
            start = end;
        }
    }
    flush(&mut piece)
}

fn fill_on_gpu(out: &Tensor, positions: &Positions, values: &dyn Fn(&Positions) -> Result<Tensor>) -> Result<()> {
    let shape = out.size();
    let Some(dim) = shape.iter().position(|&size| size > 1).filter(|_| out.numel() > GPU_PIECE) else {
        return Ok(out.shallow_clone().f_copy_(&values(positions)?)?);
    };
    let length = (GPU_PIECE as i64 * shape[dim] / out.numel() as i64).max(1);
    for start in (0..shape[dim]).step_by(length as usize) {
        let end = shape[dim].min(start + length);
        let mut piece = positions.clone();
        piece.owned[dim] = part_of(&piece.owned[dim], start..end);
        fill_on_gpu(&out.f_narrow(dim as i64, start, end - start)?, &piece, values)?;
    }
    Ok(())
}
