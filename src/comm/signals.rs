//! Catches SIGTERM and SIGINT. The first is a request to stop, and the second ends the process.
//!
//! The handler is installed by hand because the crates for this cannot put the earlier dispositions back.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::thread::JoinHandle;
use std::time::Duration;
use std::{mem, ptr, thread};

use parking_lot::Mutex;

use crate::{Error, Result};

const SIGNALS: [c_int; 2] = [libc::SIGTERM, libc::SIGINT];

/// A signal this soon after a request is the same request. A scheduler signals every process, and then a parent such as
/// torchrun, `timeout` or a shell's trap passes on its own copy.
const ECHO_MILLIS: u64 = 1000;

/// How often a catcher looks for a second signal.
const POLL: Duration = Duration::from_millis(50);

/// When the request came, in milliseconds of the monotonic clock, or 0. It holds for all later jobs too.
static REQUESTED_AT: AtomicU64 = AtomicU64::new(0);
/// The number of the second signal, or 0.
static SECOND_SIGNAL: AtomicI32 = AtomicI32::new(0);

static INSTALLED: Mutex<Installed> = Mutex::new(Installed { catchers: 0, earlier: Vec::new() });

/// The jobs and simulated ranks of a process share one handler.
struct Installed {
    catchers: usize,
    /// The dispositions that the handler has replaced.
    earlier: Vec<(c_int, libc::sigaction)>,
}

/// The process catches the signals for as long as one of these exists. A signal that it ignores stays ignored.
pub(crate) struct Catcher {
    /// The thread that looks for a second signal, and the sender that ends it by being dropped.
    watcher: Option<(JoinHandle<()>, mpsc::Sender<()>)>,
}

impl Catcher {
    /// After a second signal another thread runs `before_dying`, and then the process dies of that signal.
    pub(crate) fn start(before_dying: impl FnOnce() + Send + 'static) -> Result<Self> {
        let (alive, dropped) = mpsc::channel();
        let watch = move || {
            while SECOND_SIGNAL.load(SeqCst) == 0 {
                if dropped.recv_timeout(POLL) != Err(Timeout) {
                    return;
                }
            }
            before_dying();
            die_of_second_signal();
        };
        let watcher = thread::Builder::new().name("signals".into()).spawn(watch);
        let watcher = watcher.map_err(|error| Error::Job(format!("cannot watch for signals: {error}")))?;

        let mut installed = INSTALLED.lock();
        if installed.catchers == 0 {
            installed.earlier = SIGNALS.into_iter().filter_map(|signal| Some((signal, install(signal)?))).collect();
        }
        installed.catchers += 1;
        Ok(Self { watcher: Some((watcher, alive)) })
    }
}

/// Whether this process has been asked to stop.
pub(crate) fn has_stop_request() -> bool {
    REQUESTED_AT.load(SeqCst) != 0
}

/// Counts a request that another process got as this one's too, so that its next signal is a second one.
pub(crate) fn adopt_stop_request() {
    let _ = REQUESTED_AT.compare_exchange(0, now_millis(), SeqCst, SeqCst);
}

impl Drop for Catcher {
    fn drop(&mut self) {
        // A watcher that has seen a second signal gets the time for its `before_dying`.
        if let Some((watcher, alive)) = self.watcher.take() {
            drop(alive);
            let _ = watcher.join();
        }
        let mut installed = INSTALLED.lock();
        installed.catchers -= 1;
        if installed.catchers == 0 {
            for (signal, earlier) in installed.earlier.drain(..) {
                // SAFETY: the kernel gave this disposition for this signal.
                unsafe { libc::sigaction(signal, &raw const earlier, ptr::null_mut()) };
            }
            die_of_second_signal();
        }
    }
}

/// Leaves the signals to other threads than this one and those that it starts. c10d fails if one interrupts it while it connects.
pub(super) fn block_on_this_thread() {
    mask(libc::SIG_BLOCK);
}

fn mask(how: c_int) {
    // SAFETY: any bits are a set, and it outlives the calls.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&raw mut set);
        for signal in SIGNALS {
            libc::sigaddset(&raw mut set, signal);
        }
        libc::pthread_sigmask(how, &raw const set, ptr::null_mut());
    }
}

/// Installs the handler and returns the earlier disposition, unless the signal is ignored.
fn install(signal: c_int) -> Option<libc::sigaction> {
    // SAFETY: zeros are a disposition with an empty mask, and both outlive the calls. The handler only reads the clock and
    // uses atomics, which is allowed wherever it interrupts a thread.
    unsafe {
        let [mut earlier, mut ours]: [libc::sigaction; 2] = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &raw mut earlier);
        if earlier.sa_sigaction == libc::SIG_IGN {
            return None;
        }
        (ours.sa_sigaction, ours.sa_flags) = (handle as extern "C" fn(c_int) as usize, libc::SA_RESTART);
        libc::sigaction(signal, &raw const ours, ptr::null_mut());
        Some(earlier)
    }
}

extern "C" fn handle(signal: c_int) {
    let now = now_millis();
    if REQUESTED_AT.compare_exchange(0, now, SeqCst, SeqCst).is_err_and(|first| now > first + ECHO_MILLIS) {
        SECOND_SIGNAL.store(signal, SeqCst);
    }
}

/// Never 0.
fn now_millis() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the timespec outlives the call.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) };
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000 + 1
}

/// Returns only if there has been none.
fn die_of_second_signal() {
    let signal = SECOND_SIGNAL.load(SeqCst);
    if signal != 0 {
        mask(libc::SIG_UNBLOCK);
        // SAFETY: the calls take no pointers and install no handler.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
            // The first process of a container survives that.
            libc::_exit(128 + signal);
        }
    }
}
