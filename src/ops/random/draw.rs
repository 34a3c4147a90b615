//! Fills a shard with the values of its global positions, on the device that holds it.

use tch::kind::Element;
use tch::{Device, Tensor};

use super::bits::Bits;
use crate::Result;
use crate::ffi::Value;
use crate::layout::{Ranges, part_of, strides};
use crate::mesh::{SPLIT_MIX_STEP, split_mix};
use crate::ops::site::Site;
use crate::tensor::movement::index_tensor;

/// The most values that are made at once. On a GPU each takes up to 64 bytes meanwhile, and 24 for a dropout.
const CPU_PIECE: usize = 1 << 16;
const GPU_PIECE: usize = 1 << 23;

/// Fills the contiguous `out`, which has the first operand's local shape.
pub(super) fn draw<T: Element + Copy>(
    site: &mut Site,
    out: Tensor,
    on_cpu: impl Fn(u64) -> T,
    on_gpu: impl Fn(Bits) -> Result<Tensor>,
) -> Result<Tensor> {
    check_arguments(site)?;
    let (key, steps) = (site.mesh.world().next_key(site.label), strides::contiguous(&site.layout().shape));
    if out.device() == Device::Cpu {
        by_numbers(site, &out, &steps, |position| on_cpu(split_mix(key, position)))?;
    } else if out.numel() > 0 {
        by_tensors(&out, &Vec::from_iter((0..steps.len()).map(|dim| site.owned(dim))), &steps, key, &on_gpu)?;
    }
    Ok(out)
}

/// Lets the plain op judge the arguments, on one element and with a generator that nothing else uses.
fn check_arguments(site: &Site) -> Result<()> {
    let Some(generator) = site.op.position("generator") else { return Ok(()) };
    let (x, mut arguments) = (site.first(), site.arguments.clone());
    let shape = site.optional("p").map_or(vec![1], |chances| chances.size());
    arguments[0] = Tensor::f_empty(shape, (site.kind, x.device()))?.into();
    arguments[generator] = Value::generator(&x, 0)?;
    site.op.call(arguments).map(drop)
}

/// `steps` are the strides of the whole tensor in row-major order.
fn by_numbers<T: Element + Copy>(site: &Site, out: &Tensor, steps: &[i64], value: impl Fn(u64) -> T) -> Result<()> {
    // Unsplit trailing dims merge into the runs of the last cut one.
    let last = site.layout().cuts().map(|(_, cut)| cut.dim).max();
    let rows = (0..last.unwrap_or(0)).fold(vec![0], |rows, dim| {
        let (owned, step) = (site.owned(dim), steps[dim]);
        rows.iter().flat_map(|row| owned.iter().cloned().flatten().map(move |index| row + index * step)).collect()
    });
    let runs: Vec<_> = match last {
        Some(dim) => site.owned(dim).iter().map(|run| run.start * steps[dim]..run.end * steps[dim]).collect(),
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

/// `out` holds the indices `owned` of each dim.
fn by_tensors(
    out: &Tensor,
    owned: &[Ranges],
    steps: &[i64],
    key: u64,
    values: &dyn Fn(Bits) -> Result<Tensor>,
) -> Result<()> {
    let shape = out.size();
    if let Some(dim) = shape.iter().position(|&size| size > 1).filter(|_| out.numel() > GPU_PIECE) {
        let length = (GPU_PIECE as i64 * shape[dim] / out.numel() as i64).max(1);
        return (0..shape[dim]).step_by(length as usize).try_for_each(|start| {
            let (mut owned, end) = (owned.to_vec(), shape[dim].min(start + length));
            owned[dim] = part_of(&owned[dim], start..end);
            by_tensors(&out.f_narrow(dim as i64, start, end - start)?, &owned, steps, key, values)
        });
    }
    // The generator's state is linear in the position, and so a sum of one vector per dim.
    let first = key.wrapping_add(SPLIT_MIX_STEP) as i64;
    let mut states = Tensor::f_full([0; 0], first, (tch::Kind::Int64, out.device()))?;
    for (owned, step) in owned.iter().zip(steps) {
        let terms = index_tensor(owned, out)?.f_mul_scalar_(step.wrapping_mul(SPLIT_MIX_STEP as i64))?;
        states = states.f_unsqueeze(-1)?.f_add(&terms)?;
    }
    Ok(out.shallow_clone().f_copy_(&values(Bits::of(states)?)?)?)
}
