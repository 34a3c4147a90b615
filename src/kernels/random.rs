//! Random values addressed by global position, so that they depend on neither the mesh nor the layout.
//!
//! Each op takes the next key from the world's stream. The value at row-major position `i` is made from the `i`th
//! output of SplitMix64 seeded with that key, which can be computed without the outputs before it.

use std::f64::consts::TAU;

use tch::kind::Element;
use tch::{Kind, Tensor};

use super::Site;
use crate::ffi::Value;
use crate::layout::strides;
use crate::{Mesh, Result};

/// Values are made on the CPU and copied over in pieces of this many.
const PIECE: usize = 1 << 16;

fn split_mix(seed: u64, index: u64) -> u64 {
    let mut z = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// The next key of the world's stream, which is the same on every rank.
pub(crate) fn next_key(mesh: &Mesh) -> u64 {
    let mut stream = mesh.world().stream().lock();
    stream.offset += 1;
    split_mix(split_mix(stream.seed, 0), stream.offset)
}

/// A number in `[0, 1)` with this many binary digits.
fn unit(bits: u64, digits: u32) -> f64 {
    (bits >> (64 - digits)) as f64 / (1u64 << digits) as f64
}

/// The binary digits of the dtype's numbers.
fn digits(kind: Kind) -> u32 {
    match kind {
        Kind::Bool => 1,
        Kind::Int8 => 7,
        Kind::BFloat16 | Kind::Uint8 => 8,
        Kind::Half => 11,
        Kind::Int16 => 15,
        Kind::Float => 24,
        Kind::Int => 31,
        Kind::Int64 => 63,
        _ => 53,
    }
}

pub(super) fn fill(site: &Site) -> Result<Vec<Tensor>> {
    check_arguments(site)?;
    let (x, kind) = (site.first(), site.kind);
    let number = |name| site.float(name).unwrap_or(0.0);
    let fresh = |kind| Tensor::f_empty(x.size(), (kind, x.device()));
    let target = || if x.is_contiguous() { Ok(x.shallow_clone()) } else { fresh(kind) };
    Ok(vec![match (site.op.name.as_str(), site.optional("p")) {
        ("uniform_", _) => {
            let (from, to, digits) = (number("from"), number("to"), digits(kind));
            let mut values = draw(site, target()?, |bits| from + (to - from) * unit(bits, digits))?;
            // Rounding to the dtype can reach the end that the range leaves out.
            values.f_masked_fill_(&values.f_eq(to)?, from)?
        }
        ("exponential_", _) => {
            let rate = number("lambd");
            draw(site, target()?, |bits| -(-unit(bits, 53)).ln_1p() / rate)?
        }
        (name @ ("normal_" | "log_normal_"), _) => {
            let (mean, deviation) = (number("mean"), number("std"));
            let gauss = |bits| (-2.0 * (1.0 - unit(bits, 53)).ln()).sqrt() * (TAU * unit(split_mix(bits, 0), 53)).cos();
            let mut values = draw(site, target()?, |bits| mean + deviation * gauss(bits))?;
            if name == "normal_" { values } else { values.f_exp_()? }
        }
        ("random_", _) => {
            let (from, digits) = (i128::from(site.int("from").unwrap_or(0)), digits(kind));
            let range = (site.int("to").map_or(1 << digits, i128::from) - from) as u128;
            // Rounding to the nearest number of the dtype could leave the range.
            let floor = |value: i128| {
                let spare = (i128::BITS - value.unsigned_abs().leading_zeros()).saturating_sub(digits);
                value >> spare << spare
            };
            let least = -floor(-from);
            draw(site, target()?, |bits| floor(from + ((u128::from(bits) * range) >> 64) as i128).max(least) as i64)?
        }
        ("native_dropout", _) => {
            let keep = if site.int("train") == Some(0) { 1.0 } else { 1.0 - number("p") };
            let mask = draw(site, fresh(Kind::Bool)?, |bits| unit(bits, 53) < keep)?;
            return Ok(vec![x.f_mul(&mask)?.f_mul_scalar(if keep == 0.0 { 0.0 } else { 1.0 / keep })?, mask]);
        }
        (_, Some(chances)) => draw(site, fresh(Kind::Double)?, |bits| unit(bits, 53))?.f_lt_tensor(&chances)?,
        (_, None) => {
            let chance = number("p");
            draw(site, target()?, |bits| unit(bits, 53) < chance)?
        }
    }])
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

/// Fills the contiguous `out`, which has the first operand's local shape.
fn draw<T: Element + Copy>(site: &Site, out: Tensor, value: impl Fn(u64) -> T) -> Result<Tensor> {
    let (key, shape) = (next_key(site.mesh), &site.layout().shape);
    // Whole trailing dims merge into the runs of the last cut one.
    let last = site.layout().cuts().map(|(_, cut)| cut.dim).max();
    let steps = strides::contiguous(shape);
    let rows = (0..last.unwrap_or(0)).fold(vec![0], |rows, dim| {
        let (owned, step) = (site.owned(dim), steps[dim]);
        rows.iter().flat_map(|row| owned.iter().cloned().flatten().map(move |index| row + index * step)).collect()
    });
    let runs: Vec<_> = match last {
        Some(dim) => site.owned(dim).iter().map(|run| run.start * steps[dim]..run.end * steps[dim]).collect(),
        None => std::iter::once(0..shape.iter().product()).collect(),
    };
    let (flat, mut done) = (out.f_view([out.numel() as i64])?, 0);
    let mut piece: Vec<T> = Vec::with_capacity(PIECE.min(out.numel()));
    let mut flush = |piece: &mut Vec<T>| -> Result<()> {
        flat.f_narrow(0, done, piece.len() as i64)?.f_copy_(&Tensor::f_from_slice(piece)?)?;
        done += piece.len() as i64;
        piece.clear();
        Ok(())
    };
    for (row, run) in rows.iter().flat_map(|row| runs.iter().map(move |run| (row, run))) {
        let mut start = row + run.start;
        while start < row + run.end {
            let end = (row + run.end).min(start + (PIECE - piece.len()) as i64);
            piece.extend((start..end).map(|position| value(split_mix(key, position as u64))));
            if piece.len() == PIECE {
                flush(&mut piece)?;
            }
            start = end;
        }
    }
    flush(&mut piece)?;
    Ok(out)
}
