//! What a call of `launch` does in a child process, which runs a copy of the program.

use std::env;
use std::io::{self, Write};
use std::os::unix::process::parent_id;
use std::sync::Arc;
use std::time::Duration;

use once_cell::sync::OnceCell;
use parking_lot::{Mutex, MutexGuard};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::launched::{Job, pause, thread_name};
use super::options::Options;
use super::os;
use crate::comm::{self, JobStore, MARGIN, Segment, Stopwatch};
use crate::error::Blame;
use crate::ffi::c10d::Store;
use crate::{Error, Result, World};

/// The environment variable that holds a [`Ticket`].
pub(super) const TICKET: &str = "TCH_DTENSOR_TICKET";

/// The number of the next call of `launch`. A thread holds the lock for the length of its call.
static NEXT_CALL: Mutex<usize> = Mutex::new(0);

/// Tells a process that it is a child, and which rank it runs.
#[derive(Serialize, Deserialize)]
pub(super) struct Ticket {
    /// The parent's process id.
    pub parent: u32,
    /// The path of the job's file store. Unlike a TCP store, a file opens no port.
    pub store: String,
    pub rank: usize,
}

impl Ticket {
    /// Checks the parent's id, because a program that a rank starts inherits the variable but is no rank.
    pub fn of_this_process() -> Option<Self> {
        serde_json::from_str(&env::var(TICKET).ok()?).ok().filter(|ticket: &Self| ticket.parent == parent_id())
    }

    /// Runs this child's part of the parent's call. Returns the parent's result, but only once a later job needs this
    /// process.
    pub fn run_as_child(&self, options: &Options, f: impl FnOnce(World) -> anyhow::Result<()>) -> Result<()> {
        // Exit on an error. A child that went on by itself would take another path through the program than its parent.
        let outcome = self.run_call(options, f).unwrap_or_else(|error| {
            eprintln!("error: {}", Error::did_not_start(self.rank, error));
            os::exit_now(1)
        });
        outcome.map_or(Ok(()), |blame| Err(Error::from_blame(blame)))
    }

    fn run_call(&self, options: &Options, f: impl FnOnce(World) -> anyhow::Result<()>) -> Result<Option<Blame>> {
        static STORE: OnceCell<Arc<JobStore>> = OnceCell::new();
        let open = || Store::file(&self.store, MARGIN).map(|it| JobStore::new(it.into(), String::new(), None, MARGIN));
        let store = STORE.get_or_try_init(open)?;
        let mut next_call = await_turn(store, options.timeout().unwrap_or(MARGIN))?;
        let (number, rank) = (*next_call, self.rank);
        store.set(&format!("arrived/{number}/{rank}"), &())?;
        let job: Option<Job> = await_key(store, &format!("job/{number}"))?;
        if let Some(job) = job.as_ref().filter(|job| rank < job.size) {
            let segment = Arc::new(Segment::open(&job.segment, job.size)?);
            if let Err(error) = job.run(rank, options, store, segment.clone(), f) {
                segment.fail(error);
            }
            crate::ffi::release_memory();
        }
        if let Some(job) = job {
            job.reseed();
        }
        // This process may be killed from now on.
        let _ = io::stdout().flush();
        os::flush_c_streams();
        store.set(&format!("returned/{number}/{rank}"), &comm::has_stop_request())?;
        let outcome = await_key(store, &format!("outcome/{number}"))?;
        *next_call += 1;
        Ok(outcome)
    }
}

/// Waits until the parent's next call comes from a thread with this thread's name.
fn await_turn(store: &JobStore, timeout: Duration) -> Result<MutexGuard<'static, usize>> {
    let own = thread_name();
    let mut waiting_for = None;
    loop {
        let next_call = NEXT_CALL.lock();
        let thread: Option<String> = await_key(store, &format!("thread/{}", *next_call))?;
        if thread == own {
            return Ok(next_call);
        }
        let (_, waiting) = waiting_for.filter(|&(call, _)| call == *next_call).unwrap_or((0, Stopwatch::start()));
        if waiting.elapsed() > timeout {
            let cause = format!("its copy of the program called `launch` on the thread {own:?}, and not on {thread:?}");
            return Err(Error::Job(cause));
        }
        waiting_for = Some((*next_call, waiting));
        drop(next_call);
        pause(waiting);
    }
}

/// Waits for a key. No timeout is needed, because the kernel kills a child when its parent ends.
fn await_key<T: DeserializeOwned>(store: &JobStore, key: &str) -> Result<T> {
    let waiting = Stopwatch::start();
    loop {
        if let Some(value) = store.get(key)? {
            return Ok(value);
        }
        pause(waiting);
    }
}
