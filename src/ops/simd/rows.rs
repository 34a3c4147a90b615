//! Reads and writes the rows of a CPU tensor, and widens 16-bit floats on the way.
#![allow(unsafe_code)]

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use smallvec::SmallVec;
use tch::{Device, Kind, Tensor};

use super::softmax::Real;
use crate::Result;
use crate::ffi::{Info, is_fake_mode, parallel_for};

/// The fewest elements worth a thread.
const GRAIN: usize = 1 << 15;

/// A tensor's memory as rows along its last dim.
pub(in crate::ops) struct Rows<T> {
    /// Keeps the memory alive.
    _tensor: Tensor,
    pub(in crate::ops) data: *mut T,
    /// The size and stride of each dim but the last, and but those of size 1.
    outer: SmallVec<[(usize, usize); 3]>,
    width: usize,
}

// SAFETY: threads only read the fields, and never touch the tensor's handle.
unsafe impl<T: Sync> Sync for Rows<T> {}

impl<T: Stored> Rows<T> {
    pub(in crate::ops) fn new(tensor: &Tensor) -> Result<Self> {
        let info = Info::of(tensor).filter(|it| it.is_strided_on_cpu() && tensor.kind() == T::KIND);
        let info = info.expect("rows are read as the type they have");
        let (&width, outer) = info.shape().split_last().expect("rows have a dim");
        if info.is_lazy() || width > 1 && info.strides()[outer.len()] != 1 {
            let mut dense = Tensor::f_empty(info.shape(), (T::KIND, Device::Cpu))?;
            dense.f_copy_(tensor)?;
            return Self::new(&dense);
        }
        let outer = std::iter::zip(outer, info.strides()).filter(|(size, _)| **size != 1);
        let outer = outer.map(|(&size, &stride)| (size as usize, stride as usize)).collect();
        Ok(Self { data: tensor.data_ptr().cast(), _tensor: tensor.shallow_clone(), outer, width: width as usize })
    }

    pub(in crate::ops) fn count(&self) -> usize {
        self.outer.iter().map(|(size, _)| size).product()
    }

    pub(in crate::ops) fn width(&self) -> usize {
        self.width
    }

    pub(in crate::ops) fn like(tensor: &Tensor, shape: &[i64]) -> Result<Self> {
        // A single row that is broadcast to all is made contiguous before it is expanded.
        let dense = if tensor.dim() == 1 { tensor.f_contiguous()? } else { tensor.shallow_clone() };
        Self::new(&dense.f_expand(shape, false)?)
    }

    pub(in crate::ops) fn in_parallel(&self, work: &(dyn Fn(Range<usize>) + Sync)) {
        if !is_fake_mode() {
            parallel_for(self.count(), GRAIN.div_ceil(self.width.max(1)), work);
        }
    }

    /// Where a row starts. An index past the end wraps, so the row is always inside the tensor.
    #[inline(always)]
    fn start(&self, mut row: usize) -> *mut T {
        if self.width == 0 {
            return std::ptr::dangling_mut();
        }
        let mut offset = 0;
        for &(size, stride) in self.outer.iter().rev() {
            if row < size {
                return self.data.wrapping_add(offset + row * stride);
            }
            offset += row % size * stride;
            row /= size;
        }
        self.data.wrapping_add(offset)
    }

    #[inline(always)]
    pub(in crate::ops) fn row(&self, row: usize) -> &[T] {
        // SAFETY: the tensor is alive, holds `T`s, and its last dim is dense.
        unsafe { std::slice::from_raw_parts(self.start(row), self.width) }
    }

    /// # Safety
    /// Nothing else may use the row's memory meanwhile.
    #[allow(clippy::mut_from_ref)]
    pub(in crate::ops) unsafe fn row_mut(&self, row: usize) -> &mut [T] {
        // SAFETY: as in `row`, and the caller has the row to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start(row), self.width) }
    }
}

pub(in crate::ops) trait Stored: Copy + Sync {
    const KIND: Kind;
}

/// A type that rows come in.
pub(in crate::ops) trait Element: Stored {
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
