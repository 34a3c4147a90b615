//! Variables that a stage reads in a pipeline and does not own alone, as the last stage does a tied embedding.
//!
//! The stage gets one copy for all micro-batches. Their gradients add up beside the copy, and the sum goes to the variable at the
//! end of the pipeline, or before the closure can tell that it is missing.

use std::cell::RefCell;
use std::sync::Arc;

use parking_lot::Mutex;
use tch::Tensor;

use super::origin::remember_origin;
use super::stage_copy::{Request, StageCopy};
use crate::Result;
use crate::ffi::autograd::{attach, backward_accumulates, grad_enabled, leaf_of};
use crate::layout::Layout;
use crate::tensor::Sharded;
use crate::tensor::convert::{as_gradient_of, moved_with_strides};

/// In the order in which they were first read, which is the same on all ranks.
#[derive(Default)]
pub(super) struct SharedVariables(RefCell<Vec<SharedVariable>>);

struct SharedVariable {
    /// The variable, or a view of it.
    original: Tensor,
    copy: StageCopy,
    gradient: Arc<Mutex<Option<Tensor>>>,
    /// A number whose backward pass gives `original` that gradient, since tch cannot start a pass from a gradient.
    start: Tensor,
}

impl SharedVariables {
    /// `tensor`, which is a variable or a view of one, laid out as `target`. It is differentiable.
    pub(super) fn share(&self, op: &str, tensor: &Tensor, source: &Sharded, target: &Layout) -> Result<Tensor> {
        let request = Request::new(op, tensor, source, target)?;
        for earlier in self.0.borrow().iter() {
            // Without gradients, each view counts as a leaf of its own.
            if (!request.is_differentiated || leaf_of(&earlier.original) == leaf_of(tensor))
                && let Some(copy) = earlier.copy.serve(op, &request, source)?
            {
                return Ok(copy);
            }
        }
        let (copy, gradient) = (moved_with_strides(source, target)?.into_tensor(), Arc::new(Mutex::new(None)));
        let (mesh, from, to, total) =
            (source.mesh().clone(), source.layout(), target.clone(), Arc::downgrade(&gradient));
        let copy = attach(copy, &[tensor], &[], move |grad, _, _| {
            let Some(total) = total.upgrade().filter(|_| backward_accumulates() && !grad_enabled()) else {
                return Ok(vec![Some(as_gradient_of(&from, grad, &mesh)?)]);
            };
            let (grad, mut total) = (as_gradient_of(&to, grad, &mesh)?, total.lock());
            match &mut *total {
                Some(total) => drop(Tensor::f_add_(total, &grad)?),
                none => *none = Some(grad.f_mul_scalar(1)?),
            }
            Ok(vec![None])
        })?;
        remember_origin(&copy, tensor, source)?;

        let (mesh, from, total) = (source.mesh().clone(), source.layout(), gradient.clone());
        let start = attach(Tensor::from(0.0), &[tensor], &[], move |_, _, _| {
            let Some(total) = total.lock().take() else { return Ok(vec![None]) };
            Ok(vec![Some(as_gradient_of(&from, &total, &mesh)?)])
        })?;
        let (original, kept) = (tensor.shallow_clone(), StageCopy::new(request, tensor, source, &copy)?);
        self.0.borrow_mut().push(SharedVariable { original, copy: kept, gradient, start });
        Ok(copy)
    }

    /// Whether some variable lacks a gradient that its copy has got.
    pub(super) fn hold_gradients(&self) -> bool {
        self.0.borrow().iter().any(|it| it.gradient.lock().is_some())
    }

    /// Gives each variable the sum of its copy's gradients so far, and drops the copies of those that have been written.
    pub(super) fn return_gradients(&self) -> Result<()> {
        for variable in self.0.borrow().iter() {
            if variable.gradient.lock().is_some() {
                variable.start.f_backward()?;
            }
        }
        self.0.borrow_mut().retain(|it| !it.copy.is_outdated());
        Ok(())
    }
}
