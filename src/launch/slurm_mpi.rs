//! Reads the environment variables that `srun` and `mpirun` set for the processes that they start.

use std::io::{self, IsTerminal};

use super::options::{number, text, variable};
use crate::Result;
use crate::fingerprint::hash;

const LOOPBACK: &str = "127.0.0.1";

/// One of several processes that a program other than torchrun has started together.
pub(super) struct Task {
    /// The program that started them, for messages.
    pub started_by: &'static str,
    pub rank: usize,
    pub size: usize,
    pub local_rank: Option<usize>,
    /// The host of rank 0, if the variables say which that is.
    pub address: Option<String>,
    /// A name that tells this job from others on the same hosts, if the variables give one.
    pub job: Option<String>,
}

impl Task {
    /// `None` if this process was started alone, or with `TCH_DTENSOR_JOIN=0`. Such a process starts its own ranks.
    pub fn of_this_process() -> Result<Option<Self>> {
        if variable("TCH_DTENSOR_JOIN", "0 or 1", |text| text.parse::<u8>().ok().filter(|&it| it < 2))? == Some(0) {
            return Ok(None);
        }
        // Check mpirun first. In a Slurm allocation it starts its daemons with srun, so its tasks inherit srun's
        // variables.
        let task = match mpirun()? {
            Some(task) => Some(task),
            None => srun()?,
        };
        Ok(task.filter(|task| task.size > 1))
    }

    /// A port for the store, derived from the job's name. It is below Linux's range of ephemeral ports.
    pub fn port(&self) -> Option<u16> {
        self.job.as_ref().map(|job| 20_000 + (hash(job) % 12_000) as u16)
    }
}

fn mpirun() -> Result<Option<Task>> {
    // The variables of Open MPI and of MPICH for the rank, the world size, the local rank and the local world size.
    const NAMES: [[&str; 4]; 2] = [
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"],
        ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ];
    for [rank, size, local_rank, local_size] in NAMES {
        if let (Some(rank), Some(size), Some(local_size)) = (number(rank)?, number(size)?, number(local_size)?) {
            let address = (local_size == size).then(|| LOOPBACK.into());
            let job = text("PMIX_NAMESPACE")?;
            let local_rank = number(local_rank)?;
            return Ok(Some(Task { started_by: "mpirun", rank, size, local_rank, address, job }));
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
    if rank == 0 && text("SLURM_PTY_PORT")?.is_some() && has_terminal && !is_the_task {
        return Ok(None);
    }
    let address = match number("SLURM_STEP_NUM_NODES")? {
        Some(1) => Some(LOOPBACK.into()),
        _ => text("SLURM_STEP_NODELIST")?.as_deref().map(first_host),
    };
    let mut local_rank = number("SLURM_LOCALID")?;
    // With --gpus-per-task a task sees only its own GPUs.
    if text("SLURM_GPUS_PER_TASK")?.is_some() {
        local_rank = local_rank.map(|local_rank| local_rank % tch::Cuda::device_count().max(1) as usize);
    }
    let job = text("SLURM_JOB_ID")?.zip(text("SLURM_STEP_ID")?).map(|(job, step)| format!("{job}.{step}"));
    Ok(Some(Task { started_by: "srun", rank, size, local_rank, address, job }))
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
