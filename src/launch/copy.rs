//! What a call of `launch` does in a copy of the program.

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
use crate::comm::{self, Board, MARGIN, Segment, Stopwatch};
use crate::error::Blame;
use crate::ffi::c10d::Store;
use crate::{Error, Result, World};

/// The environment variable that holds a [`Ticket`].
pub(super) const TICKET: &str = "TCH_DTENSOR_TICKET";

/// The number of the next call. A thread holds it for the length of its call.
static NEXT_CALL: Mutex<usize> = Mutex::new(0);

/// Tells a process that it is a copy, and of which rank.
#[derive(Serialize, Deserialize)]
pub(super) struct Ticket {
    pub original: u32,
    /// The file in which the processes meet. Unlike a TCP store, it opens no port.
    pub store: String,
    pub rank: usize,
}

impl Ticket {
    /// A program that a rank starts inherits the variable, but is no rank.
    pub fn of_this_process() -> Option<Self> {
        serde_json::from_str(&env::var(TICKET).ok()?).ok().filter(|ticket: &Self| ticket.original == parent_id())
    }

    /// Takes part in the original's call, and returns what that returned, once a later job needs this process.
    pub fn follow(&self, options: &Options, f: impl FnOnce(World) -> anyhow::Result<()>) -> Result<()> {
        // A copy that went on by itself would take another path through the program than the original.
        let outcome = self.take_part(options, f).unwrap_or_else(|error| {
            eprintln!("error: {}", Error::did_not_start(self.rank, error));
            os::exit_now(1)
        });
        outcome.map_or(Ok(()), |blame| Err(Error::from_blame(blame)))
    }

    fn take_part(&self, options: &Options, f: impl FnOnce(World) -> anyhow::Result<()>) -> Result<Option<Blame>> {
        static BOARD: OnceCell<Arc<Board>> = OnceCell::new();
        let open = || Store::file(&self.store, MARGIN).map(|it| Board::new(it.into(), String::new(), None, MARGIN));
        let board = BOARD.get_or_try_init(open)?;
        let mut next_call = await_turn(board, options.timeout().unwrap_or(MARGIN))?;
        let (number, rank) = (*next_call, self.rank);
        board.set(&format!("arrived/{number}/{rank}"), &())?;
        let job: Option<Job> = await_key(board, &format!("job/{number}"))?;
        if let Some(job) = job.as_ref().filter(|job| rank < job.size) {
            let segment = Arc::new(Segment::open(&job.segment, job.size)?);
            if let Err(error) = job.run(rank, options, board, segment.clone(), f) {
                segment.fail(error);
            }
            crate::ffi::release_memory();
        }
        job.inspect(Job::reseed);
        // This process may be killed from now on.
        let _ = io::stdout().flush();
        os::flush_c_streams();
        board.set(&format!("returned/{number}/{rank}"), &comm::has_stop_request())?;
        let outcome = await_key(board, &format!("outcome/{number}"))?;
        *next_call += 1;
        Ok(outcome)
    }
}

/// Waits until the original's next call is one of a thread with this thread's name.
fn await_turn(board: &Board, timeout: Duration) -> Result<MutexGuard<'static, usize>> {
    let (own, mut waiting_for) = (thread_name(), None);
    loop {
        let next_call = NEXT_CALL.lock();
        let thread: Option<String> = await_key(board, &format!("thread/{}", *next_call))?;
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

/// It needs no time limit: the kernel kills a copy when its original ends.
fn await_key<T: DeserializeOwned>(board: &Board, key: &str) -> Result<T> {
    let waiting = Stopwatch::start();
    loop {
        if let Some(value) = board.get(key)? {
            return Ok(value);
        }
        pause(waiting);
    }
}
