//! Tensors that carry a Rust value and send their ops to the handlers.

use std::any::TypeId;
use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;

use tch::Tensor;

use super::errors::{check, or_panic};
use super::info::{Geometry, Info, Payload, Tagged};
use super::sys::{self, Value, filled};
use crate::Result;

/// A geometry in the form from which wrappers are quickest to make.
pub(crate) struct Template {
    tensor: Value,
    /// The geometry's [`Geometry::elements`].
    pub elements: usize,
}

impl From<&Geometry> for Template {
    fn from(geometry: &Geometry) -> Self {
        let Geometry { shape, strides, offset } = geometry;
        assert_eq!(shape.len(), strides.len());
        let raw =
            sys::Geometry { sizes: shape.as_ptr(), strides: strides.as_ptr(), ndim: shape.len(), offset: *offset };
        // SAFETY: the shim copies `ndim` sizes and strides.
        let tensor = unsafe { filled(|out| or_panic(sys::dt_template(out, &raw))) };
        Self { tensor, elements: geometry.elements() }
    }
}

/// A wrapper with the dtype and device of `local`, and with its storage and geometry unless others are given.
///
/// `local` is read out of the payload, which owns it.
#[inline]
pub(crate) fn wrap<T: Payload>(
    payload: T,
    local: impl FnOnce(&T) -> (&Value, Option<&Storage>),
    template: Option<&Template>,
) -> Value {
    unsafe extern "C" fn drop<T: Payload>(bytes: *mut c_void) {
        // SAFETY: the shim calls this once, on the bytes written below.
        unsafe { bytes.cast::<Tagged<T>>().read() }.value.release();
    }
    const { assert!(size_of::<Tagged<T>>() <= 80 && align_of::<Tagged<T>>() <= 16) };
    let top = payload.goes_to_top();
    let mut raw = sys::Payload { bytes: MaybeUninit::uninit(), drop: drop::<T> };
    let slot = raw.bytes.as_mut_ptr().cast::<Tagged<T>>();
    // SAFETY: the value fits the slot, as asserted. The shim takes the value over by copying its bytes, unless it fails.
    unsafe {
        slot.write(Tagged { id: TypeId::of::<T>(), value: payload });
        let (local, storage) = local(&(*slot).value);
        filled(|out| {
            if !sys::dt_wrap(out, local, storage.map(|it| &it.0), template.map(|it| &it.tensor), &raw, top) {
                fail_to_wrap(&raw);
            }
        })
    }
}

/// Drops the payload that the shim has not taken over, and panics with the shim's error.
///
/// # Safety
/// The payload must be initialised, and must not be used again.
#[cold]
unsafe fn fail_to_wrap(payload: &sys::Payload) -> ! {
    // Dropping the payload may call the shim, so the error is read first.
    let (error, mut payload) = (check(false).unwrap_err(), sys::Payload { ..*payload });
    // SAFETY: the caller's promise. The bytes have been moved into a copy with the same alignment.
    unsafe { (payload.drop)(payload.bytes.as_mut_ptr().cast()) };
    panic!("{error}")
}

/// A detached alias of `tensor`, made without calling an op. The alias shares the version counter of `counter`.
pub(crate) fn alias(tensor: &Tensor, counter: Option<&Tensor>) -> Result<Tensor> {
    let mut out = Value::none();
    // SAFETY: both are live tensors or null.
    check(unsafe { sys::dt_alias(&mut out, tensor.as_ptr(), counter.map_or(std::ptr::null(), Tensor::as_ptr)) })?;
    Ok(out.to_tensor().unwrap_or_default())
}

/// The tensor's version counter: the number of writes that autograd has seen. Zero if the tensor has no counter.
pub(crate) fn version(tensor: &Tensor) -> i64 {
    // SAFETY: a live tensor.
    unsafe { sys::dt_version(tensor.as_ptr()) }
}

/// A tensor on the meta device with the same geometry and dtype.
pub(crate) fn meta(tensor: &Tensor) -> Value {
    assert!(Info::of(tensor).is_some_and(|info| info.is_strided()));
    // SAFETY: a live tensor that has a storage.
    unsafe { filled(|out| or_panic(sys::dt_meta(out, tensor.as_ptr()))) }
}

/// Frees the memory of a plain tensor that libtorch allocated, and so of all its views. Their ops then fail with `why`.
pub(crate) fn free_memory(tensor: &Tensor, why: &CStr) {
    assert!(Info::of(tensor).is_some_and(|info| info.is_strided()));
    // SAFETY: a live tensor that has a storage. The shim copies the terminated string.
    or_panic(unsafe { sys::dt_memory_free(tensor.as_ptr(), why.as_ptr()) })
}

/// Whether libtorch did not allocate the tensor's memory, which may then be gone before the tensor is.
pub(crate) fn borrows_memory(tensor: &Tensor) -> bool {
    assert!(Info::of(tensor).is_some_and(|info| info.is_strided()));
    // SAFETY: a live tensor that has a storage.
    unsafe { sys::dt_borrows_memory(tensor.as_ptr()) }
}

/// Undoes [`free_memory`]. The new memory is uninitialised.
pub(crate) fn restore_memory(tensor: &Tensor) -> Result<()> {
    assert!(Info::of(tensor).is_some_and(|info| info.is_strided()));
    // SAFETY: a live tensor that has a storage.
    check(unsafe { sys::dt_memory_restore(tensor.as_ptr()) })
}

/// A weak reference to a tensor. A dead wrapper's payload stays until the reference is dropped.
pub(crate) struct WeakTensor(usize);

impl WeakTensor {
    pub(crate) fn of(tensor: &Tensor) -> Self {
        // SAFETY: a live tensor.
        Self(unsafe { sys::dt_weak_new(tensor.as_ptr()) } as usize)
    }

    pub(crate) fn get(&self) -> Option<Tensor> {
        // SAFETY: the weak reference is this value's own, and the shim fills the value.
        unsafe { filled(|out| sys::dt_weak_get(out, self.0 as *const c_void)) }.to_tensor()
    }
}

impl Drop for WeakTensor {
    fn drop(&mut self) {
        // SAFETY: the weak reference is this value's own, and is not used again.
        unsafe { sys::dt_weak_drop(self.0 as *mut c_void) }
    }
}

/// The storage of wrappers whose data pointer must not always be read.
pub(crate) struct Storage(Value);

impl Storage {
    /// A storage with the device and element size of the tensor `like`. Reading its data fails with `why`.
    #[inline]
    pub(crate) fn forbidden(like: &Value, elements: usize, why: &CStr) -> Self {
        // SAFETY: the string is terminated.
        Self(unsafe { filled(|out| or_panic(sys::dt_storage_new(out, like, elements, why.as_ptr()))) })
    }

    /// Resizes the storage and returns true, unless a wrapper still has the storage or `like` is on another device.
    #[inline]
    pub(crate) fn reuse(&mut self, like: &Value, elements: usize) -> bool {
        // SAFETY: the value is a storage.
        unsafe { sys::dt_storage_reuse(&self.0, like, elements) }
    }

    pub(crate) fn forbid(&self, why: &CStr) {
        // SAFETY: the value is a storage.
        unsafe { sys::dt_storage_forbid(&self.0, why.as_ptr()) }
    }

    /// Lets readers see the memory of `local`, which must be laid out as the wrappers say, and can no longer be resized.
    ///
    /// Panics, and changes nothing, if that memory cannot be read.
    pub(crate) fn expose(&self, local: &Tensor) {
        // SAFETY: the value is a storage, and the shim keeps the memory of `local` alive.
        or_panic(unsafe { sys::dt_storage_expose(&self.0, local.as_ptr()) })
    }
}

/// A weak reference to a tensor's storage.
pub(crate) struct WeakStorage(usize);

impl WeakStorage {
    pub(crate) fn of(tensor: &Tensor) -> Self {
        assert!(Info::of(tensor).is_some_and(|info| info.is_strided()));
        // SAFETY: a live tensor that has a storage.
        Self(unsafe { filled(|out| or_panic(sys::dt_weak_storage_new(out, tensor.as_ptr()))) } as usize)
    }

    /// Equal for two references to one storage.
    pub(crate) fn identity(&self) -> usize {
        self.0
    }

    /// Whether some tensor still holds the storage.
    pub(crate) fn is_held(&self) -> bool {
        // SAFETY: the weak reference is this value's own.
        unsafe { sys::dt_weak_storage_forbid(self.0 as *mut c_void, std::ptr::null()) }
    }

    /// Makes every op on the tensors that still hold the storage fail with `why`.
    pub(crate) fn forbid(&self, why: &CStr) {
        // SAFETY: the weak reference is this value's own, and the shim copies the terminated string.
        unsafe { sys::dt_weak_storage_forbid(self.0 as *mut c_void, why.as_ptr()) };
    }

    /// Undoes [`forbid`](Self::forbid).
    pub(crate) fn allow(&self) {
        // SAFETY: the weak reference is this value's own.
        unsafe { sys::dt_weak_storage_allow(self.0 as *mut c_void) }
    }
}

impl Drop for WeakStorage {
    fn drop(&mut self) {
        // SAFETY: the weak reference is this value's own, and is not used again.
        unsafe { sys::dt_weak_storage_drop(self.0 as *mut c_void) }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::Arc;

    use tch::kind::FLOAT_CPU;

    use super::super::{Op, values};
    use super::*;

    struct Local {
        tensor: Value,
        _alive: Arc<()>,
    }

    impl Payload for Local {}

    fn wrapped(tensor: impl Into<Value>, alive: &Arc<()>) -> Value {
        wrap(Local { tensor: tensor.into(), _alive: alive.clone() }, |local| (&local.tensor, None), None)
    }

    fn assert_panics<T>(expected: &str, f: impl FnOnce() -> T) {
        let message = *catch_unwind(AssertUnwindSafe(f)).err().expect("a panic").downcast::<String>().unwrap();
        assert!(message.contains(expected), "{message}");
    }

    #[test]
    fn exposing_freed_memory_panics_and_changes_nothing() -> Result<()> {
        let mut local = Tensor::ones([4], FLOAT_CPU);
        let storage = Storage::forbidden(&Value::from(&local), 4, c"still forbidden");
        free_memory(&local, c"was freed");
        assert_panics("was freed", || storage.expose(&local));
        assert_panics("storage", || storage.expose(&Tensor::ones([4], FLOAT_CPU).to_sparse_sparse_dim(1)));
        restore_memory(&local)?;
        assert_eq!(local.f_resize_([400])?.size(), [400]);
        Ok(())
    }

    #[test]
    fn memory_that_libtorch_did_not_allocate_is_not_restored() {
        let data = [0_u8; 4];
        // SAFETY: the data outlives the tensor, and nothing writes to it.
        let tensor = unsafe { Tensor::from_blob(data.as_ptr(), &[4], &[1], tch::Kind::Uint8, tch::Device::Cpu) };
        assert!(restore_memory(&tensor).unwrap_err().to_string().contains("did not allocate"));
    }

    #[test]
    fn a_template_with_too_many_elements_panics() {
        let geometry = Geometry { shape: [1 << 40, 1 << 40][..].into(), strides: [0, 0][..].into(), offset: 0 };
        assert_panics("overflow", || Template::from(&geometry));
    }

    #[test]
    fn a_storage_needs_a_tensor_to_be_like() {
        assert_panics("Expected Tensor", || Storage::forbidden(&Value::none(), 1, c""));
        let mut storage = Storage::forbidden(&Tensor::ones([1], FLOAT_CPU).into(), 1, c"");
        assert!(!storage.reuse(&Value::none(), 1) && !storage.reuse(&Tensor::new().into(), 1));
    }

    #[test]
    fn wrapping_what_has_no_storage_panics_and_drops_the_payload() {
        let alive = Arc::new(());
        assert_panics("Expected Tensor", || wrapped(Value::none(), &alive));
        assert_panics("storage", || wrapped(Tensor::ones([4], FLOAT_CPU).to_sparse_sparse_dim(1), &alive));
        assert_eq!(Arc::strong_count(&alive), 1);
    }

    #[test]
    fn an_undefined_tensor_has_no_version_and_reads_as_not_strided() {
        let undefined = Tensor::new();
        assert_eq!(version(&undefined), 0);
        // SAFETY: the tensor outlives both calls.
        let (info, kept) = unsafe { (Info::read(undefined.as_ptr()), sys::dt_kept_with(undefined.as_ptr())) };
        assert!(!info.is_strided() && !info.is_wrapper() && info.shape().is_empty() && kept.is_null());
    }

    #[test]
    fn the_shim_still_works_after_its_thread_locals_are_destroyed() {
        struct Late {
            wrapper: Option<Value>,
            error: String,
        }
        unsafe extern "C" fn at_thread_exit(late: *mut c_void) {
            // SAFETY: the key's value is the `Late` below, which nothing else uses until the thread is joined.
            let late = unsafe { &mut *late.cast::<Late>() };
            drop(wrapped(Tensor::ones([1], FLOAT_CPU), &Arc::new(())));
            late.wrapper = None;
            late.error = failing_call();
        }
        fn failing_call() -> String {
            let vectors = values([Tensor::ones([2], FLOAT_CPU), Tensor::ones([3], FLOAT_CPU)]);
            Op::call_named("dot", vectors).err().map(|error| error.to_string()).unwrap_or_default()
        }
        let (alive, mut late, mut key) = (Arc::new(()), Late { wrapper: None, error: String::new() }, 0);
        // SAFETY: `key` is writable. The C library runs such destructors after those of all thread-locals.
        assert_eq!(unsafe { libc::pthread_key_create(&mut key, Some(at_thread_exit)) }, 0);
        let early = std::thread::scope(|scope| {
            let thread = scope.spawn(|| {
                late.wrapper = Some(wrapped(Tensor::ones([1], FLOAT_CPU), &alive));
                // This one becomes a spare.
                drop(wrapped(Tensor::ones([1], FLOAT_CPU), &alive));
                // SAFETY: `late` outlives the thread.
                unsafe { libc::pthread_setspecific(key, (&raw mut late).cast()) };
                failing_call()
            });
            thread.join().unwrap()
        });
        assert!(!early.is_empty() && late.error == early, "{early:?} and {:?}", late.error);
        assert_eq!(Arc::strong_count(&alive), 1);
    }
}
