//! Element-wise reduction of byte buffers, always in the order given, so that every rank rounds alike.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use tch::Kind;

use crate::Reduce;

/// Elements reduced at a time: their running totals stay in the first-level cache.
const BLOCK: usize = 1024;

/// Sets `out` to the reduction of the parts, of which there are two or more. Each starts at `offset`.
pub(super) fn reduce(dtype: Kind, op: Reduce, parts: &[&[u8]], offset: usize, out: &mut [u8]) {
    macro_rules! by_op {
        ($narrow:expr, $widen:expr, $sum:expr, $max:expr, $min:expr) => {
            match op {
                Reduce::Sum => fold(parts, offset, out, $widen, $sum, $narrow),
                Reduce::Max => fold(parts, offset, out, $widen, $max, $narrow),
                Reduce::Min => fold(parts, offset, out, $widen, $min, $narrow),
            }
        };
    }
    macro_rules! int {
        ($t:ty) => {
            by_op!(|x: $t| x, |x: $t| x, <$t>::wrapping_add, <$t>::max, <$t>::min)
        };
    }
    macro_rules! float {
        ($wide:ty, $widen:expr, $narrow:expr) => {
            by_op!(
                $narrow,
                $widen,
                |a: $wide, b| a + b,
                |a: $wide, b| if a > b || a.is_nan() { a } else { b },
                |a: $wide, b| if a < b || a.is_nan() { a } else { b }
            )
        };
    }
    if out.is_empty() {
        return;
    }
    match dtype {
        Kind::Bool => by_op!(|x: u8| x, |x: u8| x, u8::max, u8::max, u8::min),
        Kind::Uint8 => int!(u8),
        Kind::Int8 => int!(i8),
        Kind::Int16 => int!(i16),
        Kind::Int => int!(i32),
        Kind::Int64 => int!(i64),
        Kind::Half | Kind::ComplexHalf => float!(f32, f16::to_f32, f16::from_f32),
        Kind::BFloat16 => float!(f32, bf16::to_f32, bf16::from_f32),
        Kind::Float | Kind::ComplexFloat => float!(f32, |x: f32| x, |x: f32| x),
        Kind::Double | Kind::ComplexDouble => float!(f64, |x: f64| x, |x: f64| x),
        _ => unreachable!("the group converts or refuses {dtype:?}"),
    }
}

fn fold<T: Pod, Wide: Pod>(
    parts: &[&[u8]],
    offset: usize,
    out: &mut [u8],
    widen: impl Fn(T) -> Wide,
    combine: impl Fn(Wide, Wide) -> Wide,
    narrow: impl Fn(Wide) -> T,
) {
    let range = offset..offset + out.len();
    let part = |i: usize| cast_slice::<u8, T>(&parts[i][range.clone()]);
    let out = cast_slice_mut::<u8, T>(out);
    if parts.len() == 2 {
        for ((out, &a), &b) in out.iter_mut().zip(part(0)).zip(part(1)) {
            *out = narrow(combine(widen(a), widen(b)));
        }
        return;
    }
    let mut totals = [Wide::zeroed(); BLOCK];
    for (block, out) in out.chunks_mut(BLOCK).enumerate() {
        let totals = &mut totals[..out.len()];
        for (total, &x) in totals.iter_mut().zip(&part(0)[block * BLOCK..]) {
            *total = widen(x);
        }
        for i in 1..parts.len() {
            for (total, &x) in totals.iter_mut().zip(&part(i)[block * BLOCK..]) {
                *total = combine(*total, widen(x));
            }
        }
        for (out, total) in out.iter_mut().zip(totals) {
            *out = narrow(*total);
        }
    }
}
