//! Local values that can be made again: a stamp, and a way to refill them.

use std::any::Any;
use std::ffi::CStr;

use parking_lot::Mutex;
use tch::Tensor;

use super::copies::copy_into;
use super::stamp::Stamp;
use crate::trace::Label;
use crate::{Result, ffi};

pub(crate) trait Refill: Any + Send + Sync {
    /// The values for `local`, whose memory may be freed. `None` says that `local` has them now.
    ///
    /// `input` is a tensor to make them from. The caller passes it where the refill must not keep one alive.
    fn values(&self, local: &Tensor, input: Option<&Tensor>, label: &Label) -> Result<Option<Tensor>>;

    /// The stamp of the source as it is now, if the values are to follow its writes.
    fn stamp(&self) -> Result<Option<Stamp>> {
        Ok(None)
    }

    /// Passes a write to `local` on to the source.
    fn write_back(&self, _local: &Tensor, _label: &Label) -> Result<()> {
        Ok(())
    }
}

/// The state of a local tensor whose values are computed when they are read: a gathered view, a lazy `log_softmax`, or a copy whose
/// memory is freed until backward. The caller holds the tensor.
pub(crate) struct Derived {
    refill: Box<dyn Refill>,
    state: Mutex<State>,
}

enum State {
    Filled(Option<Stamp>),
    /// The memory holds no values, or old ones.
    Invalid,
    Freed,
}

impl Derived {
    /// For a tensor that has no values yet.
    pub(crate) fn new(refill: impl Refill) -> Self {
        Self { refill: Box::new(refill), state: Mutex::new(State::Invalid) }
    }

    /// For a tensor that has just been given its values.
    pub(crate) fn filled(refill: impl Refill) -> Result<Self> {
        Ok(Self { state: Mutex::new(State::Filled(refill.stamp()?)), refill: Box::new(refill) })
    }

    /// Its refill, if that is an `R`.
    pub(crate) fn refill<R: Refill>(&self) -> Option<&R> {
        (&*self.refill as &dyn Any).downcast_ref()
    }

    pub(crate) fn is_stale(&self) -> bool {
        match &*self.state.lock() {
            State::Filled(stamp) => stamp.as_ref().is_some_and(|stamp| !stamp.is_current()),
            State::Invalid | State::Freed => true,
        }
    }

    pub(crate) fn is_freed(&self) -> bool {
        matches!(*self.state.lock(), State::Freed)
    }

    /// Makes it stale, whatever its stamp says.
    pub(crate) fn invalidate(&self) {
        if !self.is_freed() {
            *self.state.lock() = State::Invalid;
        }
    }

    /// Frees the memory of `local` and of all its views. Until the next update, reading them fails with `why`.
    pub(crate) fn free(&self, local: &Tensor, why: &CStr) {
        *self.state.lock() = State::Freed;
        ffi::free_memory(local, why);
    }

    /// Refills `local` if it is stale, and says whether it was. The arguments are those of [`Refill::values`].
    pub(crate) fn update(&self, local: &Tensor, input: Option<&Tensor>, label: &Label) -> Result<bool> {
        if !self.is_stale() {
            return Ok(false);
        }
        let values = self.refill.values(local, input, label)?;
        if self.is_freed() {
            ffi::restore_memory(local)?;
            *self.state.lock() = State::Invalid;
        }
        if let Some(values) = values {
            // Through an alias, so that autograd sees no write.
            tch::no_grad(|| copy_into(&ffi::alias(local, None)?, &values))?;
        }
        self.mark_current()?;
        Ok(true)
    }

    /// Records that the local tensor has the values which its source has now.
    pub(super) fn mark_current(&self) -> Result<()> {
        *self.state.lock() = State::Filled(self.refill.stamp()?);
        Ok(())
    }

    pub(super) fn write_back(&self, local: &Tensor, label: &Label) -> Result<()> {
        self.refill.write_back(local, label)
    }
}
