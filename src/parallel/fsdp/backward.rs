//! Ties FSDP to a backward pass, at whose end all gradients have been reduced and no unit is gathered.

use std::sync::Arc;

use parking_lot::Mutex;
use tch::Tensor;

use super::expressions::applies_to;
use super::keep::keeps_gradient;
use super::membership::{Membership, MeshState};
use super::reduce_scatter::{ReduceScatters, only_step};
use crate::ffi::autograd::{after_backward, backward_accumulates, backward_pass, grad_enabled};
use crate::tensor::Sharded;
use crate::{Mesh, Result};

/// The gradients of the running backward pass, or `None` outside one. The first call in a pass queues the clean-up for its end.
pub(super) fn join_backward(state: &Arc<MeshState>, mesh: &Mesh) -> Result<Option<Arc<Mutex<ReduceScatters>>>> {
    let Some(pass) = backward_pass() else { return Ok(None) };
    let mut last = state.backward.lock();
    if let Some(known) = last.as_ref().filter(|(number, _)| *number == pass).and_then(|(_, it)| it.upgrade()) {
        return Ok(Some(known));
    }
    let gradients = Arc::new(Mutex::new(ReduceScatters::default()));
    *last = Some((pass, Arc::downgrade(&gradients)));
    let (state, mesh, owned) = (state.clone(), mesh.clone(), gradients.clone());
    after_backward(move || {
        let _lock = mesh.world().lock();
        state.all_gathers.lock().release(&mesh)?;
        owned.lock().finish(&mesh)
    })?;
    Ok(Some(gradients))
}

/// What becomes of a variable's new gradient.
pub(crate) enum Gradient {
    /// It will be reduce-scattered with its unit's, and added to the variable's.
    Taken,
    /// It is to stay whole until `keep_gathered` ends.
    Kept,
    /// It is to be placed by itself.
    Left,
}

/// Takes over the gradient of a variable if it can be reduce-scattered with its unit's.
pub(crate) fn take_gradient(variable: &Tensor, sharded: &Sharded, grad: &Tensor) -> Result<Gradient> {
    let mesh = sharded.mesh();
    // Autograd drops the gradient of a variable that has been frozen since forward.
    if !applies_to(&sharded.shard) || !variable.requires_grad() {
        return Ok(Gradient::Left);
    }
    let Some(membership) = Membership::of(variable, mesh) else { return Ok(Gradient::Left) };
    let gradients = join_backward(&membership.state, mesh)?.filter(|_| backward_accumulates() && !grad_enabled());
    let Some((gradients, grad)) = gradients.zip(Sharded::of(grad)?.filter(|it| it.mesh() == mesh)) else {
        return Ok(Gradient::Left);
    };
    let Some(step) = only_step(sharded, &grad, membership.unit.axis) else { return Ok(Gradient::Left) };
    let _lock = mesh.world().lock();
    if keeps_gradient(variable, &step)? {
        return Ok(Gradient::Kept);
    }
    gradients.lock().add(membership.unit.clone(), variable, grad)?;
    Ok(Gradient::Taken)
}
