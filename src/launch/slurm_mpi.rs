//! Reads the environment variables that `srun` and `mpirun` set for the processes that they start.

use std::io::{self, IsTerminal};

use super::options::{number, text};
use crate::fingerprint::hash;
use crate::{Error, Result};

const LOOPBACK: &str = "127.0.0.1";
/// Variables by which other launchers say how many processes or hosts they have started.
const OTHER_SIZES: [&str; 9] = [
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "FLUX_JOB_SIZE",
    "JSM_NAMESPACE_SIZE",
    "SM_HOST_COUNT",
    "AWS_BATCH_JOB_NUM_NODES",
    "SKYPILOT_NUM_NODES",
    "LWS_GROUP_SIZE",
];

/// One of the processes that `srun` or `mpirun` has started together.
pub(super) struct Task {
    /// The program that started them, for messages.
    pub started_by: &'static str,
    pub rank: usize,
    pub size: usize,
    /// The host of rank 0, if the variables say which that is.
    pub address: Option<String>,
    /// A name that tells this job from others on the same hosts, if the variables give one.
    pub job: Option<String>,
}

impl Task {
    /// `None` if neither program has started this process.
    pub fn of_this_process() -> Result<Option<Self>> {
        // Check mpirun first. In a Slurm allocation it starts its daemons with srun, so its tasks inherit srun's
        // variables.
        match mpirun()? {
            Some(task) => Ok(Some(task)),
            None => srun(),
        }
    }

    /// A port for the store, derived from the job's name. It is below Linux's range of ephemeral ports.
    pub fn port(&self) -> Option<u16> {
        self.job.as_ref().map(|job| 20_000 + (hash(job) % 12_000) as u16)
    }
}

/// Fails if a launcher whose jobs this crate cannot join has started several processes, each of which would train alone.
pub(super) fn refuse_other_launchers() -> Result<()> {
    for name in OTHER_SIZES {
        if let Some(size) = number(name)?.filter(|&size| size > 1) {
            return Err(Error::Job(format!(
                "{name} is {size}, so this process is one of several; set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT to \
                 make them one job, or TCH_DTENSOR_JOIN=0 to have each start its own"
            )));
        }
    }
    Ok(())
}

fn mpirun() -> Result<Option<Task>> {
    // The variables of Open MPI and of MPICH for the rank, the world size and the local world size.
    const NAMES: [[&str; 3]; 2] = [
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"],
        ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"],
    ];
    for [rank, size, local_size] in NAMES {
        if let (Some(rank), Some(size), Some(local_size)) = (number(rank)?, number(size)?, number(local_size)?) {
            let address = (local_size == size).then(|| LOOPBACK.into());
            return Ok(Some(Task { started_by: "mpirun", rank, size, address, job: text("PMIX_NAMESPACE")? }));
        }
    }
    Ok(None)
}

fn srun() -> Result<Option<Task>> {
    // A batch script has SLURM_PROCID and SLURM_NTASKS too, though it runs once. Only srun's tasks are in a step.
    let (Some(rank), Some(size)) = (number("SLURM_PROCID")?, number("SLURM_STEP_NUM_TASKS")?) else { return Ok(None) };
    // `srun -n 8 --pty bash` gives the first task a terminal, and a program that the user starts there has no sibling
    // tasks. The tasks of another srun in that shell inherit `SLURM_PTY_PORT`, but not the terminal.
    let is_the_task = number("SLURM_TASK_PID")? == Some(std::process::id() as usize);
    let has_terminal = io::stdin().is_terminal() || io::stderr().is_terminal();
    let is_alone = rank == 0 && text("SLURM_PTY_PORT")?.is_some() && has_terminal && !is_the_task;
    let address = match number("SLURM_STEP_NUM_NODES")? {
        Some(1) => Some(LOOPBACK.into()),
        _ => text("SLURM_STEP_NODELIST")?.as_deref().map(first_host),
    };
    let job = text("SLURM_JOB_ID")?.zip(text("SLURM_STEP_ID")?).map(|(job, step)| format!("{job}.{step}"));
    Ok(Some(Task { started_by: "srun", rank, size: if is_alone { 1 } else { size }, address, job }))
}

/// `rack1-gpu07` for `rack[1-2]-gpu[07-09,12],cpu3`.
fn first_host(list: &str) -> String {
    match list.find(['[', ',']).map(|at| list.split_at(at)) {
        Some((start, rest)) if rest.starts_with('[') => {
            let (numbers, end) = rest[1..].split_once(']').unwrap_or((&rest[1..], ""));
            [start, numbers.split(['-', ',']).next().unwrap_or_default(), &first_host(end)].concat()
        }
        Some((host, _)) => host.into(),
        None => list.into(),
    }
}

#[test]
fn the_first_host_of_a_list_is_spelled_out() {
    for (list, first) in [
        ("node", "node"),
        ("a-1,b[2-3]", "a-1"),
        ("gpu[07-09,12]", "gpu07"),
        ("gpu[12,20-21],cpu3", "gpu12"),
        ("rack[1-2]-gpu[07-09,12].lab,cpu3", "rack1-gpu07.lab"),
    ] {
        assert_eq!(first_host(list), first);
    }
}
