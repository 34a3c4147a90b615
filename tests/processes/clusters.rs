//! Jobs under schedulers: their variables, their restarts, and what they do to a running job.

use std::ffi::c_char;
use std::io::{ErrorKind, Read};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use libtest_mimic::Trial;

use crate::job::{Job, Mode, TERMINAL, Variables, environments, eventually, is_running, send, variables};
use crate::scenarios::{RANKS, sleep_for_ever};
use crate::trial;

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for mode in [Mode::Launched, Mode::TwoHosts] {
        trials.push(trial(format!("a_job_outlasts_being_suspended::{mode:?}"), move || outlasts_being_suspended(mode)));
        trials.push(trial(format!("running_out_of_memory_is_one_line::{mode:?}"), move || {
            Job::start(mode, "out of memory", &[]).fails(None, &["rank 2 panicked", "allocate"]);
            Job::start(mode, "out of memory, as an error", &[]).fails(None, &["rank 2 failed", "allocate"]);
        }));
    }
    macro_rules! add {
        ($($test:ident),*) => { trials.extend([$(trial(stringify!($test), $test)),*]) };
    }
    add!(
        the_tasks_of_srun_or_mpirun_are_one_job,
        kubeflows_pods_start_their_ranks_and_are_one_job,
        a_pod_fails_with_any_of_its_ranks,
        one_of_several_processes_never_trains_alone,
        the_innermost_starter_counts,
        a_process_that_a_scheduler_starts_alone_starts_its_ranks,
        what_a_starter_does_not_say_is_asked_for,
        no_other_process_reaches_the_store_once_the_ranks_have_joined,
        a_rank_outlasts_a_tunnel_that_hangs_up_until_rank_0_listens,
        ranks_meet_again_in_a_store_that_outlives_them
    );
    trials
}

fn free_port() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string()
}

fn srun(rank: usize) -> Variables {
    let (job, rank) = (std::process::id().to_string(), rank.to_string());
    let step = [("SLURM_JOB_ID", &*job), ("SLURM_STEP_ID", "0"), ("SLURM_STEP_NUM_TASKS", "4"), ("SLURM_NTASKS", "8")];
    let place = [("SLURM_PROCID", &*rank), ("SLURM_LOCALID", &rank), ("SLURM_STEP_NODELIST", "127.0.0.[1-2]")];
    variables(&[&step[..], &place].concat())
}

fn open_mpi(rank: usize) -> Variables {
    let (job, rank) = (format!("job-{}", std::process::id()), rank.to_string());
    let sizes = [("OMPI_COMM_WORLD_SIZE", "4"), ("OMPI_COMM_WORLD_LOCAL_SIZE", "4"), ("PMIX_NAMESPACE", &job)];
    variables(&[&sizes[..], &[("OMPI_COMM_WORLD_RANK", &rank), ("OMPI_COMM_WORLD_LOCAL_RANK", &rank)]].concat())
}

fn mpich(rank: usize) -> Variables {
    variables(&[("PMI_RANK", &rank.to_string()), ("PMI_SIZE", "4"), ("MPI_LOCALNRANKS", "4")])
}

/// Four separate jobs would print sixteen lines.
fn is_one_job(environments: Vec<Variables>, more: &[(&'static str, &str)]) {
    let mut ranks = Job::start_each(environments, "works", more).succeeds().printed("rank");
    ranks.sort();
    assert_eq!(ranks, ["0", "1", "2", "3"]);
}

fn the_tasks_of_srun_or_mpirun_are_one_job() {
    // Through a wrapper, from an interactive shell.
    is_one_job((0..RANKS).map(srun).collect(), &[("SLURM_PTY_PORT", "4000"), ("SLURM_TASK_PID", "1")]);
    is_one_job((0..RANKS).map(open_mpi).collect(), &[]);
    is_one_job((0..RANKS).map(mpich).collect(), &[("MASTER_PORT", &free_port())]);
    // As batch scripts for PyTorch set them.
    let meeting = [("MASTER_ADDR", "localhost"), ("MASTER_PORT", &free_port()), ("WORLD_SIZE", "4")];
    is_one_job((0..RANKS).map(srun).collect(), &meeting);
}

/// The variables that Kubeflow's Trainer gives each of so many pods.
fn trainer(pods: usize, processes: &str) -> Vec<Variables> {
    let (count, port) = (pods.to_string(), free_port());
    let meeting = [("PET_MASTER_ADDR", "127.0.0.1"), ("PET_MASTER_PORT", &port)];
    let of_pod = |pod: usize| {
        let place = [("PET_NNODES", &*count), ("PET_NPROC_PER_NODE", processes), ("PET_NODE_RANK", &pod.to_string())];
        variables(&[&meeting[..], &place].concat())
    };
    (0..pods).map(of_pod).collect()
}

fn kubeflows_pods_start_their_ranks_and_are_one_job() {
    for (pods, processes) in [(4, "auto"), (2, "2"), (1, "4"), (1, "auto")] {
        is_one_job(trainer(pods, processes), &[]);
    }
    // PyTorchJob also sets RANK to the pod's number, and WORLD_SIZE to the number of all processes.
    let with_rank = |(pod, own): (usize, Variables)| [own, vec![("RANK", pod.to_string())]].concat();
    let more = [("WORLD_SIZE", "4"), ("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &free_port())];
    is_one_job(trainer(2, "2").into_iter().enumerate().map(with_rank).collect(), &more);
    // torchrun's processes inherit the pod's variables.
    is_one_job(environments(Mode::Joined), &[("PET_NNODES", "1"), ("PET_NPROC_PER_NODE", "4"), ("LOCAL_RANK", "0")]);
}

fn a_pod_fails_with_any_of_its_ranks() {
    for (scenario, cause) in [("error", "rank 3 failed: loading the data"), ("kill", "rank 3 was killed")] {
        let mut job = Job::start_each(trainer(2, "2"), scenario, &[("VICTIM", "3")]);
        for pod in 0..2 {
            let ending = job.wait(pod);
            assert!(ending.status.code() == Some(1) && ending.stderr.contains(cause), "{}", ending.stderr);
        }
        eventually("the pods' ranks to end", || job.printed("pid").iter().all(|pid| !is_running(pid)).then_some(()));
    }
}

fn one_of_several_processes_never_trains_alone() {
    let pod = || trainer(2, "2").remove(0);
    for (environment, more, message) in [
        (pod(), ("PET_NNODES", "1:4"), "torchrun --no-python"),
        (pod(), ("PET_NODE_RANK", ""), "but PET_NODE_RANK is not"),
        (pod(), ("WORLD_SIZE", "3"), "WORLD_SIZE is 3"),
        (Vec::new(), ("PMI_SIZE", "8"), "PMI_SIZE is 8, so this process is one of several"),
        (Vec::new(), ("FLUX_JOB_SIZE", "2"), "TCH_DTENSOR_JOIN=0"),
    ] {
        Job::start_each(vec![environment], "works", &[more]).fails(None, &[message]);
    }
    is_one_job(vec![pod()], &[("FLUX_JOB_SIZE", "2"), ("TCH_DTENSOR_JOIN", "0")]);
}

fn the_innermost_starter_counts() {
    let under_srun = |inner: Variables| [srun(1), inner].concat();
    is_one_job(environments(Mode::TwoHosts).into_iter().map(under_srun).collect(), &[]);
    is_one_job((0..RANKS).map(open_mpi).map(under_srun).collect(), &[("MASTER_PORT", &free_port())]);
}

fn a_process_that_a_scheduler_starts_alone_starts_its_ranks() {
    let in_a_batch_script = [("SLURM_STEP_NUM_TASKS", "")];
    let in_a_shell = [("SLURM_PTY_PORT", "4000"), ("SLURM_TASK_PID", "1"), TERMINAL];
    let under_mpirun =
        [("OMPI_COMM_WORLD_RANK", "0"), ("OMPI_COMM_WORLD_SIZE", "1"), ("OMPI_COMM_WORLD_LOCAL_SIZE", "1")];
    for alone in [
        &in_a_batch_script[..],
        &[("SLURM_STEP_NUM_TASKS", "1")],
        &in_a_shell,
        &under_mpirun,
        &[("TCH_DTENSOR_JOIN", "0")],
    ] {
        is_one_job(vec![srun(0)], alone);
    }
    Job::start_each(vec![srun(0)], "counts its ranks", &in_a_shell).succeeds();
    // As scripts for PyTorch say that there is no job.
    is_one_job(vec![Vec::new()], &[("LOCAL_RANK", "-1")]);
}

fn what_a_starter_does_not_say_is_asked_for() {
    for (task, more, message) in [
        (open_mpi(1), ("OMPI_COMM_WORLD_LOCAL_SIZE", "2"), "set MASTER_ADDR"),
        (mpich(1), ("MASTER_ADDR", "localhost"), "set MASTER_PORT"),
        (srun(1), ("WORLD_SIZE", "8"), "WORLD_SIZE is 8, but srun started 4"),
        (srun(1), ("SLURM_PROCID", "first"), "SLURM_PROCID is \"first\""),
    ] {
        Job::start_each(vec![task], "works", &[more]).fails(None, &[message]);
    }
    let port = free_port();
    let alone = [("MASTER_PORT", &*port), ("TCH_DTENSOR_TIMEOUT", "1")];
    Job::start_each(vec![srun(0)], "works", &alone).fails(None, &["rank 1 did not join", "TCH_DTENSOR_JOIN=0"]);
}

/// Serves c10d's store on `MASTER_PORT`, as torchrun's agent does.
#[allow(unsafe_code)]
pub fn serve_as_agent() -> ! {
    unsafe extern "C" {
        fn dtensor_tcp_store(
            host: *const c_char,
            port: u16,
            serve: bool,
            a: i64,
            b: i64,
            out: &mut usize,
        ) -> *mut c_char;
    }
    let port = std::env::var("MASTER_PORT").unwrap().parse().unwrap();
    // SAFETY: this is how the crate's shim defines the function.
    let error = unsafe { dtensor_tcp_store(c"127.0.0.1".as_ptr(), port, true, 60_000, 60_000, &mut 0) };
    assert!(error.is_null());
    println!("pid={}", std::process::id());
    sleep_for_ever()
}

fn no_other_process_reaches_the_store_once_the_ranks_have_joined() {
    let ranks = environments(Mode::TwoHosts);
    let address = store_address(&ranks);
    let first = Job::start_each(ranks[..1].to_vec(), "late", &[]);
    let mut early = eventually("the store to listen", || TcpStream::connect(&address).ok());
    let others = Job::start_each(ranks[1..].to_vec(), "late", &[]);
    first.await_printed("pid", 1);
    assert_eq!(TcpStream::connect(&address).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    early.set_nonblocking(true).unwrap();
    assert_eq!(early.read(&mut [0]).unwrap(), 0, "it has been hung up on");
    others.succeeds();
    first.succeeds();
}

fn a_rank_outlasts_a_tunnel_that_hangs_up_until_rank_0_listens() {
    let ranks = environments(Mode::Joined);
    let tunnel = TcpListener::bind(store_address(&ranks)).unwrap();
    let others = Job::start_each(ranks[1..].to_vec(), "works", &[]);
    tunnel.incoming().take(2 * RANKS).for_each(drop);
    drop(tunnel);
    Job::start_each(ranks[..1].to_vec(), "works", &[]).succeeds();
    others.succeeds();
}

fn store_address(ranks: &[Variables]) -> String {
    format!("127.0.0.1:{}", ranks[0].iter().find(|(name, _)| *name == "MASTER_PORT").unwrap().1)
}

fn ranks_meet_again_in_a_store_that_outlives_them() {
    let ranks = environments(Mode::TwoHosts);
    let agent = Job::start_each(ranks[..1].to_vec(), "agent", &[]);
    agent.await_printed("pid", 1);
    let attempt = |scenario, restarts: [usize; 2]| {
        let of_host = |(rank, own): (usize, &Variables)| {
            [own.clone(), vec![("TORCHELASTIC_RESTART_COUNT", restarts[rank / 2].to_string())]].concat()
        };
        let ranks = ranks.iter().enumerate().map(of_host).collect();
        Job::start_each(ranks, scenario, &[("TORCHELASTIC_USE_AGENT_STORE", "True")])
    };
    attempt("error", [0, 0]).fails(None, &["rank 2 failed"]);
    assert_eq!(attempt("works", [0, 1]).succeeds().printed("rank").len(), RANKS);
    assert_eq!(attempt("twice", [0, 1]).succeeds().stdout().lines().count(), RANKS);
    let three = [("TORCHELASTIC_USE_AGENT_STORE", "True"), ("TCH_DTENSOR_TIMEOUT", "4")];
    Job::start_each(ranks[..3].to_vec(), "works", &three).fails(None, &["rank 3 did not join"]);
}

fn outlasts_being_suspended(mode: Mode) {
    let job = Job::start(mode, "late", &[("TCH_DTENSOR_TIMEOUT", "4")]);
    job.await_printed("pid", RANKS);
    // By now the others wait for rank 2.
    thread::sleep(Duration::from_millis(400));
    send("STOP", &job.groups());
    thread::sleep(Duration::from_secs(5));
    send("CONT", &job.groups());
    job.succeeds();
}
