//! Gathered operands for a kernel that runs under libtorch's own autograd, which saves them for backward.
//!
//! Their memory is freed when the kernel returns, and refilled just before backward reaches the kernel.

use std::sync::Arc;

use tch::Tensor;

use super::eviction::note_use;
use super::expressions::with_expression;
use super::replay::{from_unit, local_as};
use crate::ffi::autograd::attach;
use crate::ffi::{self, Geometry};
use crate::layout::{Axes, Layout};
use crate::tensor::convert::redistribute;
use crate::tensor::{Derived, Refill, Sharded, copy_as};
use crate::trace::Label;
use crate::{Mesh, Result};

/// Makes a temporary from its original, which autograd holds until backward.
struct Remake<F>(F);

impl<F: Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static> Refill for Remake<F> {
    fn values(&self, _: &Tensor, original: Option<&Tensor>, _: &Label) -> Result<Option<Tensor>> {
        tch::no_grad(|| self.0(original.expect("backward passes the original"))).map(Some)
    }
}

#[derive(Default)]
pub(crate) struct Temporaries {
    originals: Vec<Tensor>,
    copies: Vec<Tensor>,
    states: Vec<Arc<Derived>>,
}

impl Temporaries {
    /// `weight` as a DTensor in the graph with this layout, which gathers along all FSDP axes.
    pub(crate) fn gather(&mut self, op: &'static str, weight: &Tensor, mesh: &Mesh, layout: Layout) -> Result<Tensor> {
        let sharded = with_expression(Sharded::on(weight, mesh, "redistribute")?, weight);
        note_use(mesh, sharded.shard.expression.iter())?;
        let order = sharded.geometry.order();
        let Some(values) = from_unit(op, &sharded, &layout)? else { return redistribute(weight, mesh, &layout) };
        let copy = copy_as(&values, &Geometry::dense(&values.size(), &order))?;
        let label = sharded.label_of_copy(op, &layout);
        let gathered = Sharded::new(&copy, mesh, &layout, &order, Axes::NONE, &label)?.into_tensor();
        self.add(weight, &copy, Remake(move |_: &Tensor| local_as(op, &sharded, &layout)))?;
        attach(gathered, &[weight], &[], |grad, _, _| Ok(vec![Some(grad.shallow_clone())]))
    }

    /// What `make` makes of `original`. That must be a plain tensor with memory of its own.
    pub(crate) fn make(
        &mut self,
        original: &Tensor,
        make: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let copy = make(original)?;
        self.add(original, &copy, Remake(make))?;
        Ok(copy)
    }

    fn add(&mut self, original: &Tensor, copy: &Tensor, refill: impl Refill) -> Result<()> {
        self.originals.push(original.shallow_clone());
        self.copies.push(ffi::alias(copy, None)?);
        self.states.push(Arc::new(Derived::filled(refill)?));
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.copies.is_empty()
    }

    /// A plain result of the kernel, with a backward that first refills the temporaries.
    pub(crate) fn refill_before(&self, result: Tensor) -> Result<Tensor> {
        if self.is_empty() {
            return Ok(result);
        }
        let (states, saved) = (self.states.clone(), Vec::from_iter(self.copies.iter().chain(&self.originals)));
        attach(ffi::alias(&result, Some(&result))?, &[&result], &saved, move |grad, saved, _| {
            let (copies, originals) = saved.split_at(states.len());
            for ((state, copy), original) in states.iter().zip(copies).zip(originals) {
                state.update(copy, Some(original), &Label::unchecked("backward"))?;
            }
            Ok(vec![Some(grad.shallow_clone())])
        })
    }

    /// Frees the temporaries. Every result must have passed through [`refill_before`](Self::refill_before).
    pub(crate) fn free(self) {
        for (state, copy) in self.states.iter().zip(&self.copies) {
            state.free(copy, c"a gathered operand was read after its layer");
        }
    }
}
