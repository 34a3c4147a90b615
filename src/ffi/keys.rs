//! The dispatch keys at which libtorch calls Rust.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::slice::from_raw_parts_mut;

use rustc_hash::FxHashMap;

use super::allocator;
use super::errors::{answer, check};
use super::op::{Op, Type};
use super::sys::{self, OpPtr, Outcome, Value};
use super::value::Values;
use crate::Result;

/// What runs at one of the dispatch keys.
pub(crate) trait Handler {
    /// Fills in the op's results, or returns false to let the next key have the call.
    fn handle(op: &'static Op, arguments: &mut [Value], returns: &mut [Value]) -> Result<bool>;
}

/// What runs at the top key.
pub(crate) trait TopHandler: Handler {
    /// May replace the results of a call that it has let pass. It gets only those whose first has one element and
    /// [asks for this key](super::Payload::goes_to_top).
    fn finish_number(op: &'static Op, returns: &mut [Value]) -> Result<()>;
}

/// Fills in `returns` if there are results, and says whether there were.
pub(crate) fn deliver(results: impl Into<Option<Values>>, returns: &mut [Value]) -> bool {
    results.into().map(|mut results| returns.swap_with_slice(&mut results)).is_some()
}

/// # Safety
/// `handle` must be live, and `identity` the address of its schema.
#[inline]
unsafe fn op_of(handle: OpPtr, identity: *const c_void) -> &'static Op {
    thread_local!(static SEEN: RefCell<FxHashMap<usize, &'static Op>> = RefCell::default());
    // SAFETY: the caller's promise.
    SEEN.with_borrow_mut(|seen| *seen.entry(identity as usize).or_insert_with(|| unsafe { Op::intern(handle) }))
}

extern "C" fn after_top<H: TopHandler>(handle: OpPtr, identity: *const c_void, results: *mut Value) -> Outcome {
    answer(|| {
        // SAFETY: the dispatcher passes the live handle of the op being called.
        let op = unsafe { op_of(handle, identity) };
        // SAFETY: the shim passes as many results as the schema has, and leaves them alone meanwhile.
        H::finish_number(op, unsafe { from_raw_parts_mut(results, op.returns.len()) }).map(|()| Outcome::Done)
    })
}

extern "C" fn trampoline<H: Handler>(
    handle: OpPtr,
    identity: *const c_void,
    args: *mut Value,
    out: *mut Value,
) -> Outcome {
    answer(|| {
        // SAFETY: the dispatcher passes the live handle of the op being called.
        let op = unsafe { op_of(handle, identity) };
        // The stack of an op without arguments may have no memory.
        let args = NonNull::new(args).unwrap_or(NonNull::dangling()).as_ptr();
        // SAFETY: the shim passes as many arguments and results as the schema has, and leaves them alone meanwhile.
        let (arguments, returns) =
            unsafe { (from_raw_parts_mut(args, op.arguments.len()), from_raw_parts_mut(out, op.returns.len())) };
        Ok(if H::handle(op, arguments, returns)? { Outcome::Done } else { Outcome::Passed })
    })
}

/// An op that comes to the high key.
pub(crate) struct Overridden {
    pub op: &'static Op,
    /// Whether a call may skip the key if its first argument needs no gradient.
    pub backward_only: bool,
}

/// Sends every op on a wrapper to `Low`, below autograd, and the `overridden` ones first to `High`, above it. Before both,
/// `Top` gets every op on a wrapper that [asks for it](super::Payload::goes_to_top).
///
/// Autograd is told to redo each view of a wrapper op by op, and not through `as_strided`.
pub(crate) fn install<Low: Handler, High: Handler, Top: TopHandler>(overridden: &[Overridden]) -> Result<()> {
    let replayed = |op: &&Op| op.view && !op.composite && op.is_builtin() && op.arguments[0].spelling == "Tensor";
    let views: Vec<OpPtr> = Op::all().filter(replayed).map(Op::handle).collect();
    let raw = |it: &Overridden| sys::Overridden { op: it.op.handle(), backward_only: it.backward_only };
    let overridden: Vec<sys::Overridden> = overridden.iter().map(raw).collect();
    // SAFETY: the handles live for ever, and the handlers do not unwind.
    check(unsafe {
        sys::dt_install(
            trampoline::<Low>,
            trampoline::<High>,
            trampoline::<Top>,
            after_top::<Top>,
            overridden.as_ptr(),
            overridden.len(),
        ) && sys::dt_install_views(views.as_ptr(), views.len())
    })
}

/// Sends calls of these ops on plain tensors to `Last`, just before libtorch's kernel.
///
/// The commonest products pass it by unless they are on the CPU, their operands have `fewest` elements in all, and they are
/// [on local tensors](on_local_tensors) or in a dtype of two bytes.
pub(crate) fn install_last<Last: Handler>(ops: &[&'static Op], fewest: i64) -> Result<()> {
    let ops: Vec<OpPtr> = ops.iter().map(|op| op.handle()).collect();
    // SAFETY: the handles live for ever, and the handler does not unwind.
    check(unsafe { sys::dt_install_last(trampoline::<Last>, ops.as_ptr(), ops.len(), fewest) })
}

/// In [fake mode](super::Meter::run), sends calls to `FakeKernels` in place of libtorch's kernels, and allocations to the meter.
pub(crate) fn install_fake<FakeKernels: Handler>() -> Result<()> {
    let has_kernel = |op: &&Op| op.is_builtin() && !op.composite && op.arguments.iter().any(|it| it.ty == Type::Tensor);
    let ops: Vec<OpPtr> = Op::all().filter(has_kernel).map(Op::handle).collect();
    allocator::install(usize::MAX);
    // SAFETY: the handles live for ever, and the handler does not unwind.
    check(unsafe { sys::dt_install_fake_mode(trampoline::<FakeKernels>, ops.as_ptr(), ops.len()) })
}

/// Whether the low handler is running on this thread, so that its plain tensors are the parts of DTensors.
pub(crate) fn on_local_tensors() -> bool {
    sys::dt_on_local_tensors()
}

/// Runs `f` with this thread's ops on plain tensors, factories included, sent to the low handler.
pub(crate) fn intercept_all<T>(f: impl FnOnce() -> T) -> T {
    with_key(sys::dt_intercept_all, true, f)
}

/// Runs `f` outside any [`intercept_all`], so that the tensors that it makes have memory at once.
pub(crate) fn eagerly<T>(f: impl FnOnce() -> T) -> T {
    with_key(sys::dt_intercept_all, false, f)
}

/// Runs `f` with its ops passing autograd by, so that composite ones reach the low handler undecomposed.
pub(crate) fn below_autograd<T>(f: impl FnOnce() -> T) -> T {
    with_key(sys::dt_skip_autograd, true, f)
}

/// Runs `f` with all of this thread's ops sent to the top handler, or else only those that ask for it.
pub(crate) fn tracing<T>(on: bool, f: impl FnOnce() -> T) -> T {
    with_key(sys::dt_set_tracing, on, f)
}

pub(crate) fn is_tracing() -> bool {
    sys::dt_is_tracing()
}

/// `set` gives this thread a key or takes it away, and returns the old setting.
#[inline]
fn with_key<T>(set: extern "C" fn(bool) -> bool, on: bool, f: impl FnOnce() -> T) -> T {
    let _restore = scopeguard::guard(set(on), |outer| _ = set(outer));
    f()
}
