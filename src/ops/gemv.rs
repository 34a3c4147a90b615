//! The product of a few rows and a matrix, as in decoding. Reading the matrix takes all of its time, and libtorch's kernels reach
//! about half of the memory's speed.
#![allow(unsafe_code)]

use std::ops::Range;

use half::bf16;
use pulp::{Simd, WithSimd};
use tch::{Kind, Tensor};

use super::cpu::CPU;
use super::simd::{Operand, Rows, dot_products, weighted_sums};
use crate::Result;
use crate::ffi::parallel_for;

/// A thread takes a multiple of so many columns of the result, which is whole pairs of vectors on every instruction set.
const BAND: usize = 64;

/// Writes or adds `[.., k]` times `[k, n]` to a contiguous `out`. If it `is_transposed`, the `matrix` is `[n, k]`. All three are f32
/// or bf16, and not empty. The result does not depend on the number of threads.
pub(super) fn multiply(out: &Tensor, left: &Tensor, matrix: &Tensor, is_transposed: bool, add: bool) -> Result<()> {
    // The kernels read a matrix along its rows.
    if matrix.stride()[0] == 1 && matrix.size()[0] > 1 && matrix.stride()[1] != 1 {
        return multiply(out, left, &matrix.f_tr()?, !is_transposed, add);
    }
    assert!(out.is_contiguous());
    match matrix.f_kind()? {
        Kind::BFloat16 => Product::<bf16>::new([out, left, matrix], is_transposed, add)?.run(),
        _ => Product::<f32>::new([out, left, matrix], is_transposed, add)?.run(),
    }
    Ok(())
}

struct Product<T> {
    out: Rows<T>,
    left: Rows<T>,
    matrix: Rows<T>,
    is_transposed: bool,
    add: bool,
}

impl<T: Operand> Product<T> {
    fn new([out, left, matrix]: [&Tensor; 3], is_transposed: bool, add: bool) -> Result<Self> {
        let (out, left, matrix) = (Rows::new(out)?, Rows::new(left)?, Rows::new(matrix)?);
        let sides = if is_transposed { (matrix.width(), matrix.count()) } else { (matrix.count(), matrix.width()) };
        assert!(out.count() == left.count() && sides == (left.width(), out.width()), "the product fits");
        Ok(Self { out, left, matrix, is_transposed, add })
    }

    fn run(&self) {
        let columns = self.out.width();
        parallel_for(columns.div_ceil(BAND), 1, &|bands| {
            CPU.simd.dispatch(Columns { product: self, range: bands.start * BAND..columns.min(bands.end * BAND) })
        });
    }
}

/// One thread's part of a product.
struct Columns<'a, T> {
    product: &'a Product<T>,
    range: Range<usize>,
}

impl<T: Operand> WithSimd for Columns<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (Product { out, left, matrix, is_transposed, add }, Range { start, end }) = (self.product, self.range);
        let rows = left.count();
        let sums = if *is_transposed {
            dot_products(simd, (rows, |row| left.row(row)), (end - start, |column| matrix.row(start + column)))
        } else {
            let weight = |row, index: usize| left.row(row)[index].into();
            weighted_sums(simd, (rows, weight), (matrix.count(), |index| &matrix.row(index)[start..end]))
        };
        let mut wide = vec![0.0; end - start];
        for (row, sums) in sums.chunks(end - start).enumerate() {
            // SAFETY: `out` is contiguous and has these columns, which this thread alone uses.
            let out = unsafe { std::slice::from_raw_parts_mut(out.data.add(row * out.width() + start), end - start) };
            for ((wide, sum), old) in wide.iter_mut().zip(sums).zip(&*out) {
                *wide = if *add { sum + (*old).into() } else { *sum };
            }
            T::store(&wide, out);
        }
    }
}

#[cfg(test)]
mod tests {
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
            let out = Tensor::full([m, n], if add { 5.0 } else { f64::NAN }, (a.kind(), a.device()));
            multiply(&out, &a, &b, false, add)?;
            let expected = a.to_kind(Kind::Double).mm(&b.to_kind(Kind::Double)) + if add { 5 } else { 0 };
            assert_eq!(out, expected.to_kind(a.kind()), "{m} x {k} x {n}: {:?} {:?}", a.stride(), b.stride());
        }
        Ok(())
    }
}
