//! Variables that a stage reads in a pipeline and does not own alone, as the last stage does a tied embedding.
//!
//! The stage gets one copy for all micro-batches. Their gradients add up beside the copy, and the sum goes to the variable at the
//! end of the pipeline.

use std::cell::RefCell;
use std::sync::Arc;

use parking_lot::Mutex;
use tch::Tensor;

use super::stage_copy::{Request, StageCopy};
use crate::context::Mode;
use crate::ffi::autograd::{attach, backward_accumulates, grad_enabled, leaf_of};
use crate::layout::Layout;
use crate::tensor::Sharded;
use crate::tensor::convert::{as_gradient_of, moved_with_strides};
use crate::{Mesh, Result};

/// The mode of a thread that runs a pipeline.
pub(super) struct Pipeline {
    pub mesh: Mesh,
    pub axis: usize,
    /// In the order in which they were first read, which is the same on all ranks.
    shared: RefCell<Vec<SharedVariable>>,
}

impl Mode for Pipeline {}

pub(super) struct SharedVariable {
    /// The variable, or a view of it.
    original: Tensor,
    copy: StageCopy,
    gradient: Arc<Mutex<Option<Tensor>>>,
}

impl Pipeline {
    pub(super) fn new(mesh: &Mesh, axis: usize) -> Self {
        Self { mesh: mesh.clone(), axis, shared: RefCell::default() }
    }

    /// `tensor`, which is a variable or a view of one, laid out as `target`. It is differentiable.
    pub(super) fn share(&self, op: &str, tensor: &Tensor, source: &Sharded, target: &Layout) -> Result<Tensor> {
        let request = Request::new(op, tensor, source, target)?;
        for earlier in self.shared.borrow().iter() {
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
        let kept = StageCopy::new(request, tensor, source, &copy)?;
        self.shared.borrow_mut().push(SharedVariable { original: tensor.shallow_clone(), copy: kept, gradient });
        Ok(copy)
    }

    pub(super) fn take_shared(&self) -> Vec<SharedVariable> {
        self.shared.take()
    }
}

impl SharedVariable {
    /// Gives the variable the sum of its copy's gradients.
    pub(super) fn return_gradient(self) -> Result<()> {
        let Self { original, copy, gradient } = self;
        drop(copy);
        let Some((gradient, sharded)) = gradient.lock().take().zip(Sharded::of(&original)?) else { return Ok(()) };
        // tch cannot start a backward pass from a gradient, so it starts from a number whose backward gives this one.
        let gradient = Mutex::new(Some(gradient));
        let start = attach(Tensor::from(0.0), &[&original], &[], move |_, _, _| {
            let Some(gradient) = gradient.lock().take() else { return Ok(vec![None]) };
            Ok(vec![Some(as_gradient_of(&sharded.layout(), &gradient, sharded.mesh())?)])
        })?;
        Ok(start.f_backward()?)
    }
}
