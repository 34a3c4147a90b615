//! libtorch's ops: their schemas, and calling them.

use std::ffi::{CStr, c_char, c_void};

use once_cell::sync::Lazy;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tch::Tensor;

use super::errors::check;
use super::sys::{self, OpPtr, Value, filled};
use super::value::Values;
use crate::{Error, Result};

/// What dispatch needs to know of a parameter's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    /// A tensor or a list of tensors, optional or not.
    Tensor,
    /// A `Scalar`, a float or a list of either: data, which may change on every call.
    Number,
    Generator,
    Device,
    Other,
}

#[derive(Debug)]
pub(crate) struct Parameter {
    pub name: String,
    pub ty: Type,
    /// The type as the schema spells it.
    pub spelling: String,
    /// Parameters with the same set share memory.
    pub alias: Option<i64>,
    pub written: bool,
    pub out: bool,
}

/// One overload of an op. Ops live as long as the process.
#[derive(Debug)]
pub(crate) struct Op {
    handle: usize,
    /// A small number that no other op has.
    pub index: usize,
    /// The name without `aten::` and without the overload.
    pub name: String,
    pub overload: String,
    pub arguments: Vec<Parameter>,
    pub returns: Vec<Parameter>,
    /// Whether the schema says that the results share the first operand's memory.
    pub view: bool,
    pub pointwise: bool,
    pub random: bool,
    pub reshapes_in_place: bool,
    /// True if libtorch decomposes the op above autograd (`CompositeImplicitAutograd`), unless it has a fused kernel just
    /// for CUDA.
    pub composite: bool,
    /// True if the op has a meta kernel of its own, and not one made of other ops.
    pub meta_kernel: bool,
    /// True if libtorch says that the shapes of the op's results depend on the data.
    pub shaped_by_data: bool,
}

/// Every op seen so far, by the address of its schema.
static KNOWN: Lazy<Mutex<FxHashMap<usize, &'static Op>>> = Lazy::new(Mutex::default);

static BY_NAME: Lazy<FxHashMap<&'static str, Vec<&'static Op>>> = Lazy::new(|| {
    extern "C" fn visit(ops: *mut c_void, handle: OpPtr) {
        // SAFETY: `ops` is the vector below, and the handle is live during the visit.
        unsafe { (*ops.cast::<Vec<&'static Op>>()).push(Op::intern(handle)) }
    }
    let mut ops: Vec<&'static Op> = Vec::new();
    // SAFETY: the visits end before the call returns.
    unsafe { sys::dt_op_each((&raw mut ops).cast(), visit) };
    ops.sort_by_key(|op| &op.overload);
    let mut by_name = FxHashMap::<_, Vec<_>>::default();
    for op in ops {
        by_name.entry(op.name.as_str()).or_default().push(op);
    }
    by_name
});

impl Op {
    /// The overloads of `name`.
    pub(crate) fn named(name: &str) -> &'static [&'static Op] {
        BY_NAME.get(name).map_or(&[], Vec::as_slice)
    }

    /// An overload by its full name, such as `sum` or `sum.dim_IntList`.
    pub(crate) fn find(full_name: &str) -> Option<&'static Op> {
        let (name, overload) = full_name.split_once('.').unwrap_or((full_name, ""));
        Self::named(name).iter().find(|op| op.overload == overload).copied()
    }

    /// The ops that were registered when this was first called, in no order.
    pub(crate) fn all() -> impl Iterator<Item = &'static Op> {
        BY_NAME.values().flatten().copied()
    }

    pub(super) fn handle(&self) -> OpPtr {
        self.handle as OpPtr
    }

    /// True if the op is in libtorch's own namespace, `aten`.
    pub(crate) fn is_builtin(&self) -> bool {
        !self.name.contains("::")
    }

    /// True if the op is an `out=` form.
    pub(crate) fn has_outs(&self) -> bool {
        self.arguments.iter().any(|parameter| parameter.out)
    }

    pub(crate) fn position(&self, argument: &str) -> Option<usize> {
        self.arguments.iter().position(|parameter| parameter.name == argument)
    }

    /// The value among `arguments` of the parameter with this name.
    pub(crate) fn argument<'a>(&self, arguments: &'a [Value], name: &str) -> Option<&'a Value> {
        self.position(name).map(|index| &arguments[index])
    }

    /// As [`argument`](Self::argument), for a tensor that must be there.
    pub(crate) fn tensor(&self, arguments: &[Value], name: &str) -> Result<Tensor> {
        let tensor = self.argument(arguments, name).and_then(Value::to_tensor);
        tensor.ok_or_else(|| Error::invalid(&self.name, format!("{name} is undefined")))
    }

    /// Calls an op that tch has no method for, or none with all its arguments.
    pub(crate) fn call_named(full_name: &str, arguments: impl IntoIterator<Item = Value>) -> Result<Values> {
        let op = Self::find(full_name).ok_or_else(|| Error::invalid(full_name, "libtorch lacks this op"))?;
        op.call(arguments.into_iter().collect())
    }

    /// Calls the op through the dispatcher. Every argument must be given.
    pub(crate) fn call(&self, arguments: Values) -> Result<Values> {
        self.results(false, &arguments)
    }

    /// As [`call`](Self::call), but `None` where libtorch has no kernel for these arguments.
    pub(crate) fn call_if_implemented(&self, arguments: Values) -> Result<Option<Values>> {
        match self.call(arguments) {
            Err(_) if sys::dt_was_unimplemented() => Ok(None),
            results => results.map(Some),
        }
    }

    /// Runs the op's definition in terms of other ops.
    pub(crate) fn decompose(&self, arguments: &[Value]) -> Result<Values> {
        self.results(true, arguments)
    }

    /// As [`call`](Self::call), with nothing copied or moved on the way.
    #[inline]
    pub(crate) fn call_into(&self, arguments: &[&Value], returns: &mut [Value]) -> Result<()> {
        self.invoke(false, arguments, returns)
    }

    fn results(&self, decompose: bool, arguments: &[Value]) -> Result<Values> {
        let mut returns: Values = self.returns.iter().map(|_| Value::none()).collect();
        let arguments: SmallVec<[&Value; 12]> = arguments.iter().collect();
        self.invoke(decompose, &arguments, &mut returns).map(|()| returns)
    }

    #[inline]
    fn invoke(&self, decompose: bool, arguments: &[&Value], returns: &mut [Value]) -> Result<()> {
        assert!(arguments.len() == self.arguments.len() && returns.len() == self.returns.len(), "{}", self.name);
        let (start, count) = (arguments.as_ptr(), arguments.len());
        // SAFETY: both buffers have the schema's lengths, and libtorch checks each value's type as it unboxes it.
        check(unsafe { sys::dt_op_call(self.handle(), decompose, start, count, returns.as_mut_ptr()) })
    }

    /// # Safety
    /// `handle` must point at a live `OperatorHandle` that has a schema.
    pub(super) unsafe fn intern(handle: OpPtr) -> &'static Op {
        // SAFETY: the shim's strings are terminated, and each is copied before the next call into the shim.
        let text = |text: *const c_char| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned();
        // SAFETY: the shim fills the struct.
        let schema: sys::Schema = unsafe { filled(|out| sys::dt_op_schema(handle, out)) };
        let parameter = |returned, index| {
            // SAFETY: the index is within the schema's count, and the shim fills the struct.
            let raw: sys::Parameter = unsafe { filled(|out| sys::dt_op_parameter(handle, returned, index, out)) };
            let spelling = text(raw.ty);
            let ty = match spelling.trim_end_matches(['?', '[', ']']) {
                "Tensor" => Type::Tensor,
                "Scalar" | "float" => Type::Number,
                "Generator" => Type::Generator,
                "Device" => Type::Device,
                _ => Type::Other,
            };
            let alias = (raw.alias >= 0).then_some(raw.alias);
            Parameter { name: text(raw.name), ty, spelling, alias, written: raw.written, out: raw.out }
        };
        let mut known = KNOWN.lock();
        let index = known.len();
        known.entry(schema.identity as usize).or_insert_with(|| {
            let name = text(schema.name).trim_start_matches("aten::").to_owned();
            let returns: Vec<Parameter> = (0..schema.returns).map(|index| parameter(true, index)).collect();
            Box::leak(Box::new(Op {
                // SAFETY: the shim copies the live handle and never frees the copy.
                handle: unsafe { sys::dt_op_keep(handle) } as usize,
                index,
                name,
                overload: text(schema.overload),
                arguments: (0..schema.arguments).map(|index| parameter(false, index)).collect(),
                view: returns.first().is_some_and(|it| !it.written && it.alias.is_some()),
                returns,
                pointwise: schema.pointwise,
                random: schema.random,
                reshapes_in_place: schema.reshapes_in_place,
                composite: schema.composite,
                meta_kernel: schema.meta_kernel,
                shaped_by_data: schema.shaped_by_data,
            }))
        })
    }
}
