//! Fake mode: a thread's kernels go to a handler that may skip them, and its tensors get zeros that take no memory until written.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::sync::Lazy;
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use tch::Tensor;

use super::info::Info;
use super::sys;
use super::wrapper::WeakStorage;
use crate::context::{self, Mode};

/// Smaller blocks come from the heap, since a process may have only so many mappings.
const MAPPED: usize = 64 << 10;
/// Enough for any dtype. With more, malloc would fail to reuse freed blocks, and a large simulation would grow by gigabytes.
const ALIGNMENT: usize = 16;

/// What the skipped kernels would have done.
#[derive(Clone, Copy, Default)]
pub(crate) struct Work {
    /// Of any op on tensors, views included.
    pub calls: f64,
    /// Read or written.
    pub bytes: f64,
    pub multiplications: f64,
    /// Those of the `multiplications` whose factors have 16 bits or fewer.
    pub narrow_multiplications: f64,
    /// Calls, forward and backward.
    pub convolutions: f64,
}

/// What a run in fake mode would really have taken.
#[derive(Default)]
pub(crate) struct Usage {
    /// The bytes of its live tensors.
    pub held: usize,
    pub peak: usize,
    pub work: Work,
    /// Whether tokens were routed to experts, which fake mode does evenly.
    pub has_experts: bool,
    /// The first op whose shapes depend on values, which fake tensors lack.
    pub needs_values: Option<&'static str>,
    /// The storages that its kernels have left without true values.
    pub results: Vec<WeakStorage>,
}

/// Clones share one [`Usage`].
#[derive(Clone, Default)]
pub(crate) struct Meter(Arc<Mutex<Usage>>);

impl Mode for Meter {}

/// By its address, each block's length and meter.
static BLOCKS: Lazy<Mutex<FxHashMap<usize, (usize, Meter)>>> = Lazy::new(Mutex::default);
/// How many there are, so that other programs need not take the lock.
static COUNT: AtomicUsize = AtomicUsize::new(0);

impl Meter {
    /// This thread's meter, if it is in fake mode.
    pub(crate) fn current() -> Option<Self> {
        context::current::<Self>().as_deref().cloned()
    }

    /// No tensor may be made or dropped while this is held.
    pub(crate) fn usage(&self) -> MutexGuard<'_, Usage> {
        self.0.lock()
    }

    /// Runs `f` in fake mode.
    pub(crate) fn run<T>(&self, f: impl FnOnce() -> T) -> T {
        let _mode = context::enter(self.clone());
        let _restore = scopeguard::guard(sys::dt_set_fake_mode(true), |outer| _ = sys::dt_set_fake_mode(outer));
        f()
    }
}

/// Whether this thread is in fake mode. Code that reads or writes a tensor's memory itself must then leave that out.
pub(crate) fn is_fake_mode() -> bool {
    context::current::<Meter>().is_some()
}

/// Whether a tensor's memory was allocated in fake mode, and may be read.
pub(crate) fn is_fake(tensor: &Tensor) -> bool {
    let Some(info) = Info::of(tensor) else { return false };
    // SAFETY: a live tensor.
    let first = unsafe { sys::dt_host_memory(tensor.as_ptr()) } as usize;
    first != 0 && BLOCKS.lock().contains_key(&(first - info.offset() as usize * info.itemsize()))
}

fn on_heap(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(bytes, ALIGNMENT).ok().filter(|_| bytes < MAPPED)
}

/// Zeros for a fake tensor, or null outside fake mode.
pub(super) extern "C" fn take(bytes: usize) -> *mut c_void {
    let Some(meter) = Meter::current().filter(|_| bytes > 0) else { return null_mut() };
    let (access, kind) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE);
    // SAFETY: the size is not zero, and a new private mapping touches no other memory.
    let start = unsafe {
        on_heap(bytes).map_or_else(|| libc::mmap(null_mut(), bytes, access, kind, -1, 0), |it| alloc_zeroed(it).cast())
    };
    if start.is_null() || start == libc::MAP_FAILED {
        return null_mut();
    }
    let mut usage = meter.usage();
    usage.held += bytes;
    usage.peak = usage.peak.max(usage.held);
    drop(usage);
    COUNT.fetch_add(1, Relaxed);
    BLOCKS.lock().insert(start as usize, (bytes, meter));
    start
}

/// Frees a block if it came from [`take`], and says whether it did.
///
/// # Safety
/// Nothing may use the block afterwards.
pub(super) unsafe fn take_back(start: *mut c_void) -> bool {
    let found = (COUNT.load(Relaxed) > 0).then(|| BLOCKS.lock().remove(&(start as usize)));
    let Some((bytes, meter)) = found.flatten() else { return false };
    COUNT.fetch_sub(1, Relaxed);
    meter.usage().held -= bytes;
    // SAFETY: `take` got the block in this way, with this length.
    unsafe {
        match on_heap(bytes) {
            Some(layout) => dealloc(start.cast(), layout),
            None => drop(libc::munmap(start, bytes)),
        }
    }
    true
}
