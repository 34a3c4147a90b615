//! Turns a live tensor into another, so that every handle of it follows.
//!
//! That frees the payload and the sizes that an [`Info`] of the tensor borrows. So only these may do it:
//!
//! | Who | Changes | Why nothing is borrowed |
//! |---|---|---|
//! | A handler | the arguments of its call, as `t_` and `resize_` do | It holds them by `&mut`, and its operands borrow from them. |
//! | A plan | the variables of a `VarStore` | It holds the store by `&mut`, and runs outside any op. |
//! | An optimizer, or the end of `keep_gathered` | the gradients that it reduces | It runs outside any op and any backward pass. |
//! | Any code | a [`Placeholder`] | Its payload is only ever cloned, and its shape stays. |
//!
//! As in libtorch, no thread may use a tensor while another changes its metadata. A placeholder's first read does not look like
//! such a change, so other threads may meanwhile [`inspect`] the tensor.

use std::any::Any;
use std::marker::PhantomData;
use std::sync::{Arc, PoisonError};

use parking_lot::RwLock;
use rustc_hash::FxHashSet;
use tch::Tensor;
use tch::nn::VarStore;

use super::errors::check;
use super::info::{Info, Payload};
use super::sys::{self, Value};
use super::wrapper::{Storage, Template, wrap};
use crate::{Error, Result};

/// The right to change what some tensors are. While it lives, nothing else can borrow from their owner.
pub(crate) struct Exclusive<'a> {
    /// The identities of those tensors. The owner keeps them alive, so no other tensor has one of these.
    tensors: FxHashSet<usize>,
    owner: PhantomData<&'a mut ()>,
}

impl<'a> Exclusive<'a> {
    /// For the tensors among a call's arguments.
    pub(crate) fn arguments(arguments: &'a mut [Value]) -> Self {
        let tensors = arguments.iter().flat_map(Value::items).filter_map(Value::tensor);
        Self { tensors: tensors.map(|it| it.info().identity()).collect(), owner: PhantomData }
    }

    /// For the variables of a store.
    pub(crate) fn variables(vs: &'a mut VarStore) -> Self {
        let store = vs.variables_.lock().unwrap_or_else(PoisonError::into_inner);
        let tensors = store.named_variables.values().filter_map(Info::of);
        Self { tensors: tensors.map(|it| it.identity()).collect(), owner: PhantomData }
    }

    /// For gradients, outside any op.
    pub(crate) fn gradients(gradients: &[&'a Tensor]) -> Self {
        let tensors = gradients.iter().filter_map(|it| Info::of(it));
        Self { tensors: tensors.map(|it| it.identity()).collect(), owner: PhantomData }
    }

    /// Turns `tensor` into `source`, and keeps its autograd state. Fails unless the owner holds `tensor`.
    pub(crate) fn adopt(&self, tensor: &Tensor, source: &Tensor) -> Result<()> {
        if !Info::of(tensor).is_some_and(|info| self.tensors.contains(&info.identity())) {
            return Err(Error::invalid(
                "adopt",
                "the tensor is neither an argument of the call nor a variable of the store",
            ));
        }
        adopt(tensor, source)
    }
}

fn adopt(tensor: &Tensor, source: &Tensor) -> Result<()> {
    // SAFETY: both are live tensors, and the callers in this file know that nothing is borrowed from the first.
    check(unsafe { sys::dt_adopt(tensor.as_ptr(), source.as_ptr()) })
}

/// The payload of a tensor that has a shape and no values yet.
pub(crate) trait Placeholder: Any + Send + Sync {
    /// An empty tensor with its dtype and device, and a storage that refuses to be read.
    fn stand_ins(&self) -> (&Value, &Storage);

    /// The tensor of this shape that it stands for. Every call gives the same one.
    fn real(&self, shape: &[i64]) -> Result<Value>;
}

/// Private, so that no other file can borrow one from a tensor.
struct Held(Arc<dyn Placeholder>);

impl Payload for Held {}

pub(crate) fn wrap_placeholder(placeholder: impl Placeholder, template: &Template) -> Value {
    fn parts(held: &Held) -> (&Value, Option<&Storage>) {
        let (like, storage) = held.0.stand_ins();
        (like, Some(storage))
    }
    wrap(Held(Arc::new(placeholder)), parts, Some(template))
}

/// `None` for any other tensor.
pub(crate) fn placeholder(tensor: &Tensor) -> Option<Arc<dyn Placeholder>> {
    Info::of(tensor)?.payload::<Held>().map(|held| held.0.clone())
}

/// Written while a placeholder turns into its tensor.
static REALIZING: RwLock<()> = RwLock::new(());

/// Runs `read`, which reads tensors' metadata and calls no op, while no other thread can [`realize`] one.
pub(crate) fn inspect<T>(read: impl FnOnce() -> T) -> T {
    let _lock = REALIZING.read_recursive();
    read()
}

/// Turns a placeholder into the tensor that it stands for. Any other tensor stays as it is.
pub(crate) fn realize(tensor: &Tensor) -> Result<()> {
    let Some(placeholder) = placeholder(tensor) else { return Ok(()) };
    let real = placeholder.real(&tensor.size())?.to_tensor().unwrap_or_default();
    assert_eq!(real.size(), tensor.size(), "a placeholder keeps its shape");
    let _lock = REALIZING.write();
    // Making the real tensor may have filled this one.
    if self::placeholder(tensor).is_some() { adopt(tensor, &real) } else { Ok(()) }
}

/// Turns a placeholder into `real`, which has its shape. Unlike [`realize`], this gives it the autograd history of `real`.
pub(crate) fn fill_placeholder(tensor: &Tensor, real: Value) -> Result<()> {
    assert!(placeholder(tensor).is_some() && real.tensor().is_some_and(|it| it.size() == tensor.size()));
    let _lock = REALIZING.write();
    // SAFETY: both are live tensors, and nothing borrows a placeholder's payload.
    check(unsafe { sys::dt_become(tensor.as_ptr(), &real) })
}

#[cfg(test)]
mod tests {
    use tch::Device;

    use super::*;

    #[test]
    fn only_the_owners_tensors_can_be_adopted() {
        let (mut vs, source) = (VarStore::new(Device::Cpu), Tensor::from_slice(&[7f32]));
        let [variable, argument, stranger] =
            [vs.root().zeros_no_train("w", &[2]), Tensor::from(0f32), Tensor::from(1f32)];
        assert!(Exclusive::arguments(&mut []).adopt(&stranger, &source).is_err());
        assert!(Exclusive::arguments(&mut [(&argument).into()]).adopt(&stranger, &source).is_err());
        assert!(Exclusive::variables(&mut vs).adopt(&argument, &source).is_err());
        assert_eq!((&stranger, &argument), (&Tensor::from(1f32), &Tensor::from(0f32)));

        Exclusive::arguments(&mut [Value::tensor_list([&argument])]).adopt(&argument, &source).unwrap();
        Exclusive::variables(&mut vs).adopt(&variable, &source).unwrap();
        assert_eq!([&argument, &variable], [&source; 2]);
    }
}
