//! What a call of `launch` does in the original process: it runs rank 0, and watches the copies from a thread.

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
use crate::comm::{self, Anonymous, Board, JobKind, MARGIN, Segment, Stopwatch, TICK};
use crate::error::Blame;
use crate::ffi::c10d::Store;
use crate::{Error, Result, World};

/// How long ranks have to return after a failure. A process that is ended then cannot serve a later job.
const GRACE: Duration = Duration::from_secs(5);

/// Threads that launch at once take turns.
static OF_PROGRAM: Mutex<Option<Original>> = Mutex::new(None);
// A test's copies run only that test, and end with it.
thread_local!(static OF_TEST: RefCell<Option<Original>> = const { RefCell::new(None) });

pub(super) fn launch(
    options: &Options,
    size: usize,
    seed: u64,
    f: impl FnOnce(World) -> anyhow::Result<()>,
) -> Result<()> {
    let call = |slot: &mut Option<Original>, scope| {
        let original = slot.take().map_or_else(|| Original::new(scope), Ok)?;
        slot.insert(original).call(options, size, seed, f)
    };
    if test_name().is_some() {
        return OF_TEST.with_borrow_mut(|original| call(original, Scope::Thread));
    }
    // The kernel would kill the copies too, but only after this process has gone.
    extern "C" fn end_copies() {
        drop(OF_PROGRAM.try_lock().and_then(|mut original| original.take()?.children));
    }
    static AT_EXIT: Once = Once::new();
    AT_EXIT.call_once(|| os::at_exit(end_copies));
    call(&mut OF_PROGRAM.lock(), Scope::Process)
}

struct Original {
    scope: Scope,
    /// From the first job on.
    children: Option<Children>,
    board: Arc<Board>,
    store: Anonymous,
    calls: usize,
    /// The outcomes, by their call's number, that the copies are waiting for.
    withheld: Vec<(usize, Option<Blame>)>,
}

impl Original {
    fn new(scope: Scope) -> Result<Self> {
        let store = Anonymous::create()?;
        let board = Board::new(Store::file(&store.path(), MARGIN)?.into(), String::new(), None, MARGIN);
        Ok(Self { scope, children: None, board, store, calls: 0, withheld: Vec::new() })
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
        self.board.set(&format!("thread/{number}"), &thread_name())?;
        let outcome = self.run_job(number, options, size, seed, f);
        // A call that was refused has no job.
        self.board.set_first(&format!("job/{number}"), &None::<Job>)?;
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
                expect_copies(children, size)?;
                children.guard_input();
                children
            }
            None => self.children.insert(Children::start(size, &self.store)?),
        };
        let board = &*self.board;
        for (number, outcome) in self.withheld.drain(..) {
            board.set(&format!("outcome/{number}"), &outcome)?;
        }
        let arrived = await_arrivals(children, board, number, size, timeout);
        // A copy that lacked its input may also have failed for it.
        if children.release_input() {
            let cause = "the program reads its standard input outside `launch`, and only rank 0 has one";
            return Err(Error::invalid("launch", format!("{cause}; read it inside on rank 0, or read a file")));
        }
        arrived?;

        let job = Job { number, segment: segment.path(), size, seed, scope: self.scope };
        board.set(&format!("job/{number}"), &Some(&job))?;
        thread::scope(|scope| {
            let ((running, returned), job, watched) = (mpsc::channel(), &job, &*segment);
            scope.spawn(move || supervise(children, board, job, watched, &returned));
            if let Err(error) = job.run(0, options, board, segment.clone(), f) {
                segment.fail(error);
            }
            drop(running);
        });
        job.reseed();
        segment.check()
    }
}

/// A new copy would run the program from its start, and could undo what the earlier jobs have done.
fn expect_copies(children: &mut Children, size: usize) -> Result<()> {
    let reason = "a new process would run the program's start again";
    if size > children.size() {
        let (first, remedy) = (children.size(), format!("begin with `launch({size}, |_| Ok(()))`"));
        return Err(Error::invalid(
            "launch",
            format!("the first job had {first} of these {size} ranks, and {reason}; {remedy}"),
        ));
    }
    match (1..size).find_map(|rank| Some((rank, children.ending(rank)?))) {
        Some((rank, ending)) => Err(Error::Rank { rank, cause: format!("{ending} before this job, and {reason}") }),
        None => Ok(()),
    }
}

/// Waits until every copy has run the code before this call, so that none of it runs during or after the job. That includes
/// the copies that this job does not need.
fn await_arrivals(children: &mut Children, board: &Board, number: usize, size: usize, timeout: Duration) -> Result<()> {
    let mut absent = Vec::from_iter(1..children.size());
    // That code may take any time, but about the same in each copy.
    let (waiting, mut since_first) = (Stopwatch::start(), None);
    loop {
        let mut failure = None;
        for rank in std::mem::take(&mut absent) {
            if let Some(ending) = children.ending(rank) {
                let cause = format!("{ending}, before its copy of the program reached `launch`");
                failure = failure.or((rank < size).then_some(Error::Rank { rank, cause }));
            } else if board.get::<()>(&format!("arrived/{number}/{rank}"))?.is_some() {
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
            absent.into_iter().for_each(|rank| children.kill(rank));
            return Err(error);
        }
        pause(waiting);
    }
}

/// Fails the job if a copy dies, and ends the ranks that outlast a failure. Returns when all ranks have; `rank_0` disconnects
/// when that has.
fn supervise(children: &mut Children, board: &Board, job: &Job, segment: &Segment, rank_0: &Receiver<()>) {
    let (mut running, mut failed) = (Vec::from_iter(1..job.size), None);
    let mut since_rank_0: Option<Stopwatch> = None;
    while since_rank_0.is_none() || !running.is_empty() {
        match since_rank_0 {
            Some(waiting) => pause(waiting),
            None => since_rank_0 = (rank_0.recv_timeout(TICK / 2) == Err(Disconnected)).then(Stopwatch::start),
        }
        running.retain(|&rank| {
            if let Some(cause) = children.ending(rank) {
                segment.fail(Error::Rank { rank, cause });
                return false;
            }
            // A copy returns no sooner than rank 0, unless the job has failed.
            let key = format!("returned/{}/{rank}", job.number);
            let asked_to_stop = since_rank_0.and_then(|_| board.get::<bool>(&key).ok().flatten());
            if asked_to_stop == Some(true) {
                comm::adopt_stop_request();
            }
            asked_to_stop.is_none()
        });
        let Err(error) = segment.check() else { continue };
        if failed.get_or_insert_with(Stopwatch::start).elapsed() > GRACE {
            running.drain(..).for_each(|rank| children.kill(rank));
            if since_rank_0.is_none() {
                // A test's harness would keep what `eprintln!` prints.
                let _ = writeln!(io::stderr(), "error: {error}");
                os::exit_now(1);
            }
        }
    }
}
