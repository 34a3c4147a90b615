//! Sends a tensor to another stage, and keeps the copy for as long as the tensor lives.

use std::sync::Arc;

use parking_lot::Mutex;
use tch::Tensor;

use super::origin::remember_origin;
use super::progress::mark_as_wrapping;
use super::stage_copy::{Request, StageCopy};
use crate::Result;
use crate::ffi::autograd::{attach, leaf_of};
use crate::ffi::{self, Info};
use crate::layout::{Layout, Owner};
use crate::tensor::Sharded;
use crate::tensor::convert::{as_gradient_of, moved_with_strides};

/// The extension of a tensor that has been sent.
#[derive(Default)]
struct SentCopies(Mutex<Vec<StageCopy>>);

/// `tensor` laid out as `target`. It is differentiable.
pub(super) fn send(op: &str, tensor: &Tensor, source: &Sharded, target: &Layout) -> Result<Tensor> {
    let request = Request::new(op, tensor, source, target)?;
    let sent = ffi::extension::<SentCopies>(tensor).unwrap_or_default();
    for earlier in sent.0.lock().iter() {
        if let Some(copy) = earlier.serve(op, &request, source)? {
            return Ok(copy);
        }
    }
    let (mesh, from) = (source.mesh().clone(), source.layout());
    let back = move |grad: &Tensor, _: &[Tensor], _: &[bool]| Ok(vec![Some(as_gradient_of(&from, grad, &mesh)?)]);
    let copy = attach(moved_with_strides(source, target)?.into_tensor(), &[tensor], &[], back)?;
    let before = source.layout();
    let goes_back =
        |(axis, to): (usize, Owner)| before.parts[axis].owner().is_some_and(|it| it.is_stage && it.member > to.member);
    if target.owners().any(goes_back) {
        mark_as_wrapping(&copy);
    }
    remember_origin(&copy, tensor, source)?;
    // The graph of a leaf's copy holds the leaf. If the leaf held the copy too, neither would ever be dropped.
    if tensor.requires_grad() && leaf_of(tensor) == Info::of(tensor).map(|it| it.identity()) {
        return Ok(copy);
    }
    sent.0.lock().retain(|it| !it.is_replaced_by(&request, source));
    sent.0.lock().push(StageCopy::new(request, tensor, source, &copy)?);
    ffi::set_extension(tensor, Arc::clone(&sent))?;
    Ok(copy)
}
