//! RMS norm on the CPU in one pass. libtorch has only its eight pieces there, which take longer than a token's work.
#![allow(unsafe_code)]

use pulp::{Simd, WithSimd};
use tch::{Device, Kind, Tensor};

use super::cpu::CPU;
use super::entry::one;
use super::faster::{FEW_ROWS, common_kind};
use super::simd::{Rows, dot_products};
use crate::Result;
use crate::ffi::{Op, Value, Values};

/// Takes a few contiguous f32 rows and a weight. Any other call is left to libtorch, so that a batch gets the same bits as in training.
pub(super) fn on_cpu(_: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let operands: Vec<Tensor> = arguments.iter().filter_map(Value::to_tensor).collect();
    let ([input, weight], [width]) = (&operands[..], arguments[1].items()) else { return Ok(None) };
    let (shape, width) = (input.size(), width.int().unwrap_or(0));
    let fits = shape.last() == Some(&width) && weight.size() == [width] && input.is_contiguous() && width > 0;
    let has_few_rows = input.numel() as i64 <= FEW_ROWS.saturating_mul(width);
    if !fits || !has_few_rows || !CPU.own_gemv || common_kind(&operands) != Some(Kind::Float) {
        return Ok(None);
    }
    one(normalized(input, weight, arguments[3].float().map_or(f32::EPSILON, |it| it as f32))?)
}

fn normalized(input: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
    let result = Tensor::f_empty(input.size(), (Kind::Float, Device::Cpu))?;
    let (input, weight, out) = (Rows::new(input)?, Rows::new(weight)?, Rows::new(&result)?);
    input.in_parallel(&|rows| {
        for row in rows {
            // SAFETY: the result is new, and this thread alone has this row.
            let out = unsafe { out.row_mut(row) };
            CPU.simd.dispatch(Row { input: input.row(row), weight: weight.row(0), eps, out });
        }
    });
    Ok(result)
}

struct Row<'a> {
    input: &'a [f32],
    weight: &'a [f32],
    eps: f32,
    out: &'a mut [f32],
}

impl WithSimd for Row<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let squares = dot_products(simd, (1, |_| self.input), (1, |_| self.input))[0];
        let factor = (squares / self.input.len() as f32 + self.eps).sqrt().recip();
        for ((out, value), weight) in self.out.iter_mut().zip(self.input).zip(self.weight) {
            *out = value * factor * weight;
        }
    }
}

#[test]
fn rows_of_any_width_get_libtorchs_norm() -> Result<()> {
    for width in [1, 7, 32, 100] {
        let input = Tensor::arange(6 * width, tch::kind::FLOAT_CPU).sin().view([2, 3, width]);
        let weight = Tensor::arange(2 * width, tch::kind::FLOAT_CPU).cos().view([width, 2]).select(1, 1);
        let expected = input.rms_norm([width], Some(&weight), 0.01);
        assert!(normalized(&input, &weight, 0.01)?.allclose(&expected, 1e-5, 1e-6, false), "{width}");
    }
    Ok(())
}
