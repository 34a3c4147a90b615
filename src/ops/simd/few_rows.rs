//! The inner loops of a product of a few rows and a large matrix, which they read once and as it is.
//!
//! Each function takes its operands' rows by their indices, and gives the result row by row. An element's terms are added in an
//! order that depends only on their number.

use bytemuck::{Pod, cast, cast_slice, pod_read_unaligned};
use half::bf16;
use pulp::Simd;

use super::rows::Element;

/// The matrix is read at so many distant places at once, which keeps more loads in flight.
const STREAMS: usize = 4;

/// A type that a matrix comes in.
pub(in crate::ops) trait Operand: Element<Real = f32> + Pod + Into<f32> {
    /// Two vectors' worth of values.
    fn load<S: Simd>(simd: S, values: &[Self]) -> [S::f32s; 2];
    /// The index among the loaded lanes of the value at `index`.
    fn lane_of(index: usize, lanes: usize) -> usize;
    fn store(values: &[f32], out: &mut [Self]);
}

impl Operand for f32 {
    #[inline(always)]
    fn load<S: Simd>(_: S, values: &[Self]) -> [S::f32s; 2] {
        pod_read_unaligned(cast_slice(values))
    }

    fn lane_of(index: usize, _: usize) -> usize {
        index
    }

    fn store(values: &[f32], out: &mut [Self]) {
        out.copy_from_slice(values);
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

    #[inline(always)]
    fn store(values: &[f32], out: &mut [Self]) {
        Self::narrow(values, out);
    }
}

/// Splits `0..count` into [`STREAMS`] runs, and gives index `step` of each. A run that has ended gives `count - 1`.
#[inline(always)]
fn streams(count: usize, step: usize) -> [usize; STREAMS] {
    std::array::from_fn(|stream| (stream * count.div_ceil(STREAMS) + step).min(count - 1))
}

/// The dot product of each of the `rows` rows of `left` with each of the `width` rows of `matrix`.
#[inline(always)]
pub(in crate::ops) fn dot_products<'a, S: Simd, T: Operand>(
    simd: S,
    (rows, left): (usize, impl Fn(usize) -> &'a [T]),
    (width, matrix): (usize, impl Fn(usize) -> &'a [T]),
) -> Vec<f32> {
    let (depth, pair) = (left(0).len(), 2 * size_of::<S::f32s>() / size_of::<f32>());
    let mut out = vec![0.0; rows * width];
    for step in 0..width.div_ceil(STREAMS) {
        let places = streams(width, step);
        let mut columns: [&[T]; STREAMS] = [&[]; STREAMS];
        for (column, place) in columns.iter_mut().zip(places) {
            *column = &matrix(place)[..depth];
        }
        for (row, out) in out.chunks_mut(width).enumerate() {
            let (x, mut sums) = (&left(row)[..depth], [[simd.splat_f32s(0.0); 2]; STREAMS]);
            for (index, x) in x.chunks_exact(pair).enumerate() {
                let x = T::load(simd, x);
                for (sums, column) in sums.iter_mut().zip(columns) {
                    let w = T::load(simd, &column[index * pair..][..pair]);
                    *sums = [simd.mul_add_e_f32s(x[0], w[0], sums[0]), simd.mul_add_e_f32s(x[1], w[1], sums[1])];
                }
            }
            for stream in 0..STREAMS {
                let mut sum = simd.reduce_sum_f32s(simd.add_f32s(sums[stream][0], sums[stream][1]));
                for index in depth / pair * pair..depth {
                    sum += x[index].into() * columns[stream][index].into();
                }
                out[places[stream]] = sum;
            }
        }
    }
    out
}

/// For each of `rows` rows of weights, the sum of the `depth` rows of `matrix`, each times its `weight(row, index)`.
#[inline(always)]
pub(in crate::ops) fn weighted_sums<'a, S: Simd, T: Operand>(
    simd: S,
    (rows, weight): (usize, impl Fn(usize, usize) -> f32),
    (depth, matrix): (usize, impl Fn(usize) -> &'a [T]),
) -> Vec<f32> {
    let (width, lanes) = (matrix(0).len(), size_of::<S::f32s>() / size_of::<f32>());
    let (pair, pairs) = (2 * lanes, width / (2 * lanes));
    let (mut out, mut sums) = (vec![0.0; rows * width], vec![[simd.splat_f32s(0.0); 2]; rows * pairs]);
    for step in 0..depth.div_ceil(STREAMS) {
        let (places, running) = (streams(depth, step), (depth - step).div_ceil(depth.div_ceil(STREAMS)).min(STREAMS));
        let mut terms: [&[T]; STREAMS] = [&[]; STREAMS];
        for (term, place) in terms.iter_mut().zip(places) {
            *term = &matrix(place)[..width];
        }
        for row in 0..rows {
            let mut weights = [0.0; STREAMS];
            for stream in 0..running {
                weights[stream] = weight(row, places[stream]);
            }
            for (index, sums) in sums[row * pairs..][..pairs].iter_mut().enumerate() {
                let [mut low, mut high] = *sums;
                for stream in 0..running {
                    let (x, w) =
                        (simd.splat_f32s(weights[stream]), T::load(simd, &terms[stream][index * pair..][..pair]));
                    (low, high) = (simd.mul_add_e_f32s(x, w[0], low), simd.mul_add_e_f32s(x, w[1], high));
                }
                *sums = [low, high];
            }
            for column in pairs * pair..width {
                for stream in 0..running {
                    out[row * width + column] += weights[stream] * terms[stream][column].into();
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
