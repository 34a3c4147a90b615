//! The gradients of variables that are on all stages, where they do not come through a [shared copy](super::shared_variables).
//!
//! Adding one stage's term to such a gradient may take a collective. Stages must not wait for each other in backward, so
//! the terms add up beside the variable, as a shared copy's do.

use std::cell::{Cell, RefCell};

use tch::Tensor;

use crate::context::{self, Mode};
use crate::ffi::Info;
use crate::ffi::autograd::{attach, backward_accumulates, grad_enabled};
use crate::layout::Part;
use crate::tensor::Sharded;
use crate::tensor::convert::required;
use crate::{Mesh, Result};

/// The mode of a thread in all of a pipeline's passes, also in the backward passes that interrupt the closure.
pub(super) struct LateGradients {
    mesh: Mesh,
    axis: usize,
    is_returning: Cell<bool>,
    /// Each variable with the sum of its terms.
    totals: RefCell<Vec<(Tensor, Tensor)>>,
}

impl Mode for LateGradients {}

/// Whether a pipeline runs along this axis, so that its members are at different points of the program.
pub(crate) fn runs_along(mesh: &Mesh, axis: usize) -> bool {
    context::current::<LateGradients>().is_some_and(|it| it.mesh == *mesh && it.axis == axis)
}

/// Whether a pipeline takes over `gradient`, which is new for `leaf`. `place` places it as the leaf is.
pub(crate) fn take_gradient(leaf: &Tensor, gradient: &Tensor, place: impl FnOnce() -> Result<Tensor>) -> Result<bool> {
    let Some(late) = context::current::<LateGradients>().filter(|it| !it.is_returning.get()) else { return Ok(false) };
    let Some((variable, gradient)) = Sharded::of(leaf)?.zip(Sharded::of(gradient)?) else { return Ok(false) };
    let part = |it: &Sharded| (*it.mesh() == late.mesh).then(|| it.layout().parts[late.axis]);
    let is_term =
        matches!((part(&variable), part(&gradient)), (Some(Part::Replicate), Some(Part::At(_) | Part::Partial(_))));
    let is_added = leaf.requires_grad() && backward_accumulates() && !grad_enabled();
    if !(is_term && is_added && variable.shard.memory.name().is_variable()) {
        return Ok(false);
    }
    let (term, mut totals) = (place()?, late.totals.borrow_mut());
    let identity = |tensor: &Tensor| Info::of(tensor).map(|it| it.identity());
    match totals.iter_mut().find(|(other, _)| identity(other) == identity(leaf)) {
        Some((_, total)) => *total = total.f_add(&term)?,
        None => totals.push((leaf.shallow_clone(), term)),
    }
    Ok(true)
}

impl LateGradients {
    pub(super) fn new(mesh: &Mesh, axis: usize) -> Self {
        Self { mesh: mesh.clone(), axis, is_returning: Cell::new(false), totals: RefCell::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.totals.borrow().is_empty()
    }

    /// Gives each variable its total. `first` runs before that, and its gradients too go straight to their variables.
    pub(super) fn return_after(&self, first: impl FnOnce() -> Result<()>) -> Result<()> {
        self.is_returning.set(true);
        scopeguard::defer!(self.is_returning.set(false));
        first()?;
        // The ranks have met the variables in different orders.
        let mut totals = Vec::new();
        for (leaf, total) in self.totals.take() {
            let sharded = required(&leaf, "backward")?;
            totals.push(((sharded.shard.memory.name().text(), sharded.fingerprint().calls), leaf, total));
        }
        totals.sort_by_key(|(key, ..)| *key);
        for (_, leaf, total) in totals {
            attach(Tensor::from(0.0), &[&leaf], &[], move |_, _, _| Ok(vec![Some(total.shallow_clone())]))?
                .f_backward()?;
        }
        Ok(())
    }
}
