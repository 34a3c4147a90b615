//! Tensors that carry a Rust value and send their ops to the handlers.

use std::any::TypeId;
use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::mem::MaybeUninit;

use tch::Tensor;

use super::value::{filled, slice};
use super::{Value, check, sys};
use crate::Result;
use crate::layout::{Dims, strides};

/// The sizes, strides and storage offset of a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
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

    /// Whether its elements fill a stretch of memory, each once.
    pub(crate) fn is_dense(&self) -> bool {
        strides::equivalent(&self.shape, &self.strides, &strides::dense(&self.shape, &self.order()))
    }

    /// The elements that a storage for it holds.
    pub(crate) fn elements(&self) -> usize {
        (self.offset + strides::span(&self.shape, &self.strides)) as usize
    }

    /// Whether `value` is a tensor with these very strides and this offset.
    #[inline]
    pub(crate) fn has_strides_of(&self, value: &Value) -> bool {
        // SAFETY: the shim reads that many strides.
        unsafe { sys::dt_has_strides(value, self.strides.as_ptr(), self.strides.len(), self.offset) }
    }
}

/// A geometry in the form from which wrappers are quickest to make.
pub(crate) struct Pattern {
    tensor: Value,
    /// Its [`Geometry::elements`].
    pub elements: usize,
}

impl From<&Geometry> for Pattern {
    fn from(geometry: &Geometry) -> Self {
        let Geometry { shape, strides, offset } = geometry;
        assert_eq!(shape.len(), strides.len());
        let raw =
            sys::Geometry { sizes: shape.as_ptr(), strides: strides.as_ptr(), ndim: shape.len(), offset: *offset };
        // SAFETY: the shim copies `ndim` sizes and strides.
        let tensor = unsafe { filled(|out| sys::dt_pattern(out, &raw)) };
        Self { tensor, elements: geometry.elements() }
    }
}

/// A tensor's metadata, read in one call. It must not be kept across a change of that tensor's metadata.
#[derive(Clone, Copy)]
pub(crate) struct Info<'a>(sys::Info, PhantomData<&'a Tensor>);

#[repr(C)]
struct Tagged<T> {
    id: TypeId,
    value: T,
}

impl<'a> Info<'a> {
    /// # Safety
    /// `tensor` must point at a defined `at::Tensor` for all of `'a`.
    #[inline]
    pub(super) unsafe fn read(tensor: sys::TensorPtr) -> Self {
        // SAFETY: the shim fills the struct.
        Self(unsafe { filled(|out| sys::dt_info(tensor, out)) }, PhantomData)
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

    /// False for sparse, nested and quantized tensors, whose shape reads as empty.
    pub(crate) fn is_strided(&self) -> bool {
        self.0.strided
    }

    /// Whether libtorch made this tensor of a number, as in `x * 2`.
    pub(crate) fn is_number(&self) -> bool {
        self.0.number
    }

    /// The value of such a tensor, unless it is complex.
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
    pub(crate) fn payload<T: 'static>(&self) -> Option<&'a T> {
        // SAFETY: the tensor keeps its payload alive.
        unsafe { downcast(self.0.payload) }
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
    /// Called when the last tensor that carries it is dropped.
    fn release(self) {}
}

/// A wrapper with the dtype and device of `local`, and with its storage and geometry unless others are given.
///
/// `local` is read out of the payload, which owns it.
#[inline]
pub(crate) fn wrap<T: Payload>(
    payload: T,
    local: impl FnOnce(&T) -> (&Value, Option<&Storage>),
    pattern: Option<&Pattern>,
) -> Value {
    unsafe extern "C" fn drop<T: Payload>(bytes: *mut c_void) {
        // SAFETY: the shim calls this once, on the bytes written below.
        unsafe { bytes.cast::<Tagged<T>>().read() }.value.release();
    }
    const { assert!(size_of::<Tagged<T>>() <= 64 && align_of::<Tagged<T>>() <= 16) };
    let mut raw = sys::Payload { bytes: MaybeUninit::uninit(), drop: drop::<T> };
    let slot = raw.bytes.as_mut_ptr().cast::<Tagged<T>>();
    // SAFETY: the value fits the slot, as asserted. The shim takes it over by copying its bytes.
    unsafe {
        slot.write(Tagged { id: TypeId::of::<T>(), value: payload });
        let (local, storage) = local(&(*slot).value);
        filled(|out| sys::dt_wrap(out, local, storage.map(|it| &it.0), pattern.map(|it| &it.tensor), &raw))
    }
}

/// Turns `tensor` into `source` in place, so that every handle of it follows. Its autograd state stays.
pub(crate) fn adopt(tensor: &Tensor, source: &Tensor) -> Result<()> {
    // SAFETY: both are live tensors.
    check(unsafe { sys::dt_adopt(tensor.as_ptr(), source.as_ptr()) })
}

/// The same data outside any graph, made without calling an op. Its writes are counted with those of `counter`.
pub(crate) fn alias(tensor: &Tensor, counter: Option<&Tensor>) -> Result<Tensor> {
    let mut out = Value::none();
    // SAFETY: both are live tensors or null.
    check(unsafe { sys::dt_alias(&mut out, tensor.as_ptr(), counter.map_or(std::ptr::null(), Tensor::as_ptr)) })?;
    Ok(out.to_tensor().unwrap_or_default())
}

/// The number of writes that autograd has seen.
pub(crate) fn version(tensor: &Tensor) -> i64 {
    // SAFETY: a live tensor.
    unsafe { sys::dt_version(tensor.as_ptr()) }
}

/// A tensor like this one, without data, on the meta device.
pub(crate) fn meta(tensor: &Tensor) -> Value {
    assert!(Info::of(tensor).is_some_and(|info| info.is_strided()));
    // SAFETY: a live tensor that has a storage.
    unsafe { filled(|out| sys::dt_meta(out, tensor.as_ptr())) }
}

/// The storage of wrappers whose data pointer must not always be read.
pub(crate) struct Storage(Value);

impl Storage {
    /// A storage with the device and element size of the tensor `like`, reading which fails with `why`.
    #[inline]
    pub(crate) fn forbidden(like: &Value, elements: usize, why: &'static CStr) -> Self {
        // SAFETY: the string is terminated.
        Self(unsafe { filled(|out| sys::dt_storage_new(out, like, elements, why.as_ptr())) })
    }

    /// Gives this storage another size, unless a wrapper still has it or it is on another device than `like`.
    #[inline]
    pub(crate) fn reuse(&mut self, like: &Value, elements: usize) -> bool {
        // SAFETY: the value is a storage.
        unsafe { sys::dt_storage_reuse(&self.0, like, elements) }
    }

    pub(crate) fn forbid(&self, why: &'static CStr) {
        // SAFETY: the value is a storage.
        unsafe { sys::dt_storage_forbid(&self.0, why.as_ptr()) }
    }

    /// Shows readers the memory of `local`, which must be laid out as the wrappers say. It cannot grow after this.
    pub(crate) fn expose(&self, local: &Tensor) {
        // SAFETY: the value is a storage, and the shim keeps the memory of `local` alive.
        unsafe { sys::dt_storage_expose(&self.0, local.as_ptr()) }
    }
}
