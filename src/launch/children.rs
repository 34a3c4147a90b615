//! Starts and kills the child processes, which run copies of this program.

use std::io::{self, PipeReader, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::{env, fs, thread};

use super::child::{TICKET, Ticket};
use super::launched::thread_name;
use super::os;
use crate::comm::Memfd;
use crate::{Error, Result};

/// The processes of ranks 1 and up. Dropping this kills them.
pub(super) struct Children {
    processes: Vec<Child>,
    /// The children's standard input: a pipe that holds one byte while they run code outside a job, so that a read can
    /// be detected. `None` if this process's own input is `/dev/null`, which the children then get too.
    input: Option<PipeReader>,
    /// The kernel kills a child when the thread that started the child ends. That thread lives until this sender is
    /// dropped.
    _parent_thread: mpsc::Sender<()>,
}

impl Children {
    pub fn start(size: usize, store: &Memfd) -> Result<Self> {
        let input = input_pipe().map_err(|error| Error::did_not_start(1, error))?;
        let command_of = |rank| {
            let mut command = this_program()?;
            let ticket = Ticket { parent: std::process::id(), store: store.path(), rank };
            command.env(TICKET, serde_json::to_string(&ticket)?);
            command.stdin(match &input {
                Some(input) => Stdio::from(input.try_clone()?),
                None => Stdio::null(),
            });
            os::die_with_parent(&mut command);
            Ok(command)
        };
        let commands: Vec<io::Result<Command>> = (1..size).map(command_of).collect();
        let (report, reports) = mpsc::channel();
        let (parent_thread, dropped) = mpsc::channel();
        let mut children = Self { processes: Vec::new(), input, _parent_thread: parent_thread };
        children.guard_input();
        thread::spawn(move || {
            for command in commands {
                let _ = report.send(command.and_then(|mut command| command.spawn()));
            }
            let _ = dropped.recv();
        });
        for (rank, process) in (1..size).zip(reports) {
            children.processes.push(process.map_err(|error| Error::did_not_start(rank, error))?);
        }
        Ok(children)
    }

    /// The number of ranks, with this process.
    pub fn size(&self) -> usize {
        self.processes.len() + 1
    }

    /// How a rank's process has ended, worded to follow the rank's number in an error. `None` if it is still running.
    pub fn exit_cause(&mut self, rank: usize) -> Option<String> {
        match self.processes[rank - 1].try_wait() {
            Ok(None) => None,
            Ok(Some(status)) if status.signal().is_some() => Some(format!("was killed ({status})")),
            Ok(Some(status)) => Some(format!("exited early ({status})")),
            Err(error) => Some(format!("was lost ({error})")),
        }
    }

    /// Returns when the process is gone.
    pub fn kill(&mut self, rank: usize) {
        let process = &mut self.processes[rank - 1];
        let _ = process.kill().and_then(|()| process.wait());
    }

    /// Puts the byte into the children's input. Call this before they run code outside a job; `start` does so itself.
    pub fn guard_input(&self) {
        if let Some(input) = &self.input {
            let _ = fs::write(format!("/proc/self/fd/{}", input.as_raw_fd()), "\n");
        }
    }

    /// Empties the children's input. True if a child has read it since [`guard_input`](Self::guard_input).
    pub fn release_input(&self) -> bool {
        self.input.as_ref().is_some_and(|mut input| input.read(&mut [0; 8]).is_ok_and(|count| count == 0))
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        for process in &mut self.processes {
            let _ = process.kill();
        }
        for process in &mut self.processes {
            let _ = process.wait();
        }
    }
}

/// The pipe for the children's standard input. It has no writer, so a read never blocks.
fn input_pipe() -> io::Result<Option<PipeReader>> {
    let [own, null] = ["/proc/self/fd/0", "/dev/null"].map(|path| fs::metadata(path).ok().map(|it| it.rdev()));
    if own == null { Ok(None) } else { io::pipe().map(|(input, _)| Some(input)) }
}

/// The command that runs this program again: with the same arguments, or with those that choose this thread's test.
pub(super) fn this_program() -> io::Result<Command> {
    let program = env::current_exe()?;
    let removed = path_before_removal(&program);
    let mut command = Command::new(if removed.is_some() { Path::new("/proc/self/exe") } else { &program });
    match test_name() {
        Some(test) => command.args([&test, "--exact", "--include-ignored", "--nocapture", "--quiet"]),
        None => command.args(env::args_os().skip(1)),
    };
    command.arg0(env::args_os().next().unwrap_or(removed.unwrap_or(program).into()));
    Ok(command)
}

/// A rebuild removes the running program's file, and Linux then reports its old path with a suffix.
fn path_before_removal(program: &Path) -> Option<PathBuf> {
    program.to_str()?.strip_suffix(" (deleted)").map(PathBuf::from)
}

/// The `#[test]` that this thread runs. Cargo ends a test program's name with a hash, and the test harness names each thread
/// after its test.
pub(super) fn test_name() -> Option<String> {
    let program = env::current_exe().ok()?;
    let program = path_before_removal(&program).unwrap_or(program);
    let (_, hash) = program.to_str()?.rsplit_once('-')?;
    let is_test_program = hash.len() == 16 && hash.bytes().all(|digit| digit.is_ascii_hexdigit());
    thread_name().filter(|thread| is_test_program && thread != "main")
}
