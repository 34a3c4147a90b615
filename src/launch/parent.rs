//! What a call of `launch` does in the parent process: it runs rank 0, and supervises the children from a thread.

use std::cell::RefCell;
use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError::Disconnected};
use std::sync::{Arc, Once};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::children::{Children, test_name};
use super::launched::{Job, pause, thread_name};
use super::options::Options;
use super::os;
use super::rank::Scope;
use crate::comm::{self, JobKind, JobStore, MARGIN, Memfd, Segment, Stopwatch, TICK};
use crate::error::Blame;
use crate::ffi::c10d::Store;
use crate::{Error, Result, World};

/// How long ranks have to return after a failure before they are killed. A killed process cannot serve a later job.
const GRACE: Duration = Duration::from_secs(5);

/// The parent's state outside tests. Threads that launch at the same time take turns on its lock.
static OF_PROGRAM: Mutex<Option<Parent>> = Mutex::new(None);
// A test's children run only that test, and end with it.
thread_local!(static OF_TEST: RefCell<Option<Parent>> = const { RefCell::new(None) });

pub(super) fn launch(
    options: &Options,
    size: usize,
    seed: u64,
    f: impl FnOnce(World) -> anyhow::Result<()>,
) -> Result<()> {
    let call = |slot: &mut Option<Parent>, scope| {
        let parent = match slot.take() {
            Some(parent) => parent,
            None => Parent::new(scope)?,
        };
        slot.insert(parent).call(options, size, seed, f)
    };
    if test_name().is_some() {
        return OF_TEST.with_borrow_mut(|parent| call(parent, Scope::Thread));
    }
    // The kernel would kill the children too, but only after this process has gone.
    extern "C" fn kill_children(_: i32, _: *mut std::ffi::c_void) {
        drop(OF_PROGRAM.try_lock().and_then(|mut parent| parent.take()?.children));
    }
    static AT_EXIT: Once = Once::new();
    AT_EXIT.call_once(|| os::at_exit(kill_children));
    call(&mut OF_PROGRAM.lock(), Scope::Process)
}

struct Parent {
    scope: Scope,
    /// `None` until the first job starts them.
    children: Option<Children>,
    store: Arc<JobStore>,
    store_file: Memfd,
    calls: usize,
    /// The outcomes that the children are waiting for, each with the number of its call.
    withheld: Vec<(usize, Option<Blame>)>,
}

impl Parent {
    fn new(scope: Scope) -> Result<Self> {
        let store_file = Memfd::create()?;
        let store = JobStore::new(Store::file(&store_file.path(), MARGIN)?.into(), String::new(), None, MARGIN);
        Ok(Self { scope, children: None, store, store_file, calls: 0, withheld: Vec::new() })
    }

    fn call(
        &mut self,
        options: &Options,
        size: usize,
        seed: u64,
        f: impl FnOnce(World) -> anyhow::Result<()>,
    ) -> Result<()> {
        let number = self.calls;
        self.calls += 1;
        self.store.set(&format!("thread/{number}"), &thread_name())?;
        let outcome = self.run_job(number, options, size, seed, f);
        // A call that was refused has no job.
        self.store.set_first(&format!("job/{number}"), &None::<Job>)?;
        self.withheld.push((number, outcome.as_ref().err().map(Error::blame)));
        outcome
    }

    fn run_job(
        &mut self,
        number: usize,
        options: &Options,
        size: usize,
        seed: u64,
        f: impl FnOnce(World) -> anyhow::Result<()>,
    ) -> Result<()> {
        let segment = Arc::new(Segment::create(size)?);
        let timeout = options.process_settings(JobKind::Launched, size - 1, size)?.timeout;
        let children = match &mut self.children {
            Some(children) => {
                check_children(children, size)?;
                children.guard_input();
                children
            }
            None => self.children.insert(Children::start(size, &self.store_file)?),
        };
        let store = &*self.store;
        for (number, outcome) in self.withheld.drain(..) {
            store.set(&format!("outcome/{number}"), &outcome)?;
        }
        let arrived = await_arrivals(children, store, number, size, timeout);
        // Check this before `arrived`, because a child may have failed only for lack of its input.
        if children.release_input() {
            let cause = "the program reads its standard input outside `launch`, and only rank 0 has one";
            return Err(Error::invalid("launch", format!("{cause}; read it inside on rank 0, or read a file")));
        }
        arrived?;

        let job = Job { number, segment: segment.path(), size, seed, scope: self.scope };
        store.set(&format!("job/{number}"), &Some(&job))?;
        thread::scope(|scope| {
            let (running, returned) = mpsc::channel();
            let (job, watched) = (&job, &*segment);
            scope.spawn(move || supervise(children, store, job, watched, &returned));
            if let Err(error) = job.run(0, options, store, segment.clone(), f) {
                segment.fail(error);
            }
            drop(running);
        });
        job.reseed();
        segment.check()
    }
}

/// Fails unless the existing children can serve a job of this size. A new child would run the program from its start,
/// and could undo what the earlier jobs have done.
fn check_children(children: &mut Children, size: usize) -> Result<()> {
    let reason = "a new process would run the program's start again";
    if size > children.size() {
        let (first, remedy) = (children.size(), format!("begin with `launch({size}, |_| Ok(()))`"));
        return Err(Error::invalid(
            "launch",
            format!("the first job had {first} of these {size} ranks, and {reason}; {remedy}"),
        ));
    }
    match (1..size).find_map(|rank| Some((rank, children.exit_cause(rank)?))) {
        Some((rank, exit_cause)) => {
            Err(Error::Rank { rank, cause: format!("{exit_cause} before this job, and {reason}") })
        }
        None => Ok(()),
    }
}

/// Waits until every child has run the program's code before this call, so that none of that code runs during or after
/// the job. This includes the children that the job does not need.
fn await_arrivals(
    children: &mut Children,
    store: &JobStore,
    number: usize,
    size: usize,
    timeout: Duration,
) -> Result<()> {
    let mut absent = Vec::from_iter(1..children.size());
    // That code may take any time, but about the same in each child. So the timeout counts from the first arrival.
    let (waiting, mut since_first) = (Stopwatch::start(), None);
    loop {
        let mut failure = None;
        for rank in std::mem::take(&mut absent) {
            if let Some(exit_cause) = children.exit_cause(rank) {
                let cause = format!("{exit_cause}, before its copy of the program reached `launch`");
                if failure.is_none() && rank < size {
                    failure = Some(Error::Rank { rank, cause });
                }
            } else if store.get::<()>(&format!("arrived/{number}/{rank}"))?.is_some() {
                since_first.get_or_insert_with(Stopwatch::start);
            } else {
                absent.push(rank);
            }
        }
        let Some(&late) = absent.first() else { return failure.map_or(Ok(()), Err) };
        if since_first.is_some_and(|since| since.elapsed() > timeout) {
            failure = failure.or(Some(Error::did_not_join(late, timeout, None)));
        }
        if let Some(error) = failure {
            for rank in absent {
                children.kill(rank);
            }
            return Err(error);
        }
        pause(waiting);
    }
}

/// Fails the job if a child dies, and kills the ranks that still run [`GRACE`] after a failure. Returns when all ranks
/// have ended. `rank_0` disconnects when rank 0 returns.
fn supervise(children: &mut Children, store: &JobStore, job: &Job, segment: &Segment, rank_0: &Receiver<()>) {
    let mut running = Vec::from_iter(1..job.size);
    let mut failed = None;
    let mut since_rank_0: Option<Stopwatch> = None;
    while since_rank_0.is_none() || !running.is_empty() {
        match since_rank_0 {
            Some(waiting) => pause(waiting),
            None => since_rank_0 = (rank_0.recv_timeout(TICK / 2) == Err(Disconnected)).then(Stopwatch::start),
        }
        running.retain(|&rank| {
            if let Some(cause) = children.exit_cause(rank) {
                segment.fail(Error::Rank { rank, cause });
                return false;
            }
            // A child returns no sooner than rank 0, unless the job has failed.
            let key = format!("returned/{}/{rank}", job.number);
            let asked_to_stop = since_rank_0.and_then(|_| store.get::<bool>(&key).ok().flatten());
            if asked_to_stop == Some(true) {
                comm::adopt_stop_request();
            }
            asked_to_stop.is_none()
        });
        let Err(error) = segment.check() else { continue };
        if failed.get_or_insert_with(Stopwatch::start).elapsed() > GRACE {
            for rank in running.drain(..) {
                children.kill(rank);
            }
            if since_rank_0.is_none() {
                // The test harness would capture what `eprintln!` prints.
                let _ = writeln!(io::stderr(), "error: {error}");
                os::exit_now(1);
            }
        }
    }
}
