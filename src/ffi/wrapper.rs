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
        // SAFETY: `wrap` wrote a `Tagged` there, whose first field says of what type, and the tensor keeps it alive.
        unsafe {
            let id = self.0.payload.cast::<TypeId>().as_ref()?;
            (*id == TypeId::of::<T>()).then(|| &(*self.0.payload.cast::<Tagged<T>>()).value)
        }
    }
}

/// A wrapper with the dtype and device of `local`, and with its storage and geometry unless others are given.
///
/// `local` is read out of the payload, which owns it.
#[inline]
pub(crate) fn wrap<T: Send + Sync + 'static>(
    payload: T,
    local: impl FnOnce(&T) -> (&Value, Option<&Storage>),
    geometry: Option<&Geometry>,
) -> Value {
    unsafe extern "C" fn drop<T>(bytes: *mut c_void) {
        // SAFETY: the shim calls this once, on the bytes written below.
        unsafe { bytes.cast::<Tagged<T>>().drop_in_place() }
    }
    const { assert!(size_of::<Tagged<T>>() <= 64 && align_of::<Tagged<T>>() <= 16) };
    let geometry = geometry.map(|Geometry { shape, strides, offset }| {
        assert_eq!(shape.len(), strides.len());
        sys::Geometry { sizes: shape.as_ptr(), strides: strides.as_ptr(), ndim: shape.len(), offset: *offset }
    });
    let mut raw = sys::Payload { bytes: MaybeUninit::uninit(), drop: drop::<T> };
    let slot = raw.bytes.as_mut_ptr().cast::<Tagged<T>>();
    // SAFETY: the value fits the slot, as asserted. The shim takes it over by copying its bytes.
    unsafe {
        slot.write(Tagged { id: TypeId::of::<T>(), value: payload });
        let (local, storage) = local(&(*slot).value);
        let local = local.tensor().expect("a wrapper is made of a tensor");
        filled(|out| sys::dt_wrap(out, local.as_ptr(), storage.map(|storage| &storage.0), geometry.as_ref(), &raw))
    }
}

/// Makes autograd on this thread redo views op by op instead of through `as_strided`.
pub(crate) fn replay_views() {
    sys::dt_replay_views();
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
    /// A storage on the device of `like`, reading which fails with `why`.
    #[inline]
    pub(crate) fn forbidden(like: &Tensor, bytes: usize, why: &'static CStr) -> Self {
        // SAFETY: a live tensor and a terminated string.
        Self(unsafe { filled(|out| sys::dt_storage_new(out, like.as_ptr(), bytes, why.as_ptr())) })
    }

    /// This storage with another size, unless a wrapper still has it or it is on another device than `like`.
    #[inline]
    pub(crate) fn reused(self, like: &Tensor, bytes: usize) -> Option<Self> {
        // SAFETY: the value is a storage, and `like` a live tensor.
        unsafe { sys::dt_storage_reuse(&self.0, like.as_ptr(), bytes) }.then_some(self)
    }

    pub(crate) fn forbid(&self, why: &'static CStr) {
        // SAFETY: the value is a storage.
        unsafe { sys::dt_storage_forbid(&self.0, why.as_ptr()) }
    }

    /// Shows readers the memory of `local`, which must be laid out as the wrappers say and never be resized.
    pub(crate) fn expose(&self, local: &Tensor) {
        // SAFETY: the value is a storage, and the shim keeps the memory of `local` alive.
        unsafe { sys::dt_storage_expose(&self.0, local.as_ptr()) }
    }
}
