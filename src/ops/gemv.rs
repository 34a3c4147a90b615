//! The product of a few rows and a matrix, as in decoding. Reading the matrix takes all of its time, so the kernel reads it once
//! and as it is. libtorch's kernels reach about half of the memory's speed.
#![allow(unsafe_code)]

use std::ops::Range;

use bytemuck::{Pod, cast, cast_slice, pod_read_unaligned};
use half::bf16;
use pulp::{Simd, WithSimd};
use tch::{Kind, Tensor};

use super::cpu::CPU;
use super::simd::{Element, Rows};
use crate::Result;
use crate::ffi::parallel_for;

/// The matrix is read at so many distant places at once, which keeps more loads in flight.
const STREAMS: usize = 4;
/// A thread takes a multiple of so many columns of the result, which is whole pairs of vectors on every instruction set.
const BAND: usize = 64;

/// Writes or adds `[m, k]` times `[k, n]` to a contiguous f32 `out`. The operands are both f32 or both bf16, and not empty. The
/// result does not depend on the number of threads.
pub(super) fn multiply(out: &Tensor, a: &Tensor, b: &Tensor, add: bool) -> Result<()> {
    match b.f_kind()? {
        Kind::BFloat16 => multiply_as::<bf16>(out, a, b, add),
        _ => multiply_as::<f32>(out, a, b, add),
    }
}

fn multiply_as<T: Operand>(out: &Tensor, a: &Tensor, b: &Tensor, add: bool) -> Result<()> {
    let ((rows, depth), (same_depth, columns)) = (a.size2()?, b.size2()?);
    assert!(depth == same_depth && out.size2()? == (rows, columns) && out.is_contiguous(), "the product fits");
    let is_transposed = b.stride()[0] == 1;
    let matrix = if is_transposed { Rows::new(&b.f_tr()?)? } else { Rows::new(b)? };
    let [rows, depth, columns] = [rows, depth, columns].map(|it| it as usize);
    let product = &Product::<T> { left: Rows::new(a)?, matrix, is_transposed, rows, depth };
    let out = &Rows::<f32>::new(out)?;
    parallel_for(columns.div_ceil(BAND), 1, &|bands| {
        let range = bands.start * BAND..columns.min(bands.end * BAND);
        let sums = CPU.simd.dispatch(Columns { product, range: range.clone() });
        for (row, sums) in sums.chunks(range.len()).enumerate() {
            // SAFETY: `out` is a contiguous f32 matrix of the asserted shape, and this thread alone has these columns.
            let out = unsafe { std::slice::from_raw_parts_mut(out.data.add(row * columns + range.start), sums.len()) };
            for (out, sum) in out.iter_mut().zip(sums) {
                *out = if add { *out + sum } else { *sum };
            }
        }
    });
    Ok(())
}

trait Operand: Element + Pod + Into<f32> {
    /// Two vectors' worth of values.
    fn load<S: Simd>(simd: S, values: &[Self]) -> [S::f32s; 2];
    /// The index among the loaded lanes of the value at `index`.
    fn lane_of(index: usize, lanes: usize) -> usize;
}

impl Operand for f32 {
    #[inline(always)]
    fn load<S: Simd>(_: S, values: &[Self]) -> [S::f32s; 2] {
        pod_read_unaligned(cast_slice(values))
    }

    fn lane_of(index: usize, _: usize) -> usize {
        index
    }
}

/// A bf16 is the high half of an f32. So a shift gives the values at even indices, and a mask those at odd ones.
impl Operand for bf16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> [S::f32s; 2] {
        let pairs: S::u32s = pod_read_unaligned(cast_slice(values));
        let even = simd.wrapping_dyn_shl_u32s(pairs, simd.splat_u32s(16));
        [cast(even), cast(simd.and_u32s(pairs, simd.splat_u32s(0xffff_0000)))]
    }

    fn lane_of(index: usize, lanes: usize) -> usize {
        index % 2 * lanes + index / 2
    }
}

struct Product<T> {
    left: Rows<T>,
    /// The right operand's rows, or if it `is_transposed` its columns.
    matrix: Rows<T>,
    is_transposed: bool,
    rows: usize,
    depth: usize,
}

/// Some columns of a product, which it gives row by row.
struct Columns<'a, T> {
    product: &'a Product<T>,
    range: Range<usize>,
}

impl<T: Operand> WithSimd for Columns<'_, T> {
    type Output = Vec<f32>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Vec<f32> {
        if self.product.is_transposed { self.by_dot_products(simd) } else { self.by_scaled_rows(simd) }
    }
}

/// Splits `0..count` into [`STREAMS`] runs, and gives the next index of each. The last runs are filled up with `count - 1`.
#[inline(always)]
fn streams(count: usize, step: usize) -> [usize; STREAMS] {
    std::array::from_fn(|stream| (stream * count.div_ceil(STREAMS) + step).min(count - 1))
}

impl<T: Operand> Columns<'_, T> {
    #[inline(always)]
    fn by_dot_products<S: Simd>(self, simd: S) -> Vec<f32> {
        let (Product { left, matrix, rows, depth, .. }, width) = (self.product, self.range.len());
        let pair = 2 * size_of::<S::f32s>() / size_of::<f32>();
        let (mut out, vectorized) = (vec![0.0; rows * width], depth / pair * pair);
        for step in 0..width.div_ceil(STREAMS) {
            let places = streams(width, step);
            let columns = places.map(|place| &matrix.row(self.range.start + place)[..*depth]);
            for (row, out) in out.chunks_mut(width).enumerate() {
                let (x, mut sums) = (&left.row(row)[..*depth], [[simd.splat_f32s(0.0); 2]; STREAMS]);
                for (index, x) in x.chunks_exact(pair).enumerate() {
                    let x = T::load(simd, x);
                    for (sums, column) in sums.iter_mut().zip(columns) {
                        let w = T::load(simd, &column[index * pair..][..pair]);
                        *sums = [simd.mul_add_e_f32s(x[0], w[0], sums[0]), simd.mul_add_e_f32s(x[1], w[1], sums[1])];
                    }
                }
                for stream in 0..STREAMS {
                    let mut sum = simd.reduce_sum_f32s(simd.add_f32s(sums[stream][0], sums[stream][1]));
                    for index in vectorized..*depth {
                        sum += x[index].into() * columns[stream][index].into();
                    }
                    out[places[stream]] = sum;
                }
            }
        }
        out
    }

    #[inline(always)]
    fn by_scaled_rows<S: Simd>(self, simd: S) -> Vec<f32> {
        let (Product { left, matrix, rows, depth, .. }, width) = (self.product, self.range.len());
        let lanes = size_of::<S::f32s>() / size_of::<f32>();
        let (pair, pairs) = (2 * lanes, width / (2 * lanes));
        let (mut out, mut sums) = (vec![0.0; rows * width], vec![[simd.splat_f32s(0.0); 2]; rows * pairs]);
        for step in 0..depth.div_ceil(STREAMS) {
            let places = streams(*depth, step);
            let terms = places.map(|place| &matrix.row(place)[self.range.clone()]);
            // A stream that has ended must add nothing, not even 0 times an infinity.
            let live = (depth - step).div_ceil(depth.div_ceil(STREAMS));
            for row in 0..*rows {
                let factors: [f32; STREAMS] = places.map(|place| left.row(row)[place].into());
                for (index, sums) in sums[row * pairs..][..pairs].iter_mut().enumerate() {
                    let [mut low, mut high] = *sums;
                    for stream in 0..live.min(STREAMS) {
                        let (x, w) =
                            (simd.splat_f32s(factors[stream]), T::load(simd, &terms[stream][index * pair..][..pair]));
                        (low, high) = (simd.mul_add_e_f32s(x, w[0], low), simd.mul_add_e_f32s(x, w[1], high));
                    }
                    *sums = [low, high];
                }
                for column in pairs * pair..width {
                    for stream in 0..live {
                        out[row * width + column] += factors[stream] * terms[stream][column].into();
                    }
                }
            }
        }
        for (row, out) in out.chunks_mut(width).enumerate() {
            for (out, sums) in out.chunks_exact_mut(pair).zip(&sums[row * pairs..]) {
                for (index, out) in out.iter_mut().enumerate() {
                    *out = cast_slice(sums)[T::lane_of(index, lanes)];
                }
            }
        }
        out
    }
}

#[cfg(test)]
mod tests {
    use tch::kind::FLOAT_CPU;

    use super::*;

    #[test]
    fn any_shape_and_strides_give_libtorchs_product() -> Result<()> {
        let mut rng = fastrand::Rng::with_seed(0);
        for case in 0..120 {
            let sides: [&[i64]; 3] = [&[1, 2, 8], &[1, 2, 5, 32, 33, 70], &[1, 3, 6, 32, 65, 200]];
            let [m, k, n] = sides.map(|it| it[rng.usize(..it.len())]);
            // Small integers, so that sums are exact in any order.
            let mut integers = |rows: i64, columns: i64| {
                let values = Vec::from_iter((0..2 * rows * columns).map(|_| f32::from(rng.i8(-3..=3))));
                let values = Tensor::from_slice(&values).to_kind([Kind::Float, Kind::BFloat16][case % 2]);
                match rng.u8(..5) {
                    0 => values.view([rows, columns, 2]).select(2, 1),
                    1 | 2 => values.view([rows, 2 * columns]).narrow(1, 1, columns),
                    _ => values.view([columns, 2 * rows]).narrow(1, 1, rows).tr(),
                }
            };
            let (a, b, add) = (integers(m, k), integers(k, n), case % 3 == 0);
            let out = Tensor::full([m, n], if add { 5.0 } else { f64::NAN }, FLOAT_CPU);
            multiply(&out, &a, &b, add)?;
            let expected = a.to_kind(Kind::Double).mm(&b.to_kind(Kind::Double)) + if add { 5 } else { 0 };
            assert_eq!(out.to_kind(Kind::Double), expected, "{m} x {k} x {n}: {:?} {:?}", a.stride(), b.stride());
        }
        Ok(())
    }
}
