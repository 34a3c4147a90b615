//! The row kernels on CPU tensors: one read forward, one read and one write backward.
#![allow(unsafe_code)]

use std::ops::Range;

use half::{bf16, f16};
use pulp::{Simd, WithSimd};
use tch::{Device, Kind, Tensor};

use crate::Result;
use crate::ops::cpu::CPU;
use crate::ops::simd::{Element, Real, RowGradient, Rows, Scan};

/// The number of logits handled at once: few enough to be scanned again from the L1 cache.
const BLOCK: usize = 1024;

macro_rules! for_kind {
    ($kind:expr, $kernel:ident $arguments:tt) => {
        match $kind {
            Kind::Double => $kernel::<f64> $arguments,
            Kind::BFloat16 => $kernel::<bf16> $arguments,
            Kind::Half => $kernel::<f16> $arguments,
            _ => $kernel::<f32> $arguments,
        }
    };
}

pub(super) fn supports(logits: &Tensor) -> bool {
    logits.device() == Device::Cpu && matches!(logits.kind(), Kind::Float | Kind::Double | Kind::BFloat16 | Kind::Half)
}

/// See [`super::rows::statistics`].
pub(super) fn statistics(logits: &Tensor, q: Option<&Tensor>) -> Result<Tensor> {
    for_kind!(logits.kind(), statistics_of(logits, q))
}

/// See [`super::rows::gradient`].
pub(super) fn gradient(logits: &Tensor, q: Option<&Tensor>, terms: &Tensor, out: &Tensor) -> Result<()> {
    for_kind!(logits.kind(), gradient_of(logits, q, terms, out))
}

fn statistics_of<E: Element>(logits: &Tensor, q: Option<&Tensor>) -> Result<Tensor> {
    let mut shape = logits.size();
    let (logits, q) = (Rows::<E>::new(logits)?, q.map(|q| Rows::like(q, &shape)).transpose()?);
    shape.pop();
    shape.push(3);
    let result = Tensor::f_empty(&shape, (Kind::Double, Device::Cpu))?;
    let out = Rows::new(&result)?;
    logits.in_parallel(&|rows| CPU.simd.dispatch(Forward { logits: &logits, q: q.as_ref(), out: &out, rows }));
    Ok(result)
}

fn gradient_of<E: Element>(logits: &Tensor, q: Option<&Tensor>, terms: &Tensor, out: &Tensor) -> Result<()> {
    let shape = logits.size();
    assert!(out.is_contiguous() && out.size() == shape, "the gradient has the logits' shape");
    let (logits, q) = (Rows::<E>::new(logits)?, q.map(|q| Rows::like(q, &shape)).transpose()?);
    let (terms, out) = (Rows::like(terms, &[&shape[..shape.len() - 1], &[5]].concat())?, Rows::new(out)?);
    logits.in_parallel(&|rows| {
        CPU.simd.dispatch(Backward { logits: &logits, q: q.as_ref(), terms: &terms, out: &out, rows });
    });
    Ok(())
}

struct Forward<'a, E: Element> {
    logits: &'a Rows<E>,
    q: Option<&'a Rows<E::Real>>,
    out: &'a Rows<f64>,
    rows: Range<usize>,
}

impl<E: Element> WithSimd for Forward<'_, E> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let mut wide = [E::Real::ZERO; BLOCK];
        for row in self.rows {
            let q = self.q.map(|q| q.row(row));
            let (mut max, mut sum, mut gap) = (E::Real::LOWEST, 0.0, 0.0);
            // `gap` sums `q * (max - x)`. When `max` rises, `gap` grows by the rise times `mass`, the sum of `q` so
            // far.
            let (mut mass, mut weighed) = (0.0, 0);
            for (index, block) in self.logits.row(row).chunks(BLOCK).enumerate() {
                let (x, start) = (E::widen(block, &mut wide), index * BLOCK);
                // A new maximum is rare, so assume none, and scan the cached block again when there is one.
                loop {
                    let found = Scan::of(simd, x, q.map_or(&[], |q| &q[start..][..x.len()]), max);
                    if found.max > max {
                        let rise = found.max.into() - max.into();
                        if let Some(q) = q {
                            mass += total(&q[weighed..start]);
                            weighed = start;
                            gap += if mass == 0.0 { 0.0 } else { mass * rise };
                        }
                        (max, sum) = (found.max, sum * (-rise).exp());
                    } else {
                        (sum, gap) = (sum + found.sum, gap + found.gap);
                        break;
                    }
                }
            }
            // SAFETY: the result is new and contiguous, and this thread alone has this row.
            unsafe { self.out.row_mut(row) }.copy_from_slice(&[max.into(), sum, gap]);
        }
    }
}

#[inline(always)]
fn total<R: Real>(values: &[R]) -> f64 {
    // The compiler may not reorder one float sum, but can vectorize 16 separate sums.
    let (groups, rest) = values.as_chunks::<16>();
    let mut sums = [0.0; 16];
    for group in groups {
        for (sum, &value) in sums.iter_mut().zip(group) {
            *sum += value.into();
        }
    }
    sums.into_iter().chain(rest.iter().map(|&value| value.into())).sum()
}

struct Backward<'a, E: Element> {
    logits: &'a Rows<E>,
    q: Option<&'a Rows<E::Real>>,
    terms: &'a Rows<f64>,
    out: &'a Rows<E>,
    rows: Range<usize>,
}

impl<E: Element> WithSimd for Backward<'_, E> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (mut wide, mut result) = ([E::Real::ZERO; BLOCK], [E::Real::ZERO; BLOCK]);
        let mut copy = Vec::new();
        for row in self.rows {
            let &[max, scale, upstream, column, hot] = self.terms.row(row) else { unreachable!("five terms a row") };
            let (row_gradient, q) = (RowGradient { max, scale, upstream }, self.q.map(|q| q.row(row)));
            let mut logits = self.logits.row(row);
            if self.out.data == self.logits.data {
                logits.clone_into(&mut copy);
                logits = &copy;
            }
            // SAFETY: the gradient is contiguous, this thread alone has this row, and `logits` is not that memory.
            let out = unsafe { self.out.row_mut(row) };
            for (index, (block, out)) in logits.chunks(BLOCK).zip(out.chunks_mut(BLOCK)).enumerate() {
                let (x, start) = (E::widen(block, &mut wide), index * BLOCK);
                let values = E::staging(out, &mut result);
                row_gradient.write(simd, x, q.map_or(&[], |q| &q[start..][..x.len()]), values);
                // The target's term is added before the only rounding to a narrow type.
                if let Some(value) = values.get_mut((column as i64 - start as i64) as usize) {
                    *value = Real::from_f64((*value).into() - upstream * hot);
                }
                E::narrow(&result, out);
            }
        }
    }
}
