//! What an optimizer is given to update.

use tch::Tensor;

use super::clipping::Divisor;
use crate::Result;
use crate::ffi::Info;
use crate::layout::Layout;
use crate::tensor::{Sharded, wrap};
use crate::trace::Label;

/// One variable in one step.
///
/// If the variable is a DTensor, so are the weight, the gradient and the buffers. They have one layout, in which each rank
/// holds the part that it updates. So elementwise ops do not communicate, and any other op, such as a norm, gives the whole
/// variable's result.
#[derive(Debug)]
#[non_exhaustive]
pub struct Update {
    /// The variable's name, or the first of its names.
    pub name: String,
    /// The variable's values. Write them in place, or assign new ones.
    pub weight: Tensor,
    /// Reduced, and clipped if the step clips.
    pub gradient: Tensor,
    /// In the order of [`Optimizer::buffers`](super::Optimizer::buffers). Write them in place, or assign new ones.
    pub buffers: Vec<Tensor>,
    /// The learning rate of the variable's group.
    pub lr: f64,
    /// The weight decay of the variable's group. The optimizer applies it.
    pub weight_decay: f64,
    /// The number of this update of the variable, from 1. It is one plain f64 on the weight's device, because only a GPU
    /// knows which steps it has skipped.
    pub step: Tensor,
}

/// Updates that have the same rates, step, dtype and device, and whose variables share no memory.
pub struct Batch<'a> {
    pub(super) updates: Vec<Update>,
    /// What the gradients have yet to be divided by.
    pub(super) divisor: Option<&'a Divisor>,
    /// A flag on a GPU. If it is true, the weights and the buffers must keep their values.
    pub(super) skips: Option<Tensor>,
}

impl Batch<'_> {
    /// Divides the gradients, for an update that does not do that in its own pass.
    pub(super) fn clip(&mut self) -> Result<()> {
        let Some(divisor) = self.divisor.take() else { return Ok(()) };
        divisor.divide(&Vec::from_iter(self.updates.iter().map(|it| &it.gradient)))
    }
}

impl Update {
    /// Runs `f`, and leaves what it gave the weight and the buffers in their own memory, unless `skips` is true.
    pub(super) fn run<T>(&mut self, skips: Option<&Tensor>, f: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let mut originals = Vec::from_iter(self.written().map(|it| it.shallow_clone()));
        let before = Vec::from_iter(originals.iter().filter(|_| skips.is_some()).map(Tensor::copy));
        let result = f(self);
        let buffers = Vec::from_iter(originals[1..].iter().map(Tensor::shallow_clone));
        let weight = std::mem::replace(&mut self.weight, originals[0].shallow_clone());
        let assigned = [weight].into_iter().chain(std::mem::replace(&mut self.buffers, buffers));
        let value = result?;

        // One assigned tensor may be another's original, as after a swap, so all are read before any is written.
        let identity = |tensor: &Tensor| Info::of(tensor).map(|info| info.identity());
        let new_values =
            |(new, original): (Tensor, &Tensor)| (identity(&new) != identity(original)).then(|| new.copy());
        let new_values = Vec::from_iter(assigned.zip(&originals).map(new_values));
        for (original, new) in originals.iter_mut().zip(new_values) {
            if let Some(new) = new {
                original.f_copy_(&new)?;
            }
        }
        if let Some(skips) = skips {
            let skips = replicated_like(skips, &self.weight)?;
            for (original, before) in originals.iter_mut().zip(before) {
                original.f_copy_(&before.f_where_self(&skips, original)?)?;
            }
        }
        Ok(value)
    }

    /// The weight, and then the buffers.
    pub(super) fn written(&self) -> impl Iterator<Item = &Tensor> {
        [&self.weight].into_iter().chain(&self.buffers)
    }
}

/// All ranks have computed the flag from one all-reduce. As a plain operand it would be copied to the host and compared.
fn replicated_like(flag: &Tensor, like: &Tensor) -> Result<Tensor> {
    let Some(like) = Sharded::of(like)? else { return Ok(flag.shallow_clone()) };
    wrap(flag, like.mesh(), &Layout::replicated(&[], like.mesh().sizes()), &Label::unchecked("clip_grad_norm"))
}
