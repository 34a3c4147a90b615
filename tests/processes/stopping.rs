//! A signal to any process asks the whole job to stop, if its program listens.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;
use std::{env, fs, process, thread};

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use tch_dtensor::{World, launch, simulate};

use crate::job::{Job, Mode, eventually, is_running, send};
use crate::scenarios::{RANKS, sleep_for_ever, sums};
use crate::{trial, trial_in};

/// Longer than the time in which a repeated signal counts as the same request.
const LATER: Duration = Duration::from_millis(1500);
const SIMULATED: (&str, &str) = ("SIMULATED", "1");

pub fn main(scenario: &str) -> tch_dtensor::Result<()> {
    if scenario == "stopping with Ctrl-C ignored" {
        #[allow(unsafe_code)]
        // SAFETY: this installs no handler.
        unsafe {
            libc::signal(libc::SIGINT, libc::SIG_IGN);
        }
    }
    let job = |f: &(dyn Fn(&World) -> Result<()> + Sync)| match env::var_os(SIMULATED.0) {
        Some(_) => simulate(RANKS, |world| f(&world)).map(drop),
        None => launch(RANKS, |world| f(&world)),
    };
    if scenario == "stopping in the next job" {
        job(&|world| {
            ensure!(!world.should_stop()?);
            if world.rank() == 2 {
                send("TERM", &[process::id().to_string()]);
                thread::sleep(Duration::from_millis(200));
            }
            Ok(())
        })?;
    }
    job(&|world| train(scenario, world))?;
    if scenario == "stopping, and another job" {
        job(&|world| {
            ensure!(world.should_stop()?, "the request has ended with its job");
            Ok(())
        })?;
        println!("after={}", process::id());
        sleep_for_ever();
    }
    Ok(())
}

fn train(scenario: &str, world: &World) -> Result<()> {
    let asks = scenario != "stopping unasked";
    ensure!(scenario == "stopping in the next job" || !(asks && world.should_stop()?));
    println!("pid={0} pid{1}={0}", process::id(), world.rank());
    let mut step = 0;
    while !(asks && world.should_stop()?) {
        sums(world)?;
        // The ranks come to the question at different times.
        thread::sleep(Duration::from_millis(5 * world.rank() as u64));
        step += 1;
    }
    println!("stopped={step}");
    match scenario {
        "stopping for ever" => sleep_for_ever(),
        "stopping slowly" => thread::sleep(LATER),
        _ => {}
    }
    ensure!(world.should_stop()?);
    sums(world)
}

#[derive(Clone, Copy, Debug)]
enum Target {
    Original,
    OneRank,
    All,
}

impl Target {
    fn send(self, signal: &str, job: &Job) {
        let targets = match self {
            Self::Original => vec![job.processes[0].id().to_string()],
            Self::OneRank => job.printed("pid2"),
            Self::All => job.groups(),
        };
        send(signal, &targets);
    }
}

pub fn trials() -> Vec<Trial> {
    use {Mode::*, Target::*};
    let mut trials = Vec::new();
    for (mode, target, signal) in [
        (Launched, Original, "TERM"),
        (Launched, OneRank, "TERM"),
        (Launched, All, "INT"),
        (LaunchedOnC10d, Original, "INT"),
        (LaunchedOnC10d, All, "TERM"),
        (Joined, All, "TERM"),
        (TwoHosts, OneRank, "INT"),
    ] {
        trials.push(trial_in(mode, format!("a_signal_stops_all_ranks_at_one_step::{mode:?}::{target:?}"), move || {
            let job = running(mode, "stopping", &[]);
            target.send(signal, &job);
            stops(job);
        }));
    }
    for (mode, first, second) in [
        (Launched, All, All),
        (Launched, Original, OneRank),
        (LaunchedOnC10d, OneRank, Original),
        (FourHosts, All, OneRank),
    ] {
        let name = format!("a_second_signal_stops_the_job_at_once::{mode:?}::{first:?}::{second:?}");
        let test = move || second_signal(running(mode, "stopping for ever", &[]), first, second);
        trials.push(trial_in(mode, name, test));
    }
    for (name, more) in [("launch", &[][..]), ("simulate", &[SIMULATED])] {
        trials.push(trial(format!("a_program_that_never_asks_to_stop_dies::{name}"), move || {
            let mut job = running(Launched, "stopping unasked", more);
            Original.send("TERM", &job);
            assert_eq!(job.wait(0).status.signal(), Some(libc::SIGTERM));
        }));
        trials.push(trial(format!("a_signal_after_the_last_question_stops_the_next_job::{name}"), move || {
            let job = Job::start(Launched, "stopping in the next job", more);
            assert_eq!(job.succeeds().printed("stopped"), ["0"; RANKS]);
        }));
        trials.push(trial(
            format!("a_request_to_stop_outlives_the_job_and_its_catching_does_not::{name}"),
            move || {
                let mut job = running(Launched, "stopping, and another job", more);
                Original.send("TERM", &job);
                job.await_printed("after", 1);
                Original.send("INT", &job);
                assert_eq!(job.wait(0).status.signal(), Some(libc::SIGINT));
            },
        ));
    }
    macro_rules! add {
        ($($test:ident),*) => { trials.extend([$(trial(stringify!($test), $test)),*]) };
    }
    add!(
        a_second_signal_stops_simulated_ranks_at_once,
        a_request_to_stop_that_is_passed_on_again_counts_once,
        hosts_may_be_asked_to_stop_at_different_times,
        an_ignored_ctrl_c_stops_nothing
    );
    trials
}

fn running(mode: Mode, scenario: &str, more: &[(&'static str, &str)]) -> Job {
    let job = Job::start(mode, scenario, more);
    job.await_printed("pid", RANKS);
    job
}

fn stops(job: Job) {
    let steps = job.succeeds().printed("stopped");
    assert_eq!(steps, vec![steps[0].clone(); RANKS]);
}

fn second_signal(mut job: Job, first: Target, second: Target) {
    first.send("TERM", &job);
    job.await_printed("stopped", RANKS);
    thread::sleep(LATER);
    let ranks = job.printed("pid");
    assert!(ranks.iter().all(|pid| is_running(pid)));
    second.send("INT", &job);
    for process in 0..job.processes.len() {
        let ending = job.wait(process);
        let is_told = ending.status.code() == Some(1) && ending.stderr.contains("error: rank 2 was");
        assert!(ending.status.signal() == Some(libc::SIGINT) || is_told, "{}: {}", ending.status, ending.stderr);
    }
    eventually("the ranks to end", || ranks.iter().all(|pid| !is_running(pid)).then_some(()));
}

fn a_second_signal_stops_simulated_ranks_at_once() {
    second_signal(running(Mode::Launched, "stopping for ever", &[SIMULATED]), Target::All, Target::All);
}

fn a_request_to_stop_that_is_passed_on_again_counts_once() {
    let job = running(Mode::Launched, "stopping slowly", &[]);
    // The kernel would merge two signals of one number that are pending together.
    let group = -(job.processes[0].id() as i32);
    for signal in [libc::SIGTERM, libc::SIGINT] {
        #[allow(unsafe_code)]
        // SAFETY: the call takes no pointers.
        let sent = unsafe { libc::kill(group, signal) };
        assert_eq!(sent, 0);
        thread::sleep(Duration::from_millis(100));
    }
    stops(job);
}

fn hosts_may_be_asked_to_stop_at_different_times() {
    let mut job = running(Mode::TwoHosts, "stopping for ever", &[]);
    send("TERM", &job.groups()[..2]);
    job.await_printed("stopped", RANKS);
    thread::sleep(LATER);
    send("TERM", &job.groups()[2..]);
    thread::sleep(LATER);
    assert!(job.processes.iter_mut().all(|process| process.try_wait().unwrap().is_none()));
}

fn an_ignored_ctrl_c_stops_nothing() {
    let job = running(Mode::Launched, "stopping with Ctrl-C ignored", &[]);
    for pid in job.printed("pid").into_iter().chain([job.processes[0].id().to_string()]) {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:")).unwrap();
        assert_eq!(u64::from_str_radix(ignored.trim(), 16).unwrap() >> (libc::SIGINT - 1) & 1, 1);
    }
    Target::All.send("TERM", &job);
    stops(job);
}
