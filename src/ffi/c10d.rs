//! libtorch's stores and network back ends.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::net::IpAddr;
use std::ptr::null_mut;
use std::time::Duration;

use tch::Tensor;
use torch_sys::C_tensor;

use crate::{Error, Reduce, Result};

type Handle = *mut c_void;
type Text = *const c_char;
/// Null, or a message that the caller frees.
type Status = *mut c_char;

#[rustfmt::skip]
unsafe extern "C" {
    fn dtensor_tcp_store(host: Text, port: u16, serve: bool, to_connect: i64, timeout: i64, out: *mut Handle) -> Status;
    fn dtensor_file_store(path: Text, timeout: i64, out: *mut Handle) -> Status;
    fn dtensor_store_set(store: Handle, key: Text, value: Text, replace: bool) -> Status;
    fn dtensor_store_get(store: Handle, key: Text, out: *mut *mut c_char) -> Status;
    fn dtensor_store_increment(store: Handle, key: Text, out: *mut i64) -> Status;
    fn dtensor_gloo(
        store: Handle, name: Text, rank: c_int, size: c_int, via: Text, interface: bool, timeout: i64, out: *mut Handle,
    ) -> Status;
    safe fn dtensor_nccl_usable() -> Status;
    fn dtensor_nccl(
        store: Handle, name: Text, rank: c_int, size: c_int, gpu: c_int, timeout: i64, out: *mut Handle,
    ) -> Status;
    fn dtensor_all_reduce(backend: Handle, tensor: *const C_tensor, op: c_int, out: *mut Handle) -> Status;
    fn dtensor_reduce_scatter(
        backend: Handle, input: *const C_tensor, output: *const C_tensor, op: c_int, out: *mut Handle,
    ) -> Status;
    fn dtensor_broadcast(backend: Handle, tensor: *const C_tensor, root: i64, out: *mut Handle) -> Status;
    fn dtensor_all_gather(backend: Handle, input: *const C_tensor, output: *const C_tensor, out: *mut Handle) -> Status;
    fn dtensor_all_to_all(
        backend: Handle, size: usize, input: *const C_tensor, send: *const i64, output: *const C_tensor,
        receive: *const i64, out: *mut Handle,
    ) -> Status;
    fn dtensor_work_wait(work: Handle, limit: i64, done: *mut bool) -> Status;
    fn dtensor_work_is_completed(work: Handle) -> bool;
    fn dtensor_backend_check(backend: Handle) -> Status;
    fn dtensor_store_free(store: Handle);
    fn dtensor_backend_abort(backend: Handle) -> Status;
    fn dtensor_backend_free(backend: Handle);
    fn dtensor_work_free(work: Handle);
}

macro_rules! handle {
    ($(#[$doc:meta])* $name:ident, $free:ident) => {
        $(#[$doc])*
        pub(crate) struct $name(pub(super) Handle);

        // SAFETY: c10d's objects belong to no thread.
        unsafe impl Send for $name {}

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: the handle is ours, and is not used again.
                unsafe { $free(self.0) }
            }
        }
    };
}

handle!(
    /// Keys and values that all ranks see.
    Store,
    dtensor_store_free
);
handle!(
    /// A Gloo or NCCL group. Dropping it waits for its work.
    ProcessGroup,
    dtensor_backend_free
);
handle!(
    /// A collective in flight, which keeps its tensors alive.
    Work,
    dtensor_work_free
);

// SAFETY: each kind of store locks itself during each call.
unsafe impl Sync for Store {}
// SAFETY: its owner starts one collective at a time. `check` and `abort` are meant for a watchdog's thread.
unsafe impl Sync for ProcessGroup {}

/// # Safety
/// `text` must be null or a C string from `malloc` that nothing else frees.
unsafe fn take(text: *mut c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe {
        let copy = CStr::from_ptr(text).to_string_lossy().into_owned();
        libc::free(text.cast());
        copy
    })
}

/// Calls a function of the C++ file, whose last argument receives its result.
fn call<T>(mut out: T, f: impl FnOnce(*mut T) -> Status) -> Result<T> {
    // SAFETY: each of those functions returns null or a string from `strdup`.
    match unsafe { take(f(&raw mut out)) } {
        Some(message) => Err(Error::Job(message)),
        None => Ok(out),
    }
}

fn text(text: &str) -> Result<CString> {
    CString::new(text).map_err(|error| Error::Job(error.to_string()))
}

/// To c10d, zero means no limit.
fn millis(time: Duration) -> i64 {
    time.as_millis().max(1) as i64
}

fn reduction(op: Reduce) -> c_int {
    match op {
        Reduce::Sum => 0,
        Reduce::Max => 1,
        Reduce::Min => 2,
    }
}

/// Fails, and says why, unless this program can make NCCL groups.
pub(crate) fn require_nccl() -> Result<()> {
    call((), |_| dtensor_nccl_usable())
}

impl Store {
    /// Connects to the store of torchrun's agent. `timeout` limits the waits for keys.
    pub(crate) fn of_agent(host: &str, port: u16, to_connect: Duration, timeout: Duration) -> Result<Self> {
        let (host, to_connect, timeout) = (text(host)?, millis(to_connect), millis(timeout));
        // SAFETY: the string outlives the call.
        call(null_mut(), |out| unsafe { dtensor_tcp_store(host.as_ptr(), port, false, to_connect, timeout, out) })
            .map(Self)
    }

    pub(crate) fn file(path: &str, timeout: Duration) -> Result<Self> {
        let path = text(path)?;
        // SAFETY: the string outlives the call.
        call(null_mut(), |out| unsafe { dtensor_file_store(path.as_ptr(), millis(timeout), out) }).map(Self)
    }

    /// Sets a key. Without `replace`, a key that already has a value keeps it.
    pub(crate) fn set(&self, key: &str, value: &str, replace: bool) -> Result<()> {
        let (key, value) = (text(key)?, text(value)?);
        // SAFETY: the handle and the strings outlive the call.
        call((), |_| unsafe { dtensor_store_set(self.0, key.as_ptr(), value.as_ptr(), replace) })
    }

    /// The key's value, or `None` at once if no rank has set it.
    pub(crate) fn get(&self, key: &str) -> Result<Option<String>> {
        let key = text(key)?;
        // SAFETY: the handle and the string outlive the call, which yields null or a string from `strdup`.
        unsafe { Ok(take(call(null_mut(), |out| dtensor_store_get(self.0, key.as_ptr(), out))?)) }
    }

    /// Adds one to a counter that starts at zero, and returns its new value.
    pub(crate) fn increment(&self, key: &str) -> Result<i64> {
        let key = text(key)?;
        // SAFETY: the handle and the string outlive the call.
        call(0, |out| unsafe { dtensor_store_increment(self.0, key.as_ptr(), out) })
    }
}

/// How a group moves its data.
#[derive(Clone)]
pub(crate) enum Transport {
    GlooAddress(IpAddr),
    GlooInterface(String),
    Nccl { gpu: usize },
}

impl ProcessGroup {
    /// Connects to the other members, which must all make this call under the same name.
    pub(crate) fn connect(
        store: &Store,
        name: &str,
        (index, size): (usize, usize),
        transport: &Transport,
        timeout: Duration,
    ) -> Result<Self> {
        let (name, index, size, timeout) = (text(name)?, index as c_int, size as c_int, millis(timeout));
        let gloo = |via: CString, interface| {
            // SAFETY: the handle and the strings outlive the call.
            call(null_mut(), |out| unsafe {
                dtensor_gloo(store.0, name.as_ptr(), index, size, via.as_ptr(), interface, timeout, out)
            })
        };
        let handle = match *transport {
            Transport::GlooAddress(address) => gloo(text(&address.to_string())?, false),
            Transport::GlooInterface(ref interface) => gloo(text(interface)?, true),
            // SAFETY: the handle and the string outlive the call.
            Transport::Nccl { gpu } => call(null_mut(), |out| unsafe {
                dtensor_nccl(store.0, name.as_ptr(), index, size, gpu as c_int, timeout, out)
            }),
        };
        handle.map(Self)
    }

    /// Ends the group's work at once.
    pub(crate) fn abort(&self) {
        // SAFETY: the handle outlives the call.
        let _ = call((), |_| unsafe { dtensor_backend_abort(self.0) });
    }

    /// Fails if NCCL has met an error after it had taken a collective.
    pub(crate) fn check(&self) -> Result<()> {
        // SAFETY: the handle outlives the call.
        call((), |_| unsafe { dtensor_backend_check(self.0) })
    }

    pub(crate) fn all_reduce(&self, t: &Tensor, op: Reduce) -> Result<Work> {
        // SAFETY: the handle and the tensor outlive the call.
        call(null_mut(), |out| unsafe { dtensor_all_reduce(self.0, t.as_ptr(), reduction(op), out) }).map(Work)
    }

    /// All members get equally many elements.
    pub(crate) fn reduce_scatter(&self, input: &Tensor, output: &Tensor, op: Reduce) -> Result<Work> {
        let (input, output, op) = (input.as_ptr(), output.as_ptr(), reduction(op));
        // SAFETY: the handle and the tensors outlive the call.
        call(null_mut(), |out| unsafe { dtensor_reduce_scatter(self.0, input, output, op, out) }).map(Work)
    }

    pub(crate) fn broadcast(&self, t: &Tensor, root: usize) -> Result<Work> {
        // SAFETY: the handle and the tensor outlive the call.
        call(null_mut(), |out| unsafe { dtensor_broadcast(self.0, t.as_ptr(), root as i64, out) }).map(Work)
    }

    /// All members give equally many elements.
    pub(crate) fn all_gather(&self, input: &Tensor, output: &Tensor) -> Result<Work> {
        // SAFETY: the handle and the tensors outlive the call.
        call(null_mut(), |out| unsafe { dtensor_all_gather(self.0, input.as_ptr(), output.as_ptr(), out) }).map(Work)
    }

    pub(crate) fn all_to_all(&self, input: &Tensor, send: &[i64], output: &Tensor, receive: &[i64]) -> Result<Work> {
        assert_eq!(send.len(), receive.len());
        // SAFETY: the handle, the tensors and both slices, whose length is passed, outlive the call.
        let work = call(null_mut(), |out| unsafe {
            dtensor_all_to_all(
                self.0,
                send.len(),
                input.as_ptr(),
                send.as_ptr(),
                output.as_ptr(),
                receive.as_ptr(),
                out,
            )
        });
        work.map(Work)
    }
}

impl Work {
    /// Does not wait. False if the GPU has failed.
    pub(crate) fn is_completed(&self) -> bool {
        // SAFETY: the handle outlives the call.
        unsafe { dtensor_work_is_completed(self.0) }
    }

    /// Whether the work completed within the limit. With no limit, NCCL's work only makes the current stream wait.
    pub(crate) fn wait(&self, limit: Option<Duration>) -> Result<bool> {
        // SAFETY: the handle outlives the call.
        call(false, |done| unsafe { dtensor_work_wait(self.0, limit.map_or(0, millis), done) })
    }
}
