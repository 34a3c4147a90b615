//! Offers a store that is written in Rust to c10d, whose back ends exchange their addresses through one.

use std::ffi::{CStr, c_char, c_void};

use super::autograd::drop_box;
use super::c10d::Store;
use super::errors::answer;
use super::sys::Outcome;
use crate::Result;

/// Keys and values that all ranks see. No call waits for another rank.
pub(crate) trait KeyValue: Send + Sync + 'static {
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>>;
    /// A `value` of `None` removes the key. If `expected` is given, the key must have that value, or be absent if that is empty.
    fn set(&self, key: &str, expected: Option<&[u8]>, value: Option<&[u8]>) -> Result<()>;
    /// Adds to a counter, which is stored as decimal digits and starts at zero. Returns the sum.
    fn add(&self, key: &str, amount: i64) -> Result<i64>;
}

/// Bytes that the other side lends for the length of a call. `start` is null for no value.
#[repr(C)]
struct Span {
    start: *const u8,
    length: usize,
}

impl Span {
    fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: the shim keeps these bytes during the call that has this value as an argument.
        (!self.start.is_null()).then(|| unsafe { std::slice::from_raw_parts(self.start, self.length) })
    }
}

type Assign = unsafe extern "C" fn(out: *mut c_void, value: Span);

#[repr(C)]
struct StoreCalls {
    get: extern "C" fn(*const c_void, *const c_char, *mut c_void, Assign) -> Outcome,
    set: extern "C" fn(*const c_void, *const c_char, Span, Span) -> Outcome,
    add: extern "C" fn(*const c_void, *const c_char, i64, &mut i64) -> Outcome,
    drop: unsafe extern "C" fn(*mut c_void),
}

unsafe extern "C" {
    fn dtensor_rust_store(state: *mut c_void, calls: &StoreCalls) -> *mut c_void;
}

impl Store {
    pub(crate) fn of<S: KeyValue>(store: S) -> Self {
        let calls = StoreCalls { get: get::<S>, set: set::<S>, add: add::<S>, drop: drop_box::<S> };
        // SAFETY: the shim takes over the box and copies the functions, which expect that box and do not unwind.
        Self(unsafe { dtensor_rust_store(Box::into_raw(Box::new(store)).cast(), &calls) })
    }
}

fn call<S>(state: *const c_void, key: *const c_char, f: impl FnOnce(&S, &str) -> Result<()>) -> Outcome {
    // SAFETY: the shim passes the box that `Store::of` made and a C string, and keeps both during the call.
    let (store, key) = unsafe { (&*state.cast::<S>(), CStr::from_ptr(key)) };
    answer(|| f(store, &key.to_string_lossy()).map(|()| Outcome::Done))
}

extern "C" fn get<S: KeyValue>(state: *const c_void, key: *const c_char, out: *mut c_void, assign: Assign) -> Outcome {
    call(state, key, |store: &S, key| {
        if let Some(value) = store.get(key)? {
            // SAFETY: the shim passes a function with its state, which copies the bytes.
            unsafe { assign(out, Span { start: value.as_ptr(), length: value.len() }) };
        }
        Ok(())
    })
}

extern "C" fn set<S: KeyValue>(state: *const c_void, key: *const c_char, expected: Span, value: Span) -> Outcome {
    call(state, key, |store: &S, key| store.set(key, expected.bytes(), value.bytes()))
}

extern "C" fn add<S: KeyValue>(state: *const c_void, key: *const c_char, amount: i64, sum: &mut i64) -> Outcome {
    call(state, key, |store: &S, key| {
        *sum = store.add(key, amount)?;
        Ok(())
    })
}
