//! Autograd's graph, and backward functions and gradient hooks written in Rust.

use std::ffi::c_void;

use tch::Tensor;

use super::errors::{answer, check};
use super::keys::eagerly;
use super::sys::{self, Outcome, TensorPtr, Value, slice};
use super::value::TensorRef;
use super::wrapper::alias;
use crate::{Error, Result};

unsafe extern "C" {
    fn dt_set_tag(output: TensorPtr, tag: u64);
    fn dt_reaches_untagged_leaf(output: TensorPtr, reaches: &mut bool) -> bool;
    safe fn dt_running_node() -> usize;
    fn dt_visit_graph(
        output: TensorPtr,
        state: *mut c_void,
        visit: extern "C" fn(*mut c_void, usize, u64, u64, *const usize, usize) -> Outcome,
    ) -> bool;
    safe fn dt_next_sequence_number() -> u64;
    fn dt_split_backward(root: TensorPtr, boundary: u64, rest: TensorPtr, has_run: &mut bool) -> bool;
}

/// Whether autograd's engine is running this thread's ops.
pub(crate) fn in_backward() -> bool {
    backward_pass().is_some()
}

/// The number of the backward pass that is running this thread's ops.
pub(crate) fn backward_pass() -> Option<i32> {
    Some(sys::dt_backward_pass()).filter(|&number| number >= 0)
}

/// Whether the running backward pass adds to the gradient of every leaf, as `backward` does and `run_backward` does not.
pub(crate) fn backward_accumulates() -> bool {
    sys::dt_backward_accumulates()
}

/// Has the running backward pass call `f` at its end, unless it fails. An error of `f` is the pass's.
pub(crate) fn after_backward<F: Fn() -> Result<()> + Send + 'static>(f: F) -> Result<()> {
    extern "C" fn run<F: Fn() -> Result<()>>(state: *mut c_void) -> Outcome {
        // SAFETY: the shim passes the box made below, and keeps it during the call.
        answer(|| eagerly(unsafe { &*state.cast::<F>() }).map(|()| Outcome::Done))
    }
    // SAFETY: the shim owns the box from here on, also if it fails.
    check(unsafe { sys::dt_after_backward(Box::into_raw(Box::new(f)).cast(), drop_box::<F>, run::<F>) })
}

pub(super) unsafe extern "C" fn drop_box<F>(state: *mut c_void) {
    // SAFETY: the shim calls this once, with the box that it was given.
    drop(unsafe { Box::from_raw(state.cast::<F>()) });
}

/// In backward, this is true when the gradients must be differentiable too.
pub(crate) fn grad_enabled() -> bool {
    sys::dt_grad_enabled()
}

/// The [identity](super::Info::identity) of the leaf that `tensor` is, or is a differentiable view of.
pub(crate) fn leaf_of(tensor: &Tensor) -> Option<usize> {
    // SAFETY: a live tensor.
    Some(unsafe { sys::dt_leaf_of(tensor.as_ptr()) } as usize).filter(|&identity| identity != 0)
}

/// Which of the `inputs` the gradient of `output` would reach, and whether it would reach a leaf past them. No two of the
/// `inputs` may be the same tensor.
pub(crate) fn dependence(output: &Tensor, inputs: &[&Tensor]) -> Result<(Vec<bool>, bool)> {
    let (list, mut reached) = (Value::tensor_list(inputs.iter().copied()), vec![false; inputs.len() + 1]);
    // SAFETY: a live tensor, and a flag for each input and one more.
    check(unsafe { sys::dt_dependence(output.as_ptr(), &list, reached.as_mut_ptr()) })?;
    let others = reached.pop() == Some(true);
    Ok((reached, others))
}

/// Tells autograd that a tensor has been written through its pointer.
pub(crate) fn advance_version(tensor: &Tensor) -> Result<()> {
    // An op on a tensor that shares the version counter advances that.
    eagerly(|| Ok(alias(&Tensor::from(false), Some(tensor))?.f_zero_().map(drop)?))
}

/// Replaces or clears a leaf's gradient.
pub(crate) fn set_grad(leaf: &Tensor, grad: Option<&Tensor>) {
    assert!(leaf.defined());
    // SAFETY: both are live tensors or null.
    unsafe { sys::dt_set_grad(leaf.as_ptr(), grad.map_or(std::ptr::null(), Tensor::as_ptr)) }
}

/// Makes `output`, which is in no graph yet, a differentiable function of `inputs`.
///
/// `backward` gets the output's gradient, the `saved` tensors, and which inputs need a gradient; it returns one entry
/// per input. Autograd checks that nothing wrote to the saved tensors, and frees them after backward.
pub(crate) fn attach<F>(output: Tensor, inputs: &[&Tensor], saved: &[&Tensor], backward: F) -> Result<Tensor>
where
    F: Fn(&Tensor, &[Tensor], &[bool]) -> Result<Vec<Option<Tensor>>> + Send + 'static,
{
    extern "C" fn run<F: Fn(&Tensor, &[Tensor], &[bool]) -> Result<Vec<Option<Tensor>>>>(
        state: *mut c_void,
        grad: &Value,
        saved: *const Value,
        saved_count: usize,
        needed: *const bool,
        inputs: usize,
        out: *mut Value,
    ) -> Outcome {
        answer(|| {
            // SAFETY: the shim passes the box made below, under its node's lock, and buffers of the given lengths.
            let (backward, saved, needed, out) = unsafe {
                (
                    &*state.cast::<F>(),
                    slice(saved, saved_count),
                    slice(needed, inputs),
                    std::slice::from_raw_parts_mut(out, inputs),
                )
            };
            let saved: Vec<Tensor> = saved.iter().map(|value| value.to_tensor().unwrap_or_default()).collect();
            let grads = eagerly(|| backward(&grad.to_tensor().unwrap_or_default(), &saved, needed))?;
            out.iter_mut().zip(grads).for_each(|(out, grad)| *out = grad.into());
            Ok(Outcome::Done)
        })
    }
    if !grad_enabled() || !inputs.iter().any(|input| input.requires_grad()) {
        return Ok(output);
    }
    let mut output = Value::from(output);
    let (inputs, saved) = (Value::tensor_list(inputs.iter().copied()), Value::tensor_list(saved.iter().copied()));
    let state = Box::into_raw(Box::new(backward)).cast();
    // SAFETY: the shim owns the box from here on, also if it fails.
    check(unsafe { sys::dt_attach(&mut output, &inputs, &saved, state, drop_box::<F>, run::<F>) })?;
    Ok(output.to_tensor().unwrap_or_default())
}

/// `tensor`, which is in no graph, as one that needs a gradient and is no leaf. A backward pass that reaches it fails with `why`.
pub(crate) fn with_unusable_history(tensor: Tensor, why: &'static str) -> Result<Tensor> {
    let leaf = Tensor::from(0.0).f_set_requires_grad(true)?;
    tch::with_grad(|| attach(tensor, &[&leaf], &[], move |_, _, _| Err(Error::invalid("backward", why))))
}

/// Gives the node that [`attach`] has made for `output` a number other than 0, which [`visit_graph`] shows.
pub(crate) fn set_tag(output: &Tensor, tag: u64) {
    // SAFETY: a live tensor.
    unsafe { dt_set_tag(output.as_ptr(), tag) }
}

/// Whether the gradient of `output` would reach a leaf without passing a node that has a tag.
pub(crate) fn reaches_untagged_leaf(output: &Tensor) -> Result<bool> {
    let mut reaches = false;
    // SAFETY: a live tensor.
    check(unsafe { dt_reaches_untagged_leaf(output.as_ptr(), &mut reaches) }).map(|()| reaches)
}

/// The identity of the node whose backward is running.
pub(crate) fn running_node() -> usize {
    dt_running_node()
}

/// A node of autograd's graph.
pub(crate) struct Node<'a> {
    pub identity: usize,
    /// A thread numbers its nodes as it makes them; see [`next_sequence_number`]. Those of leaves have the greatest number.
    pub sequence_number: u64,
    /// 0 if it has none.
    pub tag: u64,
    /// The identities of the nodes that it passes gradients to.
    pub next: &'a [usize],
}

/// Shows `visit` each node of the running backward pass before the nodes that it passes gradients to: its identity, its tag or 0, and
/// those nodes' identities.
pub(crate) fn visit_graph(mut visit: impl FnMut(usize, u64, &[usize])) -> Result<()> {
    visit_nodes(None, |node| visit(node.identity, node.tag, node.next))
}

/// Shows `visit` each node before the nodes that it passes gradients to. They are those below `output`, or else those of the
/// running backward pass.
pub(crate) fn visit_nodes<F: FnMut(Node)>(output: Option<&Tensor>, mut visit: F) -> Result<()> {
    extern "C" fn run<F: FnMut(Node)>(
        state: *mut c_void,
        identity: usize,
        sequence_number: u64,
        tag: u64,
        next: *const usize,
        count: usize,
    ) -> Outcome {
        answer(|| {
            // SAFETY: the shim passes the closure that it was given, and `count` identities.
            unsafe { (*state.cast::<F>())(Node { identity, sequence_number, tag, next: slice(next, count) }) };
            Ok(Outcome::Done)
        })
    }
    // SAFETY: a live tensor or null, and the closure outlives the call.
    check(unsafe { dt_visit_graph(output.map_or(std::ptr::null(), Tensor::as_ptr), (&raw mut visit).cast(), run::<F>) })
}

/// The number of the next node that this thread makes.
pub(crate) fn next_sequence_number() -> u64 {
    dt_next_sequence_number()
}

/// Runs the backward pass of `root` through the nodes that were made from the sequence number `boundary` on. Returns a number
/// whose backward pass is the rest. Each node runs once, so a leaf that both parts reach gets its gradient in the rest.
pub(crate) fn split_backward(root: Tensor, boundary: u64) -> Result<Tensor> {
    let (rest, mut has_run) = (eagerly(|| Tensor::from(0.0)), false);
    // SAFETY: live tensors.
    check(unsafe { dt_split_backward(root.as_ptr(), boundary, rest.as_ptr(), &mut has_run) })?;
    Ok(if has_run { rest } else { root })
}

/// What a leaf's gradient passes through before it is accumulated.
pub(crate) trait GradHook {
    /// `shared` says that something else holds `grad` too. With `None`, autograd has nothing to accumulate.
    fn apply(leaf: &Tensor, grad: &Tensor, shared: bool) -> Result<Option<Tensor>>;
}

/// Registers `H` on a floating-point or complex leaf, frozen or not.
pub(crate) fn hook_grad<H: GradHook>(leaf: &Tensor) -> Result<()> {
    extern "C" fn run<H: GradHook>(leaf: TensorPtr, grad: TensorPtr, shared: bool, out: &mut Value) -> Outcome {
        answer(|| {
            // SAFETY: the shim keeps both tensors during the call.
            let (leaf, grad) = unsafe { (TensorRef::new(leaf), TensorRef::new(grad)) };
            *out = H::apply(&leaf, &grad, shared)?.into();
            Ok(Outcome::Done)
        })
    }
    // SAFETY: a live tensor, and a hook that does not unwind.
    check(unsafe { sys::dt_hook_grad(leaf.as_ptr(), run::<H>) })
}
