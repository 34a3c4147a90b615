//! Compares the ranks' calls beside their work, so that a host never waits before it gives NCCL a collective.
//!
//! A rank enqueues a collective on its GPU at once, and its comparison here. A thread makes the comparisons in the program's
//! order, with the same messages that the rank itself would send. So it finds the same faults, only later, and meanwhile the GPU
//! may compute wrong values. None may leave: whatever reads from the GPU first [waits](CheckQueue::wait) for the queue. So does the
//! rank before it sends a message of its own between hosts.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, ThreadId};

use super::shared::Endpoint;
use super::signals;
use crate::{Error, Result};

/// A rank waits if it is this many comparisons ahead.
const LONGEST_QUEUE: usize = 4096;

type Check = Box<dyn FnOnce() -> Result<()> + Send>;

pub(super) struct CheckQueue {
    checks: SyncSender<Check>,
    unfinished: Arc<AtomicUsize>,
    thread: ThreadId,
    endpoint: Arc<Endpoint>,
}

impl CheckQueue {
    pub fn new(rank: usize, endpoint: Arc<Endpoint>) -> Self {
        let (checks, queue) = mpsc::sync_channel::<Check>(LONGEST_QUEUE);
        let unfinished = Arc::new(AtomicUsize::new(0));
        let thread = thread::spawn({
            let (endpoint, unfinished) = (endpoint.clone(), unfinished.clone());
            move || {
                signals::block_on_this_thread();
                let _fail_on_panic = scopeguard::guard_on_unwind((), |()| {
                    endpoint.fail(Error::Rank { rank, cause: "panicked while it compared calls".into() });
                });
                for check in &queue {
                    if let Err(error) = endpoint.check().and_then(|()| check()) {
                        endpoint.fail(error);
                    }
                    unfinished.fetch_sub(1, SeqCst);
                }
            }
        });
        Self { checks, unfinished, thread: thread.thread().id(), endpoint }
    }

    /// An error of `check` ends the job.
    pub fn push(&self, check: impl FnOnce() -> Result<()> + Send + 'static) {
        self.unfinished.fetch_add(1, SeqCst);
        // The thread ends early only by a panic, which fails the job.
        let _ = self.checks.send(Box::new(check));
    }

    /// Waits for the checks that have been pushed so far, and fails if the job has. A check itself does not wait.
    pub fn wait(&self) -> Result<()> {
        if thread::current().id() == self.thread {
            return Ok(());
        }
        log::trace!("the host waits until the ranks have been compared");
        if self.unfinished.load(SeqCst) > 0 {
            let (done, is_done) = mpsc::channel::<()>();
            self.push(move || {
                drop(done);
                Ok(())
            });
            let _ = is_done.recv();
        }
        self.endpoint.check()
    }
}
