//! Reads a tensor's metadata, and the Rust value that a wrapper carries.

use std::any::TypeId;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::Range;

use tch::Tensor;

use super::sys::{self, Value, filled, slice};
use crate::layout::{Dims, strides};

/// The sizes, strides and storage offset of a tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Geometry {
    pub shape: Dims,
    pub strides: Dims,
    pub offset: i64,
}

impl Geometry {
    pub(crate) fn contiguous(shape: &[i64]) -> Self {
        Self { shape: shape.into(), strides: strides::contiguous(shape), offset: 0 }
    }

    pub(crate) fn dense(shape: &[i64], order: &[i64]) -> Self {
        Self { shape: shape.into(), strides: strides::dense(shape, order), offset: 0 }
    }

    /// The dims from the slowest in memory to the fastest.
    pub(crate) fn order(&self) -> Dims {
        strides::order(&self.shape, &self.strides)
    }

    /// True if the elements fill a range of memory with no gap and no overlap.
    pub(crate) fn is_dense(&self) -> bool {
        strides::equivalent(&self.shape, &self.strides, &strides::dense(&self.shape, &self.order()))
    }

    /// The range of the storage, in elements, from the tensor's first element to its last.
    pub(crate) fn span(&self) -> Range<i64> {
        self.offset..self.offset + strides::span(&self.shape, &self.strides)
    }

    /// How many elements a storage needs to hold a tensor of this geometry.
    pub(crate) fn elements(&self) -> usize {
        self.span().end as usize
    }

    /// Whether `value` is a tensor with these very strides and this offset.
    #[inline]
    pub(crate) fn has_strides_of(&self, value: &Value) -> bool {
        // SAFETY: the shim reads that many strides.
        unsafe { sys::dt_has_strides(value, self.strides.as_ptr(), self.strides.len(), self.offset) }
    }
}

/// A tensor's metadata, read in one call. It borrows from the tensor; [`Exclusive`](super::Exclusive) keeps that sound.
#[derive(Clone, Copy)]
pub(crate) struct Info<'a>(sys::Info, Option<TypeId>, PhantomData<&'a Tensor>);

/// A payload as a wrapper stores it.
#[repr(C)]
pub(super) struct Tagged<T> {
    pub id: TypeId,
    pub value: T,
}

impl<'a> Info<'a> {
    /// # Safety
    /// `tensor` must point at an `at::Tensor` for all of `'a`.
    #[inline]
    pub(super) unsafe fn read(tensor: sys::TensorPtr) -> Self {
        // SAFETY: the shim fills the struct, and a payload starts with its type.
        unsafe {
            let raw: sys::Info = filled(|out| sys::dt_info(tensor, out));
            // The type is read now, because a placeholder's payload may be freed while this lives.
            Self(raw, raw.payload.cast::<TypeId>().as_ref().copied(), PhantomData)
        }
    }

    /// `None` for an undefined tensor.
    pub(crate) fn of(tensor: &'a Tensor) -> Option<Self> {
        // SAFETY: the tensor is borrowed for `'a`.
        tensor.defined().then(|| unsafe { Self::read(tensor.as_ptr()) })
    }

    #[inline]
    pub(crate) fn shape(&self) -> &'a [i64] {
        // SAFETY: the tensor owns `ndim` sizes.
        unsafe { slice(self.0.geometry.sizes, self.0.geometry.ndim) }
    }

    #[inline]
    pub(crate) fn strides(&self) -> &'a [i64] {
        // SAFETY: the tensor owns `ndim` strides.
        unsafe { slice(self.0.geometry.strides, self.0.geometry.ndim) }
    }

    pub(crate) fn offset(&self) -> i64 {
        self.0.geometry.offset
    }

    pub(crate) fn geometry(&self) -> Geometry {
        Geometry { shape: self.shape().into(), strides: self.strides().into(), offset: self.offset() }
    }

    /// libtorch's number for the element type.
    pub(crate) fn dtype(&self) -> i8 {
        self.0.dtype
    }

    pub(crate) fn itemsize(&self) -> usize {
        self.0.itemsize.into()
    }

    /// A number that differs between devices.
    pub(crate) fn device(&self) -> i16 {
        self.0.device
    }

    /// False for sparse, nested, quantized and symbolic tensors, whose shape reads as empty.
    pub(crate) fn is_strided(&self) -> bool {
        self.0.strided
    }

    pub(crate) fn is_strided_on_cpu(&self) -> bool {
        // libtorch numbers the CPU 0, in the high byte.
        self.is_strided() && self.device() >> 8 == 0
    }

    /// Whether libtorch made this tensor of a number, as in `x * 2`.
    pub(crate) fn is_number(&self) -> bool {
        self.0.number
    }

    /// Whether the memory lacks the values: they are zeros, or are yet to be negated or conjugated.
    pub(crate) fn is_lazy(&self) -> bool {
        self.0.lazy
    }

    /// The number that libtorch made this tensor of, unless the number is complex.
    pub(crate) fn number(&self) -> Option<f64> {
        (!self.0.value.is_nan()).then_some(self.0.value)
    }

    /// Equal for two handles of the very same tensor.
    pub(crate) fn identity(&self) -> usize {
        self.0.identity as usize
    }

    pub(crate) fn is_wrapper(&self) -> bool {
        !self.0.payload.is_null()
    }

    /// What the tensor was wrapped with, if that is a `T`.
    #[inline]
    pub(crate) fn payload<T: Payload>(&self) -> Option<&'a T> {
        // SAFETY: the payload is a `Tagged<T>`, and the tensor keeps it alive.
        (self.1 == Some(TypeId::of::<T>())).then(|| unsafe { &(*self.0.payload.cast::<Tagged<T>>()).value })
    }
}

/// # Safety
/// `payload` must be null, or that of a wrapper which keeps it for all of `'a`.
#[inline]
pub(super) unsafe fn downcast<'a, T: 'static>(payload: *const c_void) -> Option<&'a T> {
    // SAFETY: `wrap` wrote a `Tagged` there, whose first field says of what type.
    unsafe {
        let id = payload.cast::<TypeId>().as_ref()?;
        (*id == TypeId::of::<T>()).then(|| &(*payload.cast::<Tagged<T>>()).value)
    }
}

/// What a wrapper carries.
pub(crate) trait Payload: Sized + Send + Sync + 'static {
    /// Called when the last tensor that carries the payload is dropped.
    fn release(self) {}

    /// True if ops on the wrapper go first to the handler at the top key.
    fn goes_to_top(&self) -> bool {
        false
    }
}

/// Whether libtorch's number for an element type is that of f16, f32, f64 or bf16.
pub(crate) fn is_float_dtype(dtype: i64) -> bool {
    matches!(dtype, 5..=7 | 15)
}
