//! Starts a scenario in one of the ways that a user can, and collects what its processes did.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::scenarios::RANKS;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// `launch` starts the ranks, on shared memory.
    Launched,
    LaunchedOnC10d,
    /// The test starts each rank with torchrun's variables, all on one host.
    Joined,
    /// The same on two hosts of two ranks, so that the "dp" axis uses c10d and "tp" shared memory.
    TwoHosts,
    /// Each rank on a host of its own.
    FourHosts,
}

impl Mode {
    pub const ALL: [Self; 5] = [Self::Launched, Self::LaunchedOnC10d, Self::Joined, Self::TwoHosts, Self::FourHosts];
}

/// Kills its processes when it is dropped.
pub struct Job {
    pub processes: Vec<Child>,
    logs: TempDir,
}

pub const WARNING: &str = "tch-dtensor: warning: ";

pub struct Ending {
    pub status: ExitStatus,
    pub stderr: String,
}

/// Far longer than any job takes, and far shorter than the default timeout: a job that ends in time was told to.
const LIMIT: Duration = Duration::from_secs(90);

pub fn eventually<T>(what: &str, mut f: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = f() {
            return value;
        }
        assert!(began.elapsed() < LIMIT, "waited in vain for {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

pub fn is_running(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Sends a signal such as "TERM" to these processes. A negative number is a process group.
pub fn send(signal: &str, targets: &[String]) {
    let kill = format!("kill -{signal} {}", targets.join(" "));
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

/// Among a job's further variables, this gives it a terminal as its input.
pub const TERMINAL: (&str, &str) = ("TERMINAL", "1");

/// This one pipes its value into the job.
pub const INPUT: &str = "INPUT";

pub type Variables = Vec<(&'static str, String)>;

pub fn variables(pairs: &[(&'static str, &str)]) -> Variables {
    pairs.iter().map(|&(name, value)| (name, value.into())).collect()
}

/// The variables of each process that the test has to start.
pub fn environments(mode: Mode) -> Vec<Variables> {
    let hosts = match mode {
        Mode::Launched => return vec![vec![]],
        Mode::LaunchedOnC10d => return vec![variables(&[("TCH_DTENSOR_FORCE_C10D", "1")])],
        Mode::Joined => 1,
        Mode::TwoHosts => 2,
        Mode::FourHosts => 4,
    };
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let of_rank = |rank: usize| {
        vec![
            ("RANK", rank.to_string()),
            ("WORLD_SIZE", RANKS.to_string()),
            ("GROUP_RANK", (rank * hosts / RANKS).to_string()),
            ("MASTER_ADDR", "127.0.0.1".into()),
            ("MASTER_PORT", port.to_string()),
        ]
    };
    (0..RANKS).map(of_rank).collect()
}

impl Job {
    pub fn start(mode: Mode, scenario: &str, more: &[(&'static str, &str)]) -> Self {
        Self::start_each(environments(mode), scenario, more)
    }

    pub fn start_each(environments: Vec<Variables>, scenario: &str, more: &[(&'static str, &str)]) -> Self {
        let logs = TempDir::new().unwrap();
        let log = |name: &str| File::options().create(true).append(true).open(logs.path().join(name)).unwrap();
        let start = |(i, environment): (usize, Variables)| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.env_clear().envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
            command.env("SCENARIO", scenario).env("VICTIM", "2").envs(environment).envs(variables(more));
            let input = match more.iter().find(|(name, _)| *name == INPUT) {
                Some((_, text)) => {
                    let (input, mut pipe) = std::io::pipe().unwrap();
                    pipe.write_all(text.as_bytes()).unwrap();
                    Stdio::from(input)
                }
                None => File::open(if more.contains(&TERMINAL) { "/dev/ptmx" } else { "/dev/null" }).unwrap().into(),
            };
            command.process_group(0).stdin(input).stdout(log("out")).stderr(log(&i.to_string())).spawn().unwrap()
        };
        Self { processes: environments.into_iter().enumerate().map(start).collect(), logs }
    }

    pub fn stdout(&self) -> String {
        fs::read_to_string(self.logs.path().join("out")).unwrap()
    }

    /// The values that the ranks have printed as `name=value`.
    pub fn printed(&self, name: &str) -> Vec<String> {
        let prefix = format!("{name}=");
        self.stdout().split_whitespace().filter_map(|word| word.strip_prefix(&prefix).map(String::from)).collect()
    }

    /// As [`Self::printed`], once there are this many values.
    pub fn await_printed(&self, name: &str, count: usize) -> Vec<String> {
        eventually(&format!("{count} times {name}="), || Some(self.printed(name)).filter(|all| all.len() >= count))
    }

    /// The process groups that hold all of the job's processes, for [`send`].
    pub fn groups(&self) -> Vec<String> {
        self.processes.iter().map(|process| format!("-{}", process.id())).collect()
    }

    pub fn wait(&mut self, process: usize) -> Ending {
        let status = eventually("the job to end", || self.processes[process].try_wait().unwrap());
        Ending { status, stderr: fs::read_to_string(self.logs.path().join(process.to_string())).unwrap() }
    }

    pub fn succeeds(mut self) -> Self {
        for process in 0..self.processes.len() {
            let Ending { status, stderr } = self.wait(process);
            assert!(status.success(), "{status}: {stderr}");
        }
        self
    }

    /// Checks that rank 0 of a launched job, or every rank but `silent`, exits non-zero and prints one error with all these parts.
    pub fn fails(self, silent: Option<usize>, parts: &[&str]) -> Self {
        self.fails_in(1, silent, parts)
    }

    /// As [`Self::fails`], for an error of so many lines.
    pub fn fails_in(mut self, lines: usize, silent: Option<usize>, parts: &[&str]) -> Self {
        let launched = self.processes.len() == 1;
        for process in (0..self.processes.len()).filter(|&process| launched || Some(process) != silent) {
            let Ending { status, stderr } = self.wait(process);
            let errors: Vec<_> = stderr.lines().filter(|line| line.starts_with("error: ")).collect();
            let is_clear = errors.len() == 1 && parts.iter().all(|part| stderr.contains(part));
            assert!(status.code() == Some(1) && is_clear, "process {process} should say {parts:?}; {status}: {stderr}");
            let rest = stderr.lines().filter(|line| !line.starts_with(WARNING));
            assert!(rest.count() == lines, "not {lines} lines: {stderr}");
        }
        self
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for process in &mut self.processes {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }
}
