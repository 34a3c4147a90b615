//! Fills a shard with the values of its global positions, on the device that holds it.

use tch::kind::Element;
use tch::{Device, Tensor};

use super::bits::Bits;
use crate::Result;
use crate::ffi::Value;
use crate::layout::{Ranges, part_of, strides};
use crate::mesh::{SPLIT_MIX_STEP, split_mix};
use crate::ops::site::KernelCall;
use crate::tensor::movement::index_tensor;

/// The most values that are generated at once. On a GPU each takes up to 64 bytes of temporaries, and 24 for a dropout.
const CPU_PIECE: usize = 1 << 16;
const GPU_PIECE: usize = 1 << 23;

/// Fills the contiguous `out`, which has the first operand's local shape.
pub(super) fn draw<T: Element + Copy>(
    site: &mut KernelCall,
    out: Tensor,
    on_cpu: impl Fn(u64) -> T,
    on_gpu: impl Fn(Bits) -> Result<Tensor>,
) -> Result<Tensor> {
    check_arguments(site)?;
    let key = site.mesh.world().next_key(site.label);
    let global_strides = strides::contiguous(&site.layout().shape);
    if out.device() == Device::Cpu {
        fill_on_cpu(site, &out, &global_strides, |position| on_cpu(split_mix(key, position)))?;
    } else if out.numel() > 0 {
        fill_on_gpu(
            &out,
            &Vec::from_iter((0..global_strides.len()).map(|dim| site.owned(dim))),
            &global_strides,
            key,
            &on_gpu,
        )?;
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

/// `out` holds the indices `owned` of each dim.
fn fill_on_gpu(
    out: &Tensor,
    owned: &[Ranges],
    global_strides: &[i64],
    key: u64,
    values: &dyn Fn(Bits) -> Result<Tensor>,
) -> Result<()> {
    let shape = out.size();
    if let Some(dim) = shape.iter().position(|&size| size > 1).filter(|_| out.numel() > GPU_PIECE) {
        let length = (GPU_PIECE as i64 * shape[dim] / out.numel() as i64).max(1);
        for start in (0..shape[dim]).step_by(length as usize) {
            let end = shape[dim].min(start + length);
            let mut owned = owned.to_vec();
            owned[dim] = part_of(&owned[dim], start..end);
            fill_on_gpu(&out.f_narrow(dim as i64, start, end - start)?, &owned, global_strides, key, values)?;
        }
        return Ok(());
    }
    // The generator's state is linear in the position, and so a sum of one vector per dim.
    let first = key.wrapping_add(SPLIT_MIX_STEP) as i64;
    let mut states = Tensor::f_full([0; 0], first, (tch::Kind::Int64, out.device()))?;
    for (owned, step) in owned.iter().zip(global_strides) {
        let terms = index_tensor(owned, out)?.f_mul_scalar_(step.wrapping_mul(SPLIT_MIX_STEP as i64))?;
        states = states.f_unsqueeze(-1)?.f_add(&terms)?;
    }
    Ok(out.shallow_clone().f_copy_(&values(Bits::of(states)?)?)?)
}
