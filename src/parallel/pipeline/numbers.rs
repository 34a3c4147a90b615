//! Single numbers on a stage outside a pipeline, where one rank alone may want to read them.

use tch::Tensor;

use super::running::Pipeline;
use crate::ffi::autograd::in_backward;
use crate::layout::Part;
use crate::tensor::Sharded;
use crate::tensor::convert::redistribute;
use crate::{Result, context, ffi};

/// `tensor` taken apart, with the axes along which a stage owns it, if it is such a number and the stages may communicate.
fn staged_number(tensor: &Tensor) -> Result<Option<(Sharded, Vec<usize>)>> {
    if !tensor.defined() || tensor.numel() != 1 || context::current::<Pipeline>().is_some() || in_backward() {
        return Ok(None);
    }
    let Some(sharded) = Sharded::of(tensor)? else { return Ok(None) };
    let layout = sharded.layout();
    let staged = layout.owners().filter(|&(axis, owner)| owner.is_stage && layout.mesh[axis] > 1);
    let axes = Vec::from_iter(staged.map(|(axis, _)| axis));
    Ok((!axes.is_empty() && !ffi::is_printing()).then_some((sharded, axes)))
}

/// A copy on all stages of a call's result, if that is a single number. It is differentiable.
pub(crate) fn replicate_number(result: &Tensor) -> Result<Option<Tensor>> {
    let Some((sharded, axes)) = staged_number(result)? else { return Ok(None) };
    let target = sharded.layout().map(|axis, part| if axes.contains(&axis) { Part::Replicate } else { part });
    redistribute(result, sharded.mesh(), &target).map(Some)
}

/// Some numbers stay on their stage: variables, views, and those that a pipeline's closure made. Ends the job if this rank reads one
/// alone, which could otherwise wait for the timeout.
pub(crate) fn before_reading_number(tensor: &Tensor) -> Result<()> {
    let Some((sharded, axes)) = staged_number(tensor)? else { return Ok(()) };
    for axis in axes {
        sharded.mesh().group(axis).meet("reads a number that is on one stage")?;
    }
    Ok(())
}
