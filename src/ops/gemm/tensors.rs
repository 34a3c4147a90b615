//! Gives tensors to the kernel, and splits a product among a rank's threads.

use half::bf16;
use tch::{Device, Kind, Tensor};

use super::kernel::{self, Element, Matrix, TILE_COLUMNS};
use crate::Result;
use crate::ffi::parallel_for;

/// Whether this CPU can run the kernel, and it was compiled to be fast.
pub(in crate::ops) fn is_available() -> bool {
    !cfg!(unoptimized) && is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
}

/// Writes or adds the product of two plain matrices to an f32 `out` whose rows are contiguous. The operands are both f32 or
/// both bf16. The result does not depend on the number of threads.
pub(in crate::ops) fn multiply(out: &Tensor, a: &Tensor, b: &Tensor, add: bool) -> Result<()> {
    let (rows, depth, columns) = (a.size2()?.0, b.size2()?.0, b.size2()?.1);
    let fits = a.size() == [rows, depth] && out.size() == [rows, columns] && ![rows, depth, columns].contains(&0);
    let has_rows = (columns == 1 || out.stride()[1] == 1) && (rows == 1 || out.stride()[0] >= columns);
    let on_cpu = [out, a, b].iter().all(|it| it.device() == Device::Cpu);
    assert!(fits && has_rows && on_cpu && out.kind() == Kind::Float, "{a:?} times {b:?} does not fit {out:?}");
    assert!(is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"), "the kernel needs AVX2");
    let [a, b] = [with_memory(a)?, with_memory(b)?];
    match (a.f_kind()?, b.f_kind()?) {
        (Kind::Float, Kind::Float) => in_parallel::<f32>(matrix(out), matrix(&a), matrix(&b), add),
        (Kind::BFloat16, Kind::BFloat16) => in_parallel::<bf16>(matrix(out), matrix(&a), matrix(&b), add),
        kinds => unreachable!("no kernel multiplies {kinds:?}"),
    }
}

/// libtorch has zeros with no memory behind them, and negations that are only marked.
fn with_memory(tensor: &Tensor) -> Result<Tensor> {
    Ok(if tensor.f_internal_is_zerotensor()? { tensor.f_zeros_like()? } else { tensor.f_resolve_neg()? })
}

fn matrix<T>(tensor: &Tensor) -> Matrix<T> {
    let pair = |sizes: Vec<i64>| [sizes[0] as usize, sizes[1] as usize];
    Matrix { data: tensor.data_ptr().cast(), shape: pair(tensor.size()), strides: pair(tensor.stride()) }
}

/// Each thread takes a band of the result's longer side.
fn in_parallel<T: Element>(out: Matrix<f32>, a: Matrix<T>, b: Matrix<T>, add: bool) -> Result<()> {
    let ([rows, columns], depth, threads) = (out.shape, a.shape[1], tch::get_num_threads().max(1) as usize);
    let side = usize::from(columns > rows);
    let mut band = out.shape;
    band[side] = band[side].div_ceil(threads).next_multiple_of(TILE_COLUMNS).min(band[side]);
    let (bands, length) = (out.shape[side].div_ceil(band[side]), kernel::scratch_length([band[0], depth, band[1]]));
    let memory = Tensor::f_empty([bands as i64, length as i64], (Kind::Float, Device::Cpu))?;
    let scratch = matrix::<f32>(&memory);
    parallel_for(bands, 1, &|indices| {
        for index in indices {
            let mut start = [0; 2];
            start[side] = index * band[side];
            let (a, b) = (a.block([start[0], 0], [band[0], depth]), b.block([0, start[1]], [depth, band[1]]));
            let scratch = scratch.block([index, 0], [1, length]).data;
            // SAFETY: `multiply` has checked the CPU, the shapes and the dtypes, and keeps the tensors alive. Each band has
            // its own part of `out` and of the scratch.
            unsafe { kernel::multiply(out.block(start, band), a, b, add, scratch) }
        }
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small integers, so that sums are exact in any order. The matrix lies in a larger one, in one of four ways.
    fn integers(rng: &mut fastrand::Rng, [rows, columns]: [i64; 2]) -> Tensor {
        let mut random = |rows: i64, columns: i64| {
            let values = Vec::from_iter((0..rows * columns).map(|_| f32::from(rng.i8(-3..=3))));
            Tensor::from_slice(&values).view([rows, columns])
        };
        let (plain, turned) = (random(rows, 2 * columns + 1), random(columns, rows + 3));
        match rng.u8(..8) {
            0 => plain.slice(1, 1, None, 2),
            1 => plain.narrow(0, 0, 1).narrow(1, 0, columns).expand([rows, columns], false),
            2..5 => plain.narrow(1, 1, columns),
            _ => turned.narrow(1, 2, rows).tr(),
        }
    }

    #[test]
    fn any_shape_and_strides_give_libtorchs_product_and_nothing_else_is_written() -> Result<()> {
        if !is_available() {
            return Ok(());
        }
        let mut rng = fastrand::Rng::with_seed(0);
        // Around the sizes of a tile and of each kind of block.
        let sides: [&[i64]; 3] =
            [&[1, 3, 4, 9, 50, 257, 520], &[1, 7, 8, 21, 288, 289, 600], &[1, 5, 23, 24, 50, 1540]];
        for case in 0..150 {
            let [m, k, n] = sides.map(|it| it[rng.usize(..it.len())]);
            let (a, b, add) = (integers(&mut rng, [m, k]), integers(&mut rng, [k, n]), rng.bool());
            let memory = Tensor::full([m + 2, n + 2], if add { 5.0 } else { f64::NAN }, (Kind::Float, Device::Cpu));
            let (expected, inside) = (memory.copy(), |it: &Tensor| it.narrow(0, 1, m).narrow(1, 1, n));
            inside(&expected).copy_(&(a.mm(&b) + if add { 5 } else { 0 }));
            let kind = if case % 3 == 0 { Kind::BFloat16 } else { Kind::Float };
            multiply(&inside(&memory), &a.to_kind(kind), &b.to_kind(kind), add)?;
            assert!(memory.allclose(&expected, 0.0, 0.0, true), "{m} x {k} x {n}: {:?} {:?}", a.stride(), b.stride());
        }
        Ok(())
    }
}
