//! Starts this executable once for each rank, and watches the processes.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::Ipv4Addr;
use std::os::unix::process::{CommandExt, ExitStatusExt, parent_id};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::options::Options;
use super::rank::{self, GRACE};
use super::{os, watchdog};
use crate::comm::{Anonymous, Board, Endpoint, LauncherStop, Links, MARGIN, Monitor, Phase, Segment};
use crate::error::Blame;
use crate::ffi::c10d::{Store, Transport};
use crate::trace::Recorder;
use crate::{Error, Result, World};

const TICKET: &str = "TCH_DTENSOR_TICKET";
const POLL: Duration = Duration::from_millis(10);

/// The outcome of each job that a thread has launched: its error, or `None`. The key is the thread's name, since
/// nothing else identifies a thread in a copy of the program.
static HISTORY: Mutex<BTreeMap<Option<String>, Vec<Option<Blame>>>> = Mutex::new(BTreeMap::new());

fn thread_name() -> Option<String> {
    thread::current().name().map(String::from)
}

fn history() -> Vec<Option<Blame>> {
    HISTORY.lock().get(&thread_name()).cloned().unwrap_or_default()
}

/// Tells a process which rank of which call of `launch` it is.
#[derive(Serialize, Deserialize)]
pub(super) struct Ticket {
    launcher: u32,
    thread: Option<String>,
    /// A rank replays the earlier calls' results, so that it takes the launcher's path through the program.
    history: Vec<Option<Blame>>,
    segment: String,
    /// Where the ranks meet if they use c10d. Unlike a TCP store, a file opens no port.
    store: String,
    rank: usize,
    size: usize,
    seed: u64,
}

impl Ticket {
    /// A program that a rank starts inherits the variable, but is no rank.
    pub fn of_this_process() -> Option<Self> {
        serde_json::from_str(&env::var(TICKET).ok()?).ok().filter(|ticket: &Self| ticket.launcher == parent_id())
    }

    /// Runs the rank and exits if this is the call that the ticket is for.
    pub fn redeem(self, options: &Options, f: impl FnOnce(World) -> anyhow::Result<()>) -> Result<()> {
        if thread_name() != self.thread {
            return Ok(());
        }
        if let Some(earlier) = self.history.get(history().len()) {
            return remember(earlier.clone().map_or(Ok(()), |blame| Err(Error::from_blame(blame))));
        }
        // A copy never goes on after its call. Without the segment, it can only print why it stops.
        let segment = Arc::new(Segment::open(&self.segment, self.size).unwrap_or_else(|error| {
            eprintln!("error: {}", Error::did_not_start(self.rank, error));
            os::exit_now(1)
        }));
        let result = self.run(options, segment.clone(), f).map_err(|error| segment.fail(error));
        let _ = std::io::stdout().flush();
        if result.is_ok() { std::process::exit(0) } else { os::exit_now(1) }
    }

    fn run(&self, options: &Options, segment: Arc<Segment>, f: impl FnOnce(World) -> anyhow::Result<()>) -> Result<()> {
        let (rank, size, settings) = (self.rank, self.size, options.process_settings(self.rank, self.size)?);
        let host = Endpoint::new(segment, (0..size).collect(), rank, settings.timeout);
        let links = Links { rank, size, settings, recorder: Recorder::new(rank), host: host.clone(), network: None };
        if !settings.force_c10d && !settings.uses_nccl() {
            return rank::run_process(links, size, self.seed, f);
        }
        let store = Arc::new(Store::file(&self.store, settings.timeout + MARGIN)?);
        let (board, gloo) = (
            Board::new(store, String::new(), None, settings.timeout),
            Transport::GlooAddress(Ipv4Addr::LOCALHOST.into()),
        );
        let monitor = Monitor::new(board, host, rank, size, settings.timeout);
        watchdog::run(links, monitor, gloo, None, self.seed, f)
    }
}

fn remember(result: Result<()>) -> Result<()> {
    // The history travels in an environment variable, whose size the kernel limits.
    let error = result.as_ref().err().map(Error::blame).map(|(rank, cause)| (rank, cause.chars().take(500).collect()));
    HISTORY.lock().entry(thread_name()).or_default().push(error);
    result
}

/// Kills the ranks that are left when it is dropped.
struct Children(Vec<Child>);

impl Drop for Children {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| drop(child.kill()));
        self.0.iter_mut().for_each(|child| drop(child.wait()));
    }
}

pub(super) fn spawn(options: &Options, size: usize, seed: u64) -> Result<()> {
    remember((|| {
        let (segment, store) = (Segment::create(size)?, Anonymous::create()?);
        options.process_settings(size - 1, size)?;
        let mut stop = LauncherStop::new(segment.relay());
        let mut ranks = Children(Vec::new());
        for rank in 0..size {
            let ticket = Ticket {
                launcher: std::process::id(),
                thread: thread_name(),
                history: history(),
                segment: segment.path(),
                store: store.path(),
                rank,
                size,
                seed,
            };
            ranks.0.push(start(&ticket).map_err(|error| Error::did_not_start(rank, error))?);
        }
        supervise(&segment, &mut stop, &mut ranks.0)
    })())
}

fn start(ticket: &Ticket) -> std::io::Result<Child> {
    let program = env::current_exe()?;
    // A rebuild removes the running program's file, and Linux then reports its old path with this suffix.
    let removed = program.to_str().and_then(|path| path.strip_suffix(" (deleted)")).map(PathBuf::from);
    let mut command = Command::new(if removed.is_some() { Path::new("/proc/self/exe") } else { &program });
    let program = removed.unwrap_or(program);
    command.args(match &ticket.thread {
        Some(test) if is_test(&program, test) => {
            [test, "--exact", "--include-ignored", "--nocapture", "--quiet"].map(Into::into).into()
        }
        _ => env::args_os().skip(1).collect::<Vec<_>>(),
    });
    command.arg0(env::args_os().next().unwrap_or(program.into())).env(TICKET, serde_json::to_string(ticket)?);
    if ticket.rank > 0 {
        command.stdin(Stdio::null());
    }
    os::die_with_parent(&mut command);
    command.spawn()
}

/// Cargo ends a test program's name with a hash, and the test harness names each thread after its test.
fn is_test(program: &Path, thread: &str) -> bool {
    let hash = program.to_str().and_then(|path| path.rsplit_once('-')).map_or("", |(_, hash)| hash);
    thread != "main" && hash.len() == 16 && hash.bytes().all(|digit| digit.is_ascii_hexdigit())
}

fn supervise(segment: &Segment, stop: &mut LauncherStop, ranks: &mut [Child]) -> Result<()> {
    let mut failed_at = None;
    loop {
        stop.attend()?;
        let mut running = false;
        for (rank, child) in ranks.iter_mut().enumerate() {
            match child.try_wait().map_err(|error| Error::Job(format!("cannot wait for rank {rank}: {error}")))? {
                None => running = true,
                Some(status) if status.success() && segment.phase(rank) == Phase::Finished => {}
                Some(status) => drop(segment.fail(Error::Rank { rank, cause: ending(status, segment.phase(rank)) })),
            }
        }
        if !running || segment.check().is_err() && failed_at.get_or_insert_with(Instant::now).elapsed() > GRACE {
            return segment.check();
        }
        thread::sleep(POLL);
    }
}

fn ending(status: ExitStatus, phase: Phase) -> String {
    let how = if status.signal().is_some() { "was killed" } else { "exited early" };
    let when = if phase == Phase::Starting { ", before its copy of the program reached `launch`" } else { "" };
    format!("{how} ({status}){when}")
}
