//! How jobs start, and what a wrong start is told.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use libtest_mimic::Trial;

use crate::job::{Job, Mode, environments, eventually, variables};
use crate::scenarios::RANKS;
use crate::trial;

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for mode in Mode::ALL {
        trials.push(trial(format!("ranks_share_a_seed_and_choose_a_back_end_by_axis::{mode:?}"), move || works(mode)));
    }
    for mode in [Mode::Launched, Mode::TwoHosts] {
        trials.push(trial(format!("a_program_may_launch_again_even_after_a_failure::{mode:?}"), move || {
            let job = Job::start(mode, "twice", &[]).succeeds();
            assert_eq!(job.stdout().lines().filter(|line| line.ends_with("failed: no luck")).count(), RANKS);
        }));
    }
    macro_rules! add {
        ($($test:ident),*) => { trials.extend([$(trial(stringify!($test), $test)),*]) };
    }
    add!(
        a_rank_may_outlast_the_others_by_more_than_the_timeout,
        a_lost_rank_is_named_though_a_finished_one_is_lost_too,
        threads_of_one_name_launch_their_own_jobs_in_turn,
        a_program_whose_file_is_gone_still_launches,
        all_ranks_hear_that_one_lacks_its_gpu,
        only_the_owner_can_open_the_shared_memory,
        misuse_of_launch_is_explained,
        a_missing_or_malformed_variable_is_named,
        cuda_without_a_gpu_is_an_error,
        a_rank_that_never_joins_is_named,
        ranks_with_different_options_are_refused,
        a_rank_given_twice_is_refused,
        a_store_that_cannot_be_served_or_reached_is_named
    );
    trials
}

fn works(mode: Mode) {
    let job = Job::start(mode, "works", &[]).succeeds();
    let mut ranks = job.printed("rank");
    ranks.sort();
    assert_eq!(ranks, ["0", "1", "2", "3"]);
    assert_eq!(job.printed("drew"), vec![job.printed("drew")[0].clone(); RANKS]);
    let on_c10d = match mode {
        Mode::Launched | Mode::Joined => "",
        Mode::TwoHosts => "dp",
        Mode::LaunchedOnC10d | Mode::FourHosts => "tp,dp",
    };
    // The store's server also gains a socket whenever another rank connects.
    assert!(job.printed("c10d").iter().filter(|&axes| axes == on_c10d).count() >= RANKS - 1, "{}", job.stdout());
    if mode == Mode::Launched {
        assert_eq!(job.printed("sockets"), ["0"; RANKS]);
        let share = (std::thread::available_parallelism().unwrap().get() / RANKS).max(1);
        assert!(job.printed("threads").iter().all(|threads| threads.parse::<usize>().unwrap() <= share));
    }
}

fn a_program_whose_file_is_gone_still_launches() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let program = folder.path().join("program");
    fs::hard_link(std::env::current_exe().unwrap(), &program).unwrap();
    let output = std::process::Command::new(&program).env("SCENARIO", "removed").output().unwrap();
    assert!(output.status.success() && !program.exists(), "{output:?}");
}

fn a_rank_may_outlast_the_others_by_more_than_the_timeout() {
    Job::start(Mode::TwoHosts, "slow", &[("TCH_DTENSOR_TIMEOUT", "4")]).succeeds();
}

fn a_lost_rank_is_named_though_a_finished_one_is_lost_too() {
    let mut job = Job::start(Mode::FourHosts, "a finished rank and a busy one die", &[("TCH_DTENSOR_TIMEOUT", "6")]);
    for rank in [0, 1] {
        let stderr = job.wait(rank).stderr;
        assert!(stderr.contains("rank 3 was lost before it finished"), "{stderr}");
    }
}

fn threads_of_one_name_launch_their_own_jobs_in_turn() {
    assert_eq!(Job::start(Mode::Launched, "threads", &[]).succeeds().printed("job"), ["first", "second"]);
}

fn all_ranks_hear_that_one_lacks_its_gpu() {
    let mut two = environments(Mode::Joined)[..2].to_vec();
    two[1].extend(variables(&[("TCH_DTENSOR_DEVICE", "cuda"), ("CUDA_VISIBLE_DEVICES", "")]));
    Job::start_each(two, "works", &[("WORLD_SIZE", "2")]).fails(None, &["rank 1 did not start", "CUDA was asked for"]);
}

fn only_the_owner_can_open_the_shared_memory() {
    let job = Job::start(Mode::Launched, "stall", &[]);
    eventually("a rank to start", || job.printed("pid").pop());
    let files = fs::read_dir(format!("/proc/{}/fd", job.processes[0].id())).unwrap().map(|file| file.unwrap().path());
    let shared = files.filter(|path| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().starts_with("/memfd:")));
    let modes: Vec<u32> = shared.map(|path| fs::metadata(path).unwrap().permissions().mode() & 0o777).collect();
    assert_eq!(modes, [0o600; 2]);
}

fn misuse_of_launch_is_explained() {
    Job::start(Mode::Launched, "none", &[]).fails(None, &["from 1 to 1024 ranks, not 0"]);
    Job::start(Mode::Launched, "nest", &[]).fails(None, &["a rank cannot launch a job of its own"]);
    Job::start(Mode::Launched, "diverges", &[]).fails(None, &["before its copy of the program reached `launch`"]);
}

fn a_missing_or_malformed_variable_is_named() {
    for (variable, message) in [
        (("MASTER_PORT", ""), "MASTER_PORT must be set"),
        (("MASTER_ADDR", ""), "MASTER_ADDR must be set"),
        (("RANK", "first"), "RANK is \"first\", but must be a whole number"),
        (("RANK", "4"), "RANK is 4, but must be less than WORLD_SIZE"),
        (("WORLD_SIZE", "0"), "WORLD_SIZE is \"0\""),
        (("MASTER_PORT", "70000"), "MASTER_PORT is \"70000\""),
        (("LOCAL_RANK", "-1"), "LOCAL_RANK is \"-1\""),
        (("TCH_DTENSOR_TIMEOUT", "1m"), "TCH_DTENSOR_TIMEOUT is \"1m\", but must be a positive number of seconds"),
        (("TCH_DTENSOR_DEVICE", "gpu"), "TCH_DTENSOR_DEVICE is \"gpu\", but must be cpu or cuda"),
    ] {
        Job::start_each(environments(Mode::Joined)[..1].to_vec(), "works", &[variable]).fails(None, &[message]);
    }
}

fn cuda_without_a_gpu_is_an_error() {
    let job = Job::start(Mode::Launched, "works", &[("TCH_DTENSOR_DEVICE", "cuda"), ("CUDA_VISIBLE_DEVICES", "")]);
    assert_eq!(job.fails(None, &["CUDA was asked for"]).stdout(), "");
}

fn a_rank_that_never_joins_is_named() {
    let three = environments(Mode::Joined)[..3].to_vec();
    Job::start_each(three, "works", &[("TCH_DTENSOR_TIMEOUT", "4")]).fails(None, &["rank 3 did not join the job"]);
}

fn ranks_with_different_options_are_refused() {
    let mut two = environments(Mode::Joined)[..2].to_vec();
    two[1].extend(variables(&[("TCH_DTENSOR_CHECK", "1")]));
    Job::start_each(two, "works", &[("WORLD_SIZE", "2")]).fails(None, &["check true", "check false"]);
}

fn a_rank_given_twice_is_refused() {
    let all = environments(Mode::Joined);
    Job::start_each([0, 1, 1].map(|rank| all[rank].clone()).into(), "works", &[]).fails(None, &["with RANK=1"]);
}

fn a_store_that_cannot_be_served_or_reached_is_named() {
    let all = environments(Mode::Joined);
    let alone = Job::start_each(vec![all[1].clone()], "works", &[("TCH_DTENSOR_TIMEOUT", "0.5")]);
    alone.fails(None, &["no store answered at MASTER_ADDR 127.0.0.1"]);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    Job::start_each(vec![all[0].clone()], "works", &[("MASTER_PORT", &port)]).fails(None, &["cannot serve", &port]);
}
