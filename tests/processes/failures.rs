//! However a rank fails, the job ends and names it.

use std::fs;

use libtest_mimic::Trial;

use crate::job::{Job, Mode, eventually, is_running, send};
use crate::scenarios::RANKS;
use crate::trial_in;

const SHORT_TIMEOUT: (&str, &str) = ("TCH_DTENSOR_TIMEOUT", "4");

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for mode in Mode::ALL {
        let launched = matches!(mode, Mode::Launched | Mode::LaunchedOnC10d);
        let mut add =
            |name: &str, scenario, variables: &[(&'static str, &'static str)], silent, parts: &[&'static str]| {
                let (variables, parts) = (variables.to_vec(), parts.to_vec());
                trials.push(trial_in(mode, format!("{name}::{mode:?}"), move || {
                    let job = Job::start(mode, scenario, &variables).fails(silent, &parts);
                    if launched {
                        assert!(job.printed("pid").iter().all(|pid| !is_running(pid)), "a rank outlived rank 0");
                    }
                }));
            };
        let (exited, killed) = match mode {
            _ if launched => ("rank 2 exited early (exit status: 0)", "rank 2 was killed (signal: 9"),
            Mode::FourHosts => ("rank 2 was lost", "rank 2 was lost"),
            _ => ("rank 2 was killed or exited early", "rank 2 was killed or exited early"),
        };
        add("an_error_ends_the_job_with_its_causes", "error", &[], None, &["rank 2 failed: loading the data: No such"]);
        add("a_panic_ends_the_job_with_its_place", "panic", &[], None, &["rank 2 panicked at tests/", "a bug"]);
        add("a_fault_on_all_ranks_is_told_once", "all fail", &[], None, &["rank ", "the same fault"]);
        add(
            "ranks_that_compute_are_ended_too",
            "error while others compute",
            &[],
            None,
            &["rank 2 failed: out of data"],
        );
        add("a_rank_that_exits_is_named", "exit", &[], Some(2), &[exited]);
        add("a_killed_rank_is_named", "kill", &[], Some(2), &[killed]);
        add("a_rank_that_returns_early_is_named", "return", &[], None, &["rank 2 returned early", "all_reduce(Sum)"]);
        add("a_stalled_rank_is_named", "stall", &[SHORT_TIMEOUT], None, &["rank 2 stalled", "4s in all_reduce(Sum)"]);
        // Rank 0 of a launched job is the program itself, and takes the others along.
        if !launched {
            add("a_killed_rank_0_is_named", "kill", &[("VICTIM", "0")], Some(0), &["rank 0 was"]);
            add("a_frozen_rank_0_is_named", "freeze", &[SHORT_TIMEOUT, ("VICTIM", "0")], Some(0), &["error: rank 0 "]);
        } else {
            add("a_stalled_rank_0_is_named", "stall", &[SHORT_TIMEOUT, ("VICTIM", "0")], None, &["rank 0 stalled"]);
        }

        let usual = "all_reduce(Sum) of Float[4]";
        add("another_size_shows_both_sides", "size", &[], None, &["rank 2 entered all_reduce(Sum) of Float[5]", usual]);
        add("another_dtype_shows_both_sides", "dtype", &[], None, &["rank 2 entered all_reduce(Sum) of Int[4]", usual]);
        add("another_operator_shows_both_sides", "operator", &[], None, &["rank 2 entered all_reduce(Max)", usual]);
        // On c10d, the ranks of different groups never meet, so it takes the timeout to notice.
        add(
            "another_collective_shows_both_sides",
            "collective",
            &[SHORT_TIMEOUT],
            None,
            &["rank 2 entered barrier", usual],
        );
    }
    for (name, signal, group) in [("ctrl_c", "INT", "-"), ("killing_rank_0", "KILL", "")] {
        for mode in [Mode::Launched, Mode::LaunchedOnC10d] {
            trials.push(trial_in(mode, format!("{name}_leaves_nothing::{mode:?}"), move || {
                leaves_nothing(mode, signal, group)
            }));
        }
    }
    trials
}

fn leaves_nothing(mode: Mode, signal: &str, group: &str) {
    let mut job = Job::start(mode, "stall", &[]);
    let ranks = job.await_printed("pid", RANKS);
    for pid in &ranks {
        // Memory that has no name cannot be left behind.
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        let shared: Vec<_> = maps.lines().filter(|line| line.contains(" rw-s ")).collect();
        assert!(!shared.is_empty() && shared.iter().all(|line| line.contains("/memfd:")), "{shared:?}");
    }
    send(signal, &[format!("{group}{}", job.processes[0].id())]);
    assert!(!job.wait(0).status.success());
    eventually("the ranks to end", || ranks.iter().all(|pid| !is_running(pid)).then_some(()));
}
