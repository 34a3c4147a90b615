//! What `srun` and `mpirun` tell the processes that they start.

use std::io::{self, IsTerminal};

use super::options::{number, text, variable};
use crate::Result;
use crate::fingerprint::hash;

const LOOPBACK: &str = "127.0.0.1";

/// One of several processes that a program other than torchrun has started together.
pub(super) struct Task {
    /// The program that started them, for messages.
    pub starter: &'static str,
    pub rank: usize,
    pub size: usize,
    pub local_rank: Option<usize>,
    /// The host of rank 0, if the starter says which that is.
    pub address: Option<String>,
    /// Tells this job from others on the same hosts, if the starter names it.
    pub job: Option<String>,
}

impl Task {
    /// `None` for a process that was started alone or is to stay so, which then starts its own ranks.
    pub fn of_this_process() -> Result<Option<Self>> {
        if variable("TCH_DTENSOR_JOIN", "0 or 1", |text| text.parse::<u8>().ok().filter(|&it| it < 2))? == Some(0) {
            return Ok(None);
        }
        // In an allocation, mpirun starts its daemons with srun, and their tasks inherit the variables of that.
        let task = match mpirun()? {
            Some(task) => Some(task),
            None => srun()?,
        };
        Ok(task.filter(|task| task.size > 1))
    }

    /// Follows from the job's name, and lies below the ports that Linux gives to outgoing connections.
    pub fn port(&self) -> Option<u16> {
        self.job.as_ref().map(|job| 20_000 + (hash(job) % 12_000) as u16)
    }
}

fn mpirun() -> Result<Option<Task>> {
    // Those of Open MPI and of MPICH: the rank and the size, in the job and on this host.
    const NAMES: [[&str; 4]; 2] = [
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"],
        ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ];
    for [rank, size, local_rank, local_size] in NAMES {
        if let (Some(rank), Some(size), Some(local_size)) = (number(rank)?, number(size)?, number(local_size)?) {
            let (address, job) = ((local_size == size).then(|| LOOPBACK.into()), text("PMIX_NAMESPACE")?);
            let local_rank = number(local_rank)?;
            return Ok(Some(Task { starter: "mpirun", rank, size, local_rank, address, job }));
        }
    }
    Ok(None)
}

fn srun() -> Result<Option<Task>> {
    // A batch script has SLURM_PROCID and SLURM_NTASKS too, though it runs once. Only srun's tasks are in a step.
    let (Some(rank), Some(size)) = (number("SLURM_PROCID")?, number("SLURM_STEP_NUM_TASKS")?) else { return Ok(None) };
    // `srun -n 8 --pty bash` gives the first task a terminal, and what the user starts there has no other tasks. The tasks of
    // an srun in that shell inherit its variable, but not its terminal.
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
    Ok(Some(Task { starter: "srun", rank, size, local_rank, address, job }))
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
