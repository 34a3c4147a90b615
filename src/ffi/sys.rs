//! Everything that the shim in `cpp` exports. A call that returns `bool` for success leaves its error in `dt_message`.
//!
//! Nothing unwinds across these calls in either direction; `errors.rs` says how.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use torch_sys::C_tensor;

/// An owned `c10::IValue`. Nothing points into one, so it can be moved as plain bytes.
///
/// Its reference counts are atomic, so unlike a `Tensor` it can be shared between threads.
#[repr(C)]
pub(crate) struct Value {
    payload: MaybeUninit<u64>,
    /// libtorch's own tag, of which Rust knows only that 0 is `None`.
    tag: u32,
}

impl Value {
    /// Every call makes and drops several of these, so neither goes through the shim.
    #[inline]
    pub(crate) const fn none() -> Self {
        Self { payload: MaybeUninit::new(0), tag: 0 }
    }

    #[inline]
    pub(super) fn owns_nothing(&self) -> bool {
        self.tag == 0
    }
}

/// # Safety
/// `fill` must initialise the value that it is pointed at.
#[inline]
pub(super) unsafe fn filled<T>(fill: impl FnOnce(*mut T)) -> T {
    let mut value = MaybeUninit::uninit();
    fill(value.as_mut_ptr());
    // SAFETY: the caller's promise.
    unsafe { value.assume_init() }
}

/// # Safety
/// As `slice::from_raw_parts`, except that an empty slice may be null.
#[inline]
pub(super) unsafe fn slice<'a, T>(start: *const T, length: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, length) } }
}

pub(super) type TensorPtr = *const C_tensor;
pub(super) type OpPtr = *const c_void;
pub(super) type Deleter = unsafe extern "C" fn(*mut c_void);
pub(super) type Handler = extern "C" fn(OpPtr, *const c_void, *mut Value, *mut Value) -> Outcome;
pub(super) type Backward =
    extern "C" fn(*mut c_void, &Value, *const Value, usize, *const bool, usize, *mut Value) -> Outcome;

pub(super) type Observer = Option<extern "C" fn(AutogradEvent, TensorPtr) -> Outcome>;

/// A call that is no op, and is about to run.
#[repr(i32)]
#[derive(Clone, Copy)]
#[expect(dead_code, reason = "only the shim makes one")]
pub(crate) enum AutogradEvent {
    /// A gradient is read, replaced or dropped.
    Gradient,
    /// A backward pass starts.
    Backward,
    /// The tensor's `requires_grad` changes.
    RequiresGrad,
    /// The tensor gets other memory.
    SetData,
    /// A graph is to lead to the wrapper, or a backward pass to start or end at it.
    Edge,
}

#[repr(i32)]
pub(super) enum Outcome {
    Done,
    Passed,
    Failed,
}

#[repr(i32)]
#[derive(Clone, Copy)]
#[expect(dead_code, reason = "the shim makes the variants that Rust does not")]
pub(super) enum Tag {
    None,
    Bool,
    Int,
    Double,
    Tensor,
    List,
    String,
    Device,
    Other,
}

#[repr(C)]
pub(super) struct Raw {
    pub tag: Tag,
    pub integer: i64,
    pub real: f64,
    pub pointer: *const c_void,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub sizes: *const i64,
    pub strides: *const i64,
    pub ndim: usize,
    pub offset: i64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Info {
    pub geometry: Geometry,
    pub payload: *const c_void,
    pub identity: *const c_void,
    pub value: f64,
    pub dtype: i8,
    pub itemsize: u8,
    pub device: i16,
    pub strided: bool,
    pub number: bool,
    pub lazy: bool,
}

#[repr(C)]
pub(super) struct Parameter {
    pub name: *const c_char,
    pub ty: *const c_char,
    pub alias: i64,
    pub written: bool,
    pub out: bool,
}

#[repr(C)]
pub(super) struct Schema {
    pub name: *const c_char,
    pub overload: *const c_char,
    pub identity: *const c_void,
    pub arguments: usize,
    pub returns: usize,
    pub pointwise: bool,
    pub random: bool,
    pub reshapes_in_place: bool,
    pub composite: bool,
    pub meta_kernel: bool,
    pub shaped_by_data: bool,
}

#[repr(C, align(16))]
pub(super) struct Payload {
    pub bytes: MaybeUninit<[u8; 80]>,
    pub drop: Deleter,
}

#[repr(C)]
pub(super) struct Overridden {
    pub op: OpPtr,
    pub backward_only: bool,
}

pub(super) const ARGUMENTS: usize = 8;
pub(super) const WORDS: usize = 128;

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Substitute {
    pub data: *const c_void,
    pub length: usize,
}

pub(super) type UnboxedHandler = extern "C" fn(*const c_void, &mut UnboxedCall, *mut Value) -> Outcome;

#[repr(C)]
pub(super) struct Candidate {
    pub handle: OpPtr,
    pub op: *const c_void,
}

/// The words and numbers are filled as far as their counts say.
#[repr(C)]
pub(super) struct UnboxedCall {
    pub payloads: [*const c_void; ARGUMENTS],
    pub plain: [TensorPtr; ARGUMENTS],
    pub position: usize,
    pub word_count: usize,
    pub words: [MaybeUninit<i64>; WORDS],
    pub number_count: usize,
    pub numbers: [MaybeUninit<f64>; ARGUMENTS],
    pub arguments: *const c_void,
    pub run: unsafe extern "C" fn(*const c_void, *const Substitute, *mut Value) -> bool,
    pub boxed: unsafe extern "C" fn(*const c_void, *mut Value) -> bool,
}

#[repr(C)]
pub(super) struct Saver {
    pub is_active: extern "C" fn() -> Outcome,
    pub pack: extern "C" fn(TensorPtr, &mut *mut c_void) -> Outcome,
    pub unpack: extern "C" fn(*const c_void, &mut Value) -> Outcome,
    pub drop: Deleter,
}

unsafe extern "C" {
    pub(super) fn dt_message() -> *const c_char;
    pub(super) safe fn dt_was_unimplemented() -> bool;
    pub(super) fn dt_set_message(text: *const u8, length: usize);

    pub(super) fn dt_value_read(value: &Value, raw: *mut Raw);
    pub(super) safe fn dt_value_is_strided(value: &Value) -> bool;
    pub(super) fn dt_value_new(out: *mut Value, raw: &Raw);
    pub(super) fn dt_value_clone(out: *mut Value, value: &Value);
    pub(super) fn dt_value_drop(value: *mut Value);
    pub(super) fn dt_value_list(out: *mut Value, like: Option<&Value>, items: *const Value, count: usize);
    pub(super) fn dt_generator(out: &mut Value, like: TensorPtr, seed: u64) -> bool;

    pub(super) fn dt_op_keep(op: OpPtr) -> OpPtr;
    pub(super) fn dt_op_each(state: *mut c_void, visit: extern "C" fn(*mut c_void, OpPtr));
    pub(super) fn dt_op_schema(op: OpPtr, out: *mut Schema);
    pub(super) fn dt_op_parameter(op: OpPtr, returned: bool, index: usize, out: *mut Parameter);
    pub(super) fn dt_op_call(
        op: OpPtr,
        decompose: bool,
        args: *const &Value,
        count: usize,
        returns: *mut Value,
    ) -> bool;
    pub(super) fn dt_install(
        low: Handler,
        high: Handler,
        top: Handler,
        after_top: extern "C" fn(OpPtr, *const c_void, *mut Value) -> Outcome,
        overridden: *const Overridden,
        count: usize,
    ) -> bool;
    pub(super) fn dt_install_last(handler: Handler, ops: *const OpPtr, count: usize, fewest: i64) -> bool;
    pub(super) safe fn dt_on_local_tensors() -> bool;
    pub(super) fn dt_install_views(views: *const OpPtr, count: usize) -> bool;
    pub(super) fn dt_install_unboxed(handle: UnboxedHandler, candidates: *const Candidate, count: usize) -> bool;
    pub(super) fn dt_describe(look: UnboxedHandler, op: *const c_void, a: TensorPtr, b: TensorPtr) -> bool;
    pub(super) safe fn dt_intercept_all(on: bool) -> bool;
    pub(super) safe fn dt_skip_autograd(on: bool) -> bool;
    pub(super) safe fn dt_set_tracing(on: bool) -> bool;
    pub(super) safe fn dt_is_tracing() -> bool;
    pub(super) safe fn dt_observe(observer: Observer) -> Observer;
    pub(super) safe fn dt_is_observed() -> bool;
    pub(super) safe fn dt_settings_new() -> *mut c_void;
    pub(super) fn dt_settings_drop(settings: *mut c_void);
    pub(super) fn dt_with_settings(
        settings: *const c_void,
        state: *mut c_void,
        run: extern "C" fn(*mut c_void) -> Outcome,
    ) -> bool;
    pub(super) safe fn dt_set_fake_mode(on: bool) -> bool;
    pub(super) fn dt_install_fake_mode(handler: Handler, ops: *const OpPtr, count: usize) -> bool;

    pub(super) fn dt_info(tensor: TensorPtr, out: *mut Info);
    pub(super) fn dt_template(out: *mut Value, geometry: &Geometry) -> bool;
    pub(super) fn dt_has_strides(tensor: &Value, strides: *const i64, ndim: usize, offset: i64) -> bool;
    pub(super) fn dt_wrap(
        out: *mut Value,
        local: &Value,
        storage: Option<&Value>,
        template: Option<&Value>,
        payload: &Payload,
        top: bool,
    ) -> bool;
    pub(super) fn dt_adopt(tensor: TensorPtr, source: TensorPtr) -> bool;
    pub(super) fn dt_become(tensor: TensorPtr, source: &Value) -> bool;
    pub(super) fn dt_borrows_memory(tensor: TensorPtr) -> bool;
    pub(super) fn dt_alias(out: &mut Value, tensor: TensorPtr, counter: TensorPtr) -> bool;
    pub(super) fn dt_version(tensor: TensorPtr) -> i64;
    pub(super) fn dt_host_memory(tensor: TensorPtr) -> *const c_void;
    pub(super) fn dt_meta(out: *mut Value, tensor: TensorPtr) -> bool;

    pub(super) fn dt_storage_new(out: *mut Value, like: &Value, elements: usize, why: *const c_char) -> bool;
    pub(super) fn dt_storage_reuse(storage: &Value, like: &Value, elements: usize) -> bool;
    pub(super) fn dt_storage_forbid(storage: &Value, why: *const c_char);
    pub(super) fn dt_storage_expose(storage: &Value, local: TensorPtr) -> bool;
    pub(super) fn dt_memory_free(tensor: TensorPtr, why: *const c_char) -> bool;
    pub(super) fn dt_memory_restore(tensor: TensorPtr) -> bool;
    pub(super) fn dt_weak_new(tensor: TensorPtr) -> *mut c_void;
    pub(super) fn dt_weak_get(out: *mut Value, weak: *const c_void);
    pub(super) fn dt_weak_drop(weak: *mut c_void);
    pub(super) fn dt_weak_storage_new(out: *mut *mut c_void, tensor: TensorPtr) -> bool;
    pub(super) fn dt_weak_storage_forbid(weak: *mut c_void, why: *const c_char) -> bool;
    pub(super) fn dt_weak_storage_allow(weak: *mut c_void);
    pub(super) fn dt_weak_storage_drop(weak: *mut c_void);

    pub(super) safe fn dt_backward_pass() -> c_int;
    pub(super) safe fn dt_backward_accumulates() -> bool;
    pub(super) fn dt_after_backward(
        state: *mut c_void,
        drop: Deleter,
        run: extern "C" fn(*mut c_void) -> Outcome,
    ) -> bool;
    pub(super) safe fn dt_grad_enabled() -> bool;
    pub(super) fn dt_set_grad(tensor: TensorPtr, grad: TensorPtr);
    pub(super) fn dt_attach(
        output: &mut Value,
        inputs: &Value,
        saved: &Value,
        state: *mut c_void,
        drop: Deleter,
        backward: Backward,
    ) -> bool;
    pub(super) fn dt_install_saver(saver: &Saver) -> bool;
    pub(super) fn dt_leaf_of(tensor: TensorPtr) -> *const c_void;
    pub(super) fn dt_dependence(output: TensorPtr, inputs: &Value, reached: *mut bool) -> bool;
    pub(super) fn dt_keep_with(leaf: TensorPtr, state: *mut c_void, drop: Deleter) -> bool;
    pub(super) fn dt_kept_with(tensor: TensorPtr) -> *const c_void;
    pub(super) fn dt_hook_grad(
        leaf: TensorPtr,
        hook: extern "C" fn(TensorPtr, TensorPtr, bool, &mut Value) -> Outcome,
    ) -> bool;

    pub(super) fn dt_parallel_for(
        count: i64,
        grain: i64,
        state: *const c_void,
        body: extern "C" fn(*const c_void, i64, i64),
    ) -> bool;
    pub(super) fn dt_install_allocator(
        threshold: usize,
        take: extern "C" fn(usize) -> *mut c_void,
        take_fake: extern "C" fn(usize) -> *mut c_void,
        give: Deleter,
    ) -> Option<Deleter>;
}
