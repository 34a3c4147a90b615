//! The results of a [recorded](super::recording) call, which have a shape and get their values when the call is made.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tch::Tensor;

use crate::ffi::autograd::attach;
use crate::ffi::{self, Info, Placeholder, Storage, Value};
use crate::tensor::{Shard, dtype_name};
use crate::{Error, Mesh, Result};

const OP: &str = "pipeline";

/// A forward pass, by its micro-batch and its chunk.
pub(super) type PassId = (usize, usize);

/// The one pass that may write a memory, which all its views share. Once another pass has read it, none may.
pub(super) type Writer = Arc<Mutex<Option<PassId>>>;

/// The payload of a lazy tensor.
pub(crate) struct Lazy {
    pub mesh: Mesh,
    pub stage: usize,
    pub(super) writer: Writer,
    /// Makes all recorded calls.
    compute: fn() -> Result<()>,
    like: Value,
    storage: Storage,
    /// For the aliases that `data()` and tch's factories make without an op. Those stay placeholders until their next use.
    values: OnceLock<Value>,
}

impl Placeholder for Lazy {
    fn stand_ins(&self) -> (&Value, &Storage) {
        (&self.like, &self.storage)
    }

    fn real(&self, _: &[i64]) -> Result<Value> {
        if self.is_waiting() {
            // tch prints under a lock, for which ranks that are threads would wait.
            if ffi::is_printing() {
                let reason = format!("the tensor is on stage {}, and printing cannot gather it", self.stage);
                return Err(Error::refused(OP, reason, "Call full_tensor() on every rank and print that"));
            }
            (self.compute)()?;
        }
        let reason = "this tensor has no values yet, since a later interleaved stage computes it";
        self.values
            .get()
            .cloned()
            .ok_or_else(|| Error::refused(OP, reason, "Read it on the closure's thread, or after the pipeline"))
    }
}

impl Lazy {
    /// A lazy tensor with the form of `result`.
    pub(super) fn like(
        result: &Tensor,
        mesh: &Mesh,
        stage: usize,
        writer: Writer,
        compute: fn() -> Result<()>,
    ) -> Result<Tensor> {
        let info = Info::of(result).expect("a result is defined");
        let like = info.payload::<Shard>().map_or_else(|| result.into(), |shard| shard.local.clone());
        let why =
            c"this tensor has no values yet, since a later interleaved stage computes it; call full_tensor() on it";
        let storage = Storage::forbidden(&like, 0, why);
        let lazy = Self { mesh: mesh.clone(), stage, writer, compute, like, storage, values: OnceLock::new() };
        let tensor = ffi::wrap_placeholder(lazy, &(&info.geometry()).into()).to_tensor().unwrap_or_default();
        // So that it needs a gradient if its call's result will.
        let backward = |_: &_, _: &_, _: &_| Err(Error::invalid("backward", "a lazy tensor has no graph yet"));
        tch::with_grad(|| attach(tensor, &[result], &[], backward))
    }

    pub(crate) fn of(tensor: &Tensor) -> Option<Arc<Self>> {
        (ffi::placeholder(tensor)? as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// The payload of a tensor whose call is still to be made. An alias whose call has been made gets its values.
    pub(crate) fn waiting(tensor: &Tensor) -> Result<Option<Arc<Self>>> {
        match Self::of(tensor) {
            Some(lazy) if !lazy.is_waiting() => ffi::realize(tensor).map(|()| None),
            lazy => Ok(lazy),
        }
    }

    fn is_waiting(&self) -> bool {
        self.values.get().is_none()
    }

    /// Turns a lazy tensor into the result that its call has given.
    pub(super) fn fill(tensor: &Tensor, result: Value) -> Result<()> {
        let lazy = Self::of(tensor).expect("a call is made once");
        let form = |it: &Tensor| (it.size(), dtype_name(it), it.requires_grad());
        let (expected, found) = (form(tensor), result.tensor().map(|it| form(&it)));
        if found.as_ref() != Some(&expected) {
            let reason =
                format!("a result's shape, dtype and requires_grad are {found:?}, and were to be {expected:?}");
            return Err(Error::refused(OP, reason, "Give each rank one stage"));
        }
        ffi::fill_placeholder(tensor, result)?;
        let _ = lazy.values.set(ffi::alias(tensor, None)?.into());
        Ok(())
    }
}

/// Gives a lazy tensor its values, by a turn if its call is still to be made. Any other tensor stays as it is.
pub(crate) fn compute(tensor: &Tensor) -> Result<()> {
    Lazy::of(tensor).map_or(Ok(()), |_| ffi::realize(tensor))
}

pub(crate) fn has_lazy(arguments: &[Value]) -> bool {
    arguments.iter().flat_map(Value::items).filter_map(Value::tensor).any(|it| Lazy::of(&it).is_some())
}
