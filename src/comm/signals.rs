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

/// How often the watcher thread checks for a second signal.
const POLL: Duration = Duration::from_millis(50);

/// When the stop request came, in milliseconds of the monotonic clock, or 0. The request holds for all later jobs too.
static REQUESTED_AT: AtomicU64 = AtomicU64::new(0);
/// The number of the second signal, or 0.
static SECOND_SIGNAL: AtomicI32 = AtomicI32::new(0);

static INSTALLED: Mutex<Installed> = Mutex::new(Installed { guards: 0, earlier: Vec::new() });

/// The jobs and simulated ranks of a process share one handler.
struct Installed {
    guards: usize,
    /// The dispositions that the handler has replaced.
    earlier: Vec<(c_int, libc::sigaction)>,
}

/// The process catches the signals for as long as any guard exists. A signal that the process ignores stays ignored.
pub(crate) struct SignalGuard {
    /// The thread that checks for a second signal, and a sender whose drop ends that thread.
    watcher: Option<(JoinHandle<()>, mpsc::Sender<()>)>,
}

impl SignalGuard {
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
        if installed.guards == 0 {
            installed.earlier = SIGNALS.into_iter().filter_map(|signal| Some((signal, install(signal)?))).collect();
        }
        installed.guards += 1;
        Ok(Self { watcher: Some((watcher, alive)) })
    }
}

/// Whether this process has been asked to stop.
pub(crate) fn has_stop_request() -> bool {
    REQUESTED_AT.load(SeqCst) != 0
}

/// Treats another process's stop request as this process's own, so that the next signal here counts as the second.
pub(crate) fn adopt_stop_request() {
    let _ = REQUESTED_AT.compare_exchange(0, now_millis(), SeqCst, SeqCst);
}

impl Drop for SignalGuard {
    fn drop(&mut self) {
        // Join the watcher, so that its `before_dying` can finish if it has seen a second signal.
        if let Some((watcher, alive)) = self.watcher.take() {
            drop(alive);
            let _ = watcher.join();
        }
        let mut installed = INSTALLED.lock();
        installed.guards -= 1;
        if installed.guards == 0 {
            for (signal, earlier) in installed.earlier.drain(..) {
                // SAFETY: the kernel gave this disposition for this signal.
                unsafe { libc::sigaction(signal, &raw const earlier, ptr::null_mut()) };
            }
            die_of_second_signal();
        }
    }
}

/// Blocks the signals on this thread and on the threads that it starts. c10d fails if a signal interrupts it while it
/// connects.
pub(super) fn block_on_this_thread() {
    mask(libc::SIG_BLOCK);
}

fn mask(how: c_int) {
    // SAFETY: any bit pattern is a valid `sigset_t`, and the set outlives the calls.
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
    // SAFETY: a zeroed `sigaction` is valid and has an empty mask, and both structs outlive the calls. The handler only
    // reads the clock and uses atomics, so it is async-signal-safe.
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

/// The monotonic clock in milliseconds. Never 0, which means that there is no request.
fn now_millis() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the timespec outlives the call.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) };
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000 + 1
}

/// Ends the process by the second signal. Returns only if there has been no second signal.
fn die_of_second_signal() {
    let signal = SECOND_SIGNAL.load(SeqCst);
    if signal != 0 {
        mask(libc::SIG_UNBLOCK);
        // SAFETY: the calls take no pointers and install no handler.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
            // PID 1 of a container survives the raised signal.
            libc::_exit(128 + signal);
        }
    }
}
