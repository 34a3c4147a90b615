//! The fast path: calls of the commonest ops, whose arguments stay as libtorch passed them.

use std::ffi::c_void;
use std::ptr::null;

use super::errors::{answer, check, or_panic};
use super::info::downcast;
use super::op::Op;
use super::sys::{self, ARGUMENTS, OpPtr, Outcome, Substitute, Value, WORDS, slice};
use super::value::{TensorRef, Values};
use crate::Result;

/// One call. The op takes no list of tensors and returns only tensors; in place, it writes and returns its first.
pub(crate) struct Unboxed<'a> {
    pub op: &'static Op,
    raw: &'a mut sys::UnboxedCall,
    substitutes: [Substitute; ARGUMENTS],
}

impl<'a> Unboxed<'a> {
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

    /// Runs the op on the replaced tensors, and with `sizes` for the `SymInt[]` at its position.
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
    /// What the handler computes once per op, and gets with every call.
    type Known: Sync + 'static;

    fn learn(op: &'static Op) -> Self::Known;
    fn handle(known: &Self::Known, call: &mut Unboxed, results: &mut [Value]) -> Result<()>;
}

/// Sends the commonest ops on a wrapper to `H` instead of the boxed handler.
pub(crate) fn install_unboxed<H: UnboxedHandler>() -> Result<()> {
    extern "C" fn intern<H: UnboxedHandler>(handle: OpPtr, out: &mut *const c_void) -> Outcome {
        answer(|| {
            // SAFETY: the shim passes the live handle of an op whose schema it found.
            let op = unsafe { Op::intern(handle) };
            *out = Box::into_raw(Box::new((op, H::learn(op)))).cast();
            Ok(Outcome::Done)
        })
    }
    extern "C" fn handle<H: UnboxedHandler>(op: *const c_void, raw: &mut sys::UnboxedCall, out: *mut Value) -> Outcome {
        answer(|| {
            // SAFETY: `op` is what `intern` made, and the shim passes as many values as the op has results.
            let (&(op, ref known), results) = unsafe {
                let interned = &*op.cast::<(&'static Op, H::Known)>();
                (interned, std::slice::from_raw_parts_mut(out, interned.0.returns.len()))
            };
            let substitutes = [Substitute { data: null(), length: 0 }; ARGUMENTS];
            H::handle(known, &mut Unboxed { op, raw, substitutes }, results).map(|()| Outcome::Done)
        })
    }
    // SAFETY: neither function unwinds.
    check(unsafe { sys::dt_install_unboxed(handle::<H>, intern::<H>) })
}
