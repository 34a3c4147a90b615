//! Reads this process's place in a job that another program has started, like c10d's `env://` rendezvous.

use std::time::Duration;

use super::kubeflow::Pod;
use super::options::{address_in, number, port_in, variable};
use super::slurm_mpi::{Task, refuse_other_launchers};
use crate::{Error, Result};

pub(super) struct Rendezvous {
    pub rank: usize,
    pub size: usize,
    pub local_rank: Option<usize>,
    /// How many ranks run on this host, if `LOCAL_WORLD_SIZE` says so.
    pub local_size: Option<usize>,
    pub address: String,
    pub port: u16,
    /// The rank that serves the store, unless torchrun's agent does.
    pub server: Option<usize>,
    /// The job's name, which keeps its keys apart from those of another job on the same port.
    pub job: String,
    /// The program whose variables made these processes one job, unless that is torchrun or the user.
    pub started_by: Option<&'static str>,
    /// The pod whose other processes this one must start.
    pub pod: Option<Pod>,
}

impl Rendezvous {
    /// torchrun's variables take precedence, since srun may have started torchrun. A [`Task`] supplies those that are
    /// not set.
    pub fn of_this_process() -> Result<Option<Self>> {
        let may_join = variable("TCH_DTENSOR_JOIN", "0 or 1", |text| text.parse::<u8>().ok().filter(|&it| it < 2))?;
        let may_join = may_join != Some(0);
        if may_join && let Some(pod) = Pod::of_this_process()? {
            return Ok(Some(Self::first_of(pod)));
        }
        let mut rank = number("RANK")?;
        let positive = |text: &str| text.parse::<i32>().ok().filter(|&n| n > 0).map(|n| n as usize);
        let mut size = variable("WORLD_SIZE", "a positive whole number", positive)?;
        let (mut address, mut port) = (address_in("MASTER_ADDR")?, port_in("MASTER_PORT")?);
        let (mut job, mut started_by) = (String::new(), None);
        let is_complete = rank.is_some() && size.is_some() && address.is_some() && port.is_some();
        let task = if may_join && !is_complete { Task::of_this_process()? } else { None };
        if may_join && !is_complete && task.is_none() {
            refuse_other_launchers()?;
        }
        if let Some(task) = task.filter(|task| task.size > 1) {
            let Task { started_by: program, size: tasks, .. } = task;
            if let Some(size) = size.filter(|&size| size != tasks) {
                let remedy = "start one for each rank, or unset it";
                return Err(Error::Job(format!(
                    "WORLD_SIZE is {size}, but {program} started {tasks} processes; {remedy}"
                )));
            }
            let unknown = |what, name| {
                Error::Job(format!(
                    "{program} started {tasks} processes, and does not say {what}; set {name} for all of them"
                ))
            };
            port = Some(port.or(task.port()).ok_or_else(|| unknown("which job they are", "MASTER_PORT"))?);
            address = Some(address.or(task.address).ok_or_else(|| unknown("which host has rank 0", "MASTER_ADDR"))?);
            (rank, size) = (rank.or(Some(task.rank)), Some(tasks));
            (job, started_by) = (task.job.unwrap_or_default(), Some(program));
        }
        let given = [rank.is_some(), size.is_some(), address.is_some(), port.is_some()];
        let (Some(rank), Some(size), Some(address), Some(port)) = (rank, size, address, port) else {
            let [set, missing] = [true, false].map(|wanted| {
                let names = ["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"].into_iter().zip(given);
                names.filter_map(|(name, given)| (given == wanted).then_some(name)).collect::<Vec<_>>().join(", ")
            });
            let problem = format!("{missing} must be set to join a job; to start one on this machine, unset {set}");
            return if set.is_empty() { Ok(None) } else { Err(Error::Job(problem)) };
        };
        if rank >= size {
            return Err(Error::Job(format!("RANK is {rank}, but must be less than WORLD_SIZE, which is {size}")));
        }
        let agent = variable("TORCHELASTIC_USE_AGENT_STORE", "True or False", |text| Some(text == "True"))?;
        let local_rank = number("LOCAL_RANK")?;
        let server = (agent != Some(true)).then_some(0);
        let local_size = number("LOCAL_WORLD_SIZE")?;
        Ok(Some(Self { rank, size, local_rank, local_size, address, port, server, job, started_by, pod: None }))
    }

    fn first_of(pod: Pod) -> Self {
        Self {
            rank: pod.first_rank,
            size: pod.world_size,
            local_rank: Some(0),
            local_size: Some(pod.processes),
            address: pod.address.clone(),
            port: pod.port,
            server: Some(0),
            job: String::new(),
            started_by: None,
            pod: Some(pod),
        }
    }

    /// The error for a rank that has not joined. Tasks that were meant to run separate programs get this error too, so
    /// it says how to keep them separate.
    pub fn missing(&self, rank: usize, limit: Duration) -> Error {
        let remedy = "with TCH_DTENSOR_JOIN=0 each starts its own";
        let hint = |started_by| format!("{started_by} started {} processes as one job, and {remedy}", self.size);
        Error::did_not_join(rank, limit, self.started_by.map(hint))
    }
}
