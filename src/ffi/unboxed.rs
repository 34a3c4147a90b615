//! The fast path: calls with the commonest signatures, whose arguments stay as libtorch passed them.

use std::ffi::c_void;
use std::ptr::null;

use tch::Tensor;

use super::errors::{answer, check, or_panic};
use super::info::downcast;
use super::op::Op;
use super::sys::{self, ARGUMENTS, Candidate, Outcome, Substitute, Value, WORDS, slice};
use super::value::{TensorRef, Values};
use crate::Result;

/// One call. The op takes no list of tensors and returns only tensors; in place, it writes and returns its first.
pub(crate) struct Unboxed<'a> {
    pub op: &'static Op,
    raw: &'a mut sys::UnboxedCall,
    substitutes: [Substitute; ARGUMENTS],
}

impl<'a> Unboxed<'a> {
    #[inline]
    fn new(op: &'static Op, raw: &'a mut sys::UnboxedCall) -> Self {
        Self { op, raw, substitutes: [Substitute { data: null(), length: 0 }; ARGUMENTS] }
    }

    /// `Some` if the argument at `position` is a wrapper, with its payload if that is a `T`.
    ///
    /// A payload must not be kept across a change of its tensor's metadata.
    #[inline]
    pub(crate) fn wrapper<T: 'static>(&self, position: usize) -> Option<Option<&'a T>> {
        let payload = self.raw.payloads[position];
        // SAFETY: the caller of the op keeps its arguments, and they their payloads.
        (!payload.is_null()).then(|| unsafe { downcast(payload) })
    }

    /// The argument at `position`, if it is a plain tensor that does not stand for a number.
    #[inline]
    pub(crate) fn plain(&self, position: usize) -> Option<TensorRef<'a>> {
        let tensor = self.raw.plain[position];
        // SAFETY: the caller of the op keeps its arguments.
        (!tensor.is_null()).then(|| unsafe { TensorRef::new(tensor) })
    }

    /// The arguments that are data: scalars, floats, and tensors that libtorch made of numbers. NaN for a complex one.
    #[inline]
    pub(crate) fn numbers(&self) -> &[f64] {
        // SAFETY: the shim wrote `number_count` numbers.
        unsafe { slice(self.raw.numbers.as_ptr().cast(), self.raw.number_count) }
    }

    /// All other facts of the arguments but the tensors' values, and then the added words. `None` if they do not fit,
    /// or a tensor is not strided.
    #[inline]
    pub(crate) fn words(&self) -> Option<&[i64]> {
        // SAFETY: a count that fits is the number of words written.
        (self.raw.word_count <= WORDS).then(|| unsafe { slice(self.raw.words.as_ptr().cast(), self.raw.word_count) })
    }

    #[inline]
    pub(crate) fn add_word(&mut self, word: i64) {
        if let Some(place) = self.raw.words.get_mut(self.raw.word_count) {
            place.write(word);
        }
        self.raw.word_count += 1;
    }

    /// Puts `local` in the place of the tensor at `position` when the op [runs](Self::run).
    #[inline]
    pub(crate) fn replace_tensor(&mut self, position: usize, local: &'a Value) {
        self.substitutes[position] = Substitute { data: (&raw const *local).cast(), length: 0 };
    }

    /// Runs the op on the replaced tensors, and with `sizes` for the list of integers at its position.
    ///
    /// An in-place op leaves `results` as they are.
    #[inline]
    pub(crate) fn run(&mut self, sizes: Option<(usize, &[i64])>, results: &mut [Value]) -> Result<()> {
        assert_eq!(results.len(), self.op.returns.len());
        if let Some((position, sizes)) = sizes {
            self.substitutes[position] = Substitute { data: sizes.as_ptr().cast(), length: sizes.len() };
        }
        // SAFETY: the shim reads a substitute only as what its parameter takes, and writes a value per result.
        check(unsafe { (self.raw.run)(self.raw.arguments, self.substitutes.as_ptr(), results.as_mut_ptr()) })
    }

    /// The arguments as they were passed.
    pub(crate) fn boxed(&self) -> Values {
        let mut values: Values = self.op.arguments.iter().map(|_| Value::none()).collect();
        // SAFETY: the shim assigns a value per argument.
        or_panic(unsafe { (self.raw.boxed)(self.raw.arguments, values.as_mut_ptr()) });
        values
    }
}

/// What runs at the low key for these ops.
pub(crate) trait UnboxedHandler {
    /// What the handler knows of an op, and gets with every call.
    type Known: Sync + 'static;

    fn handle(known: &Self::Known, call: &mut Unboxed, results: &mut [Value]) -> Result<()>;
}

/// Sends these ops to `H` instead of the boxed handler, as far as the shim has kernels for their signatures.
pub(crate) fn install_unboxed<H: UnboxedHandler>(ops: Vec<(&'static Op, H::Known)>) -> Result<()> {
    extern "C" fn handle<H: UnboxedHandler>(op: *const c_void, raw: &mut sys::UnboxedCall, out: *mut Value) -> Outcome {
        answer(|| {
            // SAFETY: `op` is one of the leaked pairs, and the shim passes as many values as the op has results.
            let (&(op, ref known), results) = unsafe {
                let pair = &*op.cast::<(&'static Op, H::Known)>();
                (pair, std::slice::from_raw_parts_mut(out, pair.0.returns.len()))
            };
            H::handle(known, &mut Unboxed::new(op, raw), results).map(|()| Outcome::Done)
        })
    }
    let candidate = |pair: &(&Op, H::Known)| Candidate { handle: pair.0.handle(), op: (&raw const *pair).cast() };
    let candidates = Vec::from_iter(ops.leak().iter().map(candidate));
    // SAFETY: the function does not unwind, and ops live as long as the process.
    check(unsafe { sys::dt_install_unboxed(handle::<H>, candidates.as_ptr(), candidates.len()) })
}

/// Shows `look` the call `op(a, b)` as a handler would get it, but that it can be neither run nor boxed.
pub(crate) fn describe_call<F>(op: &'static Op, [a, b]: [&Tensor; 2], look: F) -> Result<()>
where
    F: FnMut(&mut Unboxed) -> Result<()>,
{
    extern "C" fn show<F>(state: *const c_void, raw: &mut sys::UnboxedCall, _: *mut Value) -> Outcome
    where
        F: FnMut(&mut Unboxed) -> Result<()>,
    {
        // SAFETY: the shim passes the pair below, during that call.
        let (op, look) = unsafe { &mut *state.cast_mut().cast::<(&'static Op, F)>() };
        answer(|| look(&mut Unboxed::new(op, raw)).map(|()| Outcome::Done))
    }
    assert_eq!(op.arguments.len(), 2, "{} takes two tensors", op.name);
    let mut state = (op, look);
    // SAFETY: live tensors, and a function that does not unwind.
    check(unsafe { sys::dt_describe(show::<F>, (&raw mut state).cast_const().cast(), a.as_ptr(), b.as_ptr()) })
}
