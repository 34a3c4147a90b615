//! The row kernels on CPU tensors: one read forward, one read and one write backward.
#![allow(unsafe_code)]

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use pulp::{Simd, WithSimd};
use tch::{Device, Kind, Tensor};

use super::simd::{Real, RowGradient, Scan};
use crate::Result;
use crate::ffi::{is_fake_mode, parallel_for};
use crate::ops::cpu::CPU;

/// The number of logits handled at once: few enough to be scanned again from the L1 cache.
const BLOCK: usize = 1024;
/// The fewest logits worth a thread.
const GRAIN: usize = 1 << 15;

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

/// A tensor's memory as rows along its last dim.
struct Rows<T> {
    /// Keeps the memory alive.
    _tensor: Tensor,
    data: *mut T,
    /// The size and stride of each dim but the last.
    outer: Vec<(usize, usize)>,
    width: usize,
}

// SAFETY: threads only read the fields, and never touch the tensor's handle.
unsafe impl<T: Sync> Sync for Rows<T> {}

impl<T: Stored> Rows<T> {
    fn new(tensor: &Tensor) -> Result<Self> {
        assert!(tensor.kind() == T::KIND && tensor.device() == Device::Cpu, "rows are read as the type they have");
        let tensor = match (tensor.size().last(), tensor.stride().last()) {
            // libtorch has zeros with no memory behind them.
            _ if tensor.f_internal_is_zerotensor()? => tensor.f_zeros_like()?.f_contiguous()?,
            (Some(2..), Some(0 | 2..)) => tensor.f_contiguous()?,
            _ => tensor.f_resolve_neg()?,
        };
        let mut outer: Vec<_> = std::iter::zip(tensor.size(), tensor.stride()).map(|(n, s)| (n as _, s as _)).collect();
        let (width, _) = outer.pop().expect("rows have a dim");
        Ok(Self { data: tensor.data_ptr().cast(), _tensor: tensor, outer, width })
    }

    fn like(tensor: &Tensor, shape: &[i64]) -> Result<Self> {
        // A single row that is broadcast to all is made contiguous before it is expanded.
        let dense = if tensor.dim() == 1 { tensor.f_contiguous()? } else { tensor.shallow_clone() };
        Self::new(&dense.f_expand(shape, false)?)
    }

    fn in_parallel(&self, work: &(dyn Fn(Range<usize>) + Sync)) {
        if !is_fake_mode() {
            parallel_for(self.outer.iter().map(|(size, _)| size).product(), GRAIN.div_ceil(self.width.max(1)), work);
        }
    }

    /// Where a row starts. An index past the end wraps, so the row is always inside the tensor.
    fn start(&self, mut row: usize) -> *mut T {
        if self.width == 0 {
            return std::ptr::dangling_mut();
        }
        let mut offset = 0;
        for &(size, stride) in self.outer.iter().rev() {
            offset += row % size * stride;
            row /= size;
        }
        self.data.wrapping_add(offset)
    }

    fn row(&self, row: usize) -> &[T] {
        // SAFETY: the tensor is alive, holds `T`s, and its last dim is dense.
        unsafe { std::slice::from_raw_parts(self.start(row), self.width) }
    }

    /// # Safety
    /// Nothing else may use the row's memory meanwhile.
    #[allow(clippy::mut_from_ref)]
    unsafe fn row_mut(&self, row: usize) -> &mut [T] {
        // SAFETY: as in `row`, and the caller has the row to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start(row), self.width) }
    }
}

trait Stored: Copy + Sync {
    const KIND: Kind;
}

/// A type that logits come in.
trait Element: Stored {
    type Real: Real + Stored;

    /// `values` in the type of sums, by way of `buffer` if that is another type.
    fn widen<'a>(values: &'a [Self], buffer: &'a mut [Self::Real]) -> &'a [Self::Real];
    /// Where to compute the values for `out`; `narrow` then completes the write.
    fn staging<'a>(out: &'a mut [Self], buffer: &'a mut [Self::Real]) -> &'a mut [Self::Real];
    fn narrow(buffer: &[Self::Real], out: &mut [Self]);
}

macro_rules! element {
    ($type:ty, $kind:ident, $body:tt) => {
        impl Stored for $type {
            const KIND: Kind = Kind::$kind;
        }

        impl Element for $type $body
    };
    ($type:ty, $kind:ident) => {
        element!($type, $kind, {
            type Real = Self;

            fn widen<'a>(values: &'a [Self], _: &'a mut [Self]) -> &'a [Self] {
                values
            }

            fn staging<'a>(out: &'a mut [Self], _: &'a mut [Self]) -> &'a mut [Self] {
                out
            }

            fn narrow(_: &[Self], _: &mut [Self]) {}
        });
    };
    ($type:ty, $kind:ident, $widen:path, $narrow:path) => {
        element!($type, $kind, {
            type Real = f32;

            #[inline(always)]
            fn widen<'a>(values: &'a [Self], buffer: &'a mut [f32]) -> &'a [f32] {
                $widen(values, &mut buffer[..values.len()]);
                &buffer[..values.len()]
            }

            fn staging<'a>(out: &'a mut [Self], buffer: &'a mut [f32]) -> &'a mut [f32] {
                &mut buffer[..out.len()]
            }

            #[inline(always)]
            fn narrow(buffer: &[f32], out: &mut [Self]) {
                let values = &buffer[..out.len()];
                $narrow(out, values);
            }
        });
    };
}

element!(f32, Float);
element!(f64, Double);
element!(f16, Half, HalfFloatSliceExt::convert_to_f32_slice, HalfFloatSliceExt::convert_from_f32_slice);
element!(bf16, BFloat16, widen_bf16, narrow_bf16);

// The `half` crate's bf16 conversions branch, and are compiled without our instruction set.
#[inline(always)]
fn widen_bf16(values: &[bf16], out: &mut [f32]) {
    for (out, value) in out.iter_mut().zip(values) {
        *out = f32::from_bits(u32::from(value.to_bits()) << 16);
    }
}

#[inline(always)]
fn narrow_bf16(out: &mut [bf16], values: &[f32]) {
    for (out, value) in out.iter_mut().zip(values) {
        let bits = value.to_bits();
        let nearest_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        *out = bf16::from_bits((if value.is_nan() { f32::NAN.to_bits() } else { nearest_even } >> 16) as u16);
    }
}
