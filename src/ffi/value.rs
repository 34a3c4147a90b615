//! libtorch's boxed values.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::null;

use smallvec::SmallVec;
use tch::Tensor;

use super::errors::check;
use super::info::Info;
use super::sys::{self, Raw, Tag, Value, filled, slice};
use crate::Result;

/// The arguments or results of an op.
pub(crate) type Values = SmallVec<[Value; 6]>;

pub(crate) fn values(items: impl IntoIterator<Item: Into<Value>>) -> Values {
    items.into_iter().map(Into::into).collect()
}

/// What a [`Value`] holds. An undefined tensor reads as `None`.
pub(crate) enum View<'a> {
    None,
    Bool(bool),
    Int(i64),
    Double(f64),
    Tensor(TensorRef<'a>),
    List(&'a [Value]),
    Str(&'a str),
    Device(i64),
    Other,
}

/// A tensor that something else owns.
pub(crate) struct TensorRef<'a>(ManuallyDrop<Tensor>, PhantomData<&'a Value>);

impl<'a> TensorRef<'a> {
    /// # Safety
    /// `tensor` must point at an `at::Tensor` for all of `'a`.
    pub(super) unsafe fn new(tensor: sys::TensorPtr) -> Self {
        // SAFETY: a `C_tensor` is an `at::Tensor`, and this handle is never dropped or lent mutably.
        Self(ManuallyDrop::new(unsafe { Tensor::from_ptr(tensor.cast_mut()) }), PhantomData)
    }

    #[inline]
    pub(crate) fn info(&self) -> Info<'a> {
        // SAFETY: the tensor lives for `'a`.
        unsafe { Info::read(self.as_ptr()) }
    }
}

impl Deref for TensorRef<'_> {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.0
    }
}

impl Value {
    #[inline]
    fn new(tag: Tag, integer: i64, real: f64, pointer: *const std::ffi::c_void) -> Self {
        // SAFETY: the callers below pass a pointer that fits the tag, and the shim copies what it points at.
        unsafe { filled(|out| sys::dt_value_new(out, &Raw { tag, integer, real, pointer })) }
    }

    pub(crate) fn meta_device() -> Self {
        Self::new(Tag::Device, 0, 0.0, null())
    }

    pub(crate) fn cpu_device() -> Self {
        Self::new(Tag::Device, 1, 0.0, null())
    }

    /// A list of tensors, or of the element type of the list `like`.
    pub(crate) fn list(like: Option<&Value>, items: &[Value]) -> Self {
        assert!(like.is_none_or(|like| matches!(like.view(), View::List(_))));
        // SAFETY: `like` is a list, and the shim copies the items.
        unsafe { filled(|out| sys::dt_value_list(out, like, items.as_ptr(), items.len())) }
    }

    pub(crate) fn tensor_list<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        Self::list(None, &tensors.into_iter().map(Value::from).collect::<Values>())
    }

    /// A random generator of its own for the device of `like`.
    pub(crate) fn generator(like: &Tensor, seed: u64) -> Result<Self> {
        let mut out = Self::none();
        // SAFETY: `like` is a live tensor.
        check(unsafe { sys::dt_generator(&mut out, like.as_ptr(), seed) })?;
        Ok(out)
    }

    #[inline]
    pub(crate) fn view(&self) -> View<'_> {
        // SAFETY: the shim fills `raw`. Its pointer is to what the tag says, inside this value or owned by it.
        unsafe {
            let raw: Raw = filled(|raw| sys::dt_value_read(self, raw));
            match raw.tag {
                Tag::None => View::None,
                Tag::Bool => View::Bool(raw.integer != 0),
                Tag::Int => View::Int(raw.integer),
                Tag::Double => View::Double(raw.real),
                Tag::Tensor => View::Tensor(TensorRef::new(raw.pointer.cast())),
                Tag::List => View::List(slice(raw.pointer.cast(), raw.integer as usize)),
                Tag::String => {
                    str::from_utf8(slice(raw.pointer.cast(), raw.integer as usize)).map_or(View::Other, View::Str)
                }
                Tag::Device => View::Device(raw.integer),
                Tag::Other => View::Other,
            }
        }
    }

    #[inline]
    pub(crate) fn tensor(&self) -> Option<TensorRef<'_>> {
        if let View::Tensor(tensor) = self.view() { Some(tensor) } else { None }
    }

    /// Whether this is a tensor, and not a sparse, nested or quantized one.
    #[inline]
    pub(crate) fn is_strided(&self) -> bool {
        sys::dt_value_is_strided(self)
    }

    pub(crate) fn to_tensor(&self) -> Option<Tensor> {
        self.tensor().map(|tensor| tensor.shallow_clone())
    }

    /// The items of a list, or else the value itself.
    #[inline]
    pub(crate) fn items(&self) -> &[Value] {
        if let View::List(items) = self.view() { items } else { std::slice::from_ref(self) }
    }

    /// This value with one of its [`items`](Self::items) replaced.
    pub(crate) fn with_item(&self, position: usize, item: Self) -> Self {
        let View::List(items) = self.view() else { return item };
        let mut items = items.to_vec();
        items[position] = item;
        Self::list(Some(self), &items)
    }

    pub(crate) fn int(&self) -> Option<i64> {
        match self.view() {
            View::Int(value) => Some(value),
            View::Bool(value) => Some(value.into()),
            _ => None,
        }
    }

    pub(crate) fn float(&self) -> Option<f64> {
        if let View::Double(value) = self.view() { Some(value) } else { self.int().map(|value| value as f64) }
    }
}

impl Clone for Value {
    #[inline]
    fn clone(&self) -> Self {
        // SAFETY: the shim copy-constructs into `out`.
        unsafe { filled(|out| sys::dt_value_clone(out, self)) }
    }
}

impl Drop for Value {
    #[inline]
    fn drop(&mut self) {
        if self.owns_nothing() {
            return;
        }
        // SAFETY: the value is initialised and not used again.
        unsafe { sys::dt_value_drop(self) }
    }
}

impl From<&Tensor> for Value {
    #[inline]
    fn from(tensor: &Tensor) -> Self {
        Self::new(Tag::Tensor, 0, 0.0, tensor.as_ptr().cast())
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::from(&tensor)
    }
}

impl From<bool> for Value {
    fn from(value: bool) -> Self {
        Self::new(Tag::Bool, value.into(), 0.0, null())
    }
}

impl From<i64> for Value {
    fn from(value: i64) -> Self {
        Self::new(Tag::Int, value, 0.0, null())
    }
}

impl From<f64> for Value {
    fn from(value: f64) -> Self {
        Self::new(Tag::Double, 0, value, null())
    }
}

impl From<tch::Kind> for Value {
    fn from(kind: tch::Kind) -> Self {
        let like = Tensor::empty([0], (kind, tch::Device::Cpu));
        super::Info::of(&like).map(|info| i64::from(info.dtype())).into()
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::new(Tag::String, text.len() as i64, 0.0, text.as_ptr().cast())
    }
}

impl From<&[i64]> for Value {
    fn from(values: &[i64]) -> Self {
        Self::new(Tag::List, values.len() as i64, 0.0, values.as_ptr().cast())
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or_else(Self::none, Into::into)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rust_and_libtorch_agree_on_none() {
        assert!(matches!(Value::none().view(), View::None));
        assert!(Value::new(Tag::None, 0, 0.0, null()).owns_nothing());
        assert!(!Value::from(Tensor::from(0)).owns_nothing());
    }
}
