//! Small f32 matrices that stay in the cache, and their product on any instruction set.
#![allow(unsafe_code)]

use bytemuck::{cast_slice, cast_slice_mut};
use pulp::Simd;

/// A tile of a product has this many rows and two vectors of columns.
const TILE_ROWS: usize = 4;
/// Both sides of a block are padded to a multiple of this, which is whole tiles on every instruction set.
pub(super) const SIDE: usize = 32;
/// The most terms that are added in one sweep, so that their rows of the right operand stay in the cache.
const DEPTH: usize = 128;

/// A row-major matrix, padded with zeros.
pub(super) struct Block {
    values: Vec<f32>,
    stride: usize,
}

/// The left operand of a product.
#[derive(Clone, Copy)]
pub(super) struct Strided<'a> {
    values: &'a [f32],
    strides: [usize; 2],
}

impl Block {
    pub(super) fn zeros(rows: usize, columns: usize) -> Self {
        // Rows that are a power of two apart would compete for one set of the cache.
        let stride = columns.next_multiple_of(SIDE) + 16;
        Self { values: vec![0.0; rows.next_multiple_of(SIDE) * stride], stride }
    }

    #[inline(always)]
    pub(super) fn row(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.stride..][..self.stride]
    }

    #[inline(always)]
    pub(super) fn set_column(&mut self, column: usize, values: &[f32]) {
        for (row, &value) in self.values.chunks_exact_mut(self.stride).zip(values) {
            row[column] = value;
        }
    }

    pub(super) fn as_is(&self) -> Strided<'_> {
        Strided { values: &self.values, strides: [self.stride, 1] }
    }

    pub(super) fn transposed(&self) -> Strided<'_> {
        Strided { values: &self.values, strides: [1, self.stride] }
    }

    /// Writes or adds the product of `[m, k]` of `a` and `[k, n]` of `b`. It may also write the padding up to [`SIDE`].
    #[inline(always)]
    pub(super) fn multiply<S: Simd>(&mut self, simd: S, a: Strided, b: &Self, [m, k, n]: [usize; 3], add: bool) {
        let lanes = size_of::<S::f32s>() / size_of::<f32>();
        let (m, n) = (m.next_multiple_of(TILE_ROWS), n.next_multiple_of(2 * lanes));
        assert!(m > 0 && k > 0 && (m - 1) * a.strides[0] + (k - 1) * a.strides[1] < a.values.len());
        assert!(n <= b.stride && k * b.stride <= b.values.len());
        for start in (0..k).step_by(DEPTH) {
            for column in (0..n).step_by(2 * lanes) {
                for first in (0..m).step_by(TILE_ROWS) {
                    let mut sums = [[simd.splat_f32s(0.0); 2]; TILE_ROWS];
                    if add || start > 0 {
                        for (row, sums) in sums.iter_mut().enumerate() {
                            sums.copy_from_slice(cast_slice(&self.row(first + row)[column..][..2 * lanes]));
                        }
                    }
                    let mut left = a.values.as_ptr().wrapping_add(first * a.strides[0] + start * a.strides[1]);
                    let mut right = b.values.as_ptr().wrapping_add(start * b.stride + column);
                    for _ in start..k.min(start + DEPTH) {
                        // SAFETY: the assertions above cover this read. pulp's vectors are aligned as their elements are.
                        let [low, high] = unsafe { *right.cast::<[S::f32s; 2]>() };
                        let mut element = left;
                        for sums in &mut sums {
                            // SAFETY: they cover this one too.
                            let factor = simd.splat_f32s(unsafe { *element });
                            *sums =
                                [simd.mul_add_e_f32s(factor, low, sums[0]), simd.mul_add_e_f32s(factor, high, sums[1])];
                            element = element.wrapping_add(a.strides[0]);
                        }
                        (left, right) = (left.wrapping_add(a.strides[1]), right.wrapping_add(b.stride));
                    }
                    for (row, sums) in sums.iter().enumerate() {
                        cast_slice_mut(&mut self.row(first + row)[column..][..2 * lanes]).copy_from_slice(sums);
                    }
                }
            }
        }
    }
}
