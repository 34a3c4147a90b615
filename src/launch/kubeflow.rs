//! Joins a job of Kubeflow's Trainer or PyTorchJob, whose variables describe pods and not processes.
//!
//! They are meant for torchrun, which would start each pod's processes. A program that is the pod's command does that itself.

use std::sync::Once;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;

use super::children::this_program;
use super::options::{address_in, number, port_in, text, variable};
use super::os;
use crate::{Error, Result};

const WITH_TORCHRUN: &str = "make `torchrun --no-python PROGRAM` the pod's command";
/// How long this process has to report a failed job itself, once another process of its pod has ended with an error.
const GRACE: Duration = Duration::from_secs(5);

/// Each of these threads waits for one of the pod's other processes.
static SUPERVISORS: Mutex<Vec<JoinHandle<()>>> = Mutex::new(Vec::new());

/// A pod's place in its job.
pub(super) struct Pod {
    pub first_rank: usize,
    pub processes: usize,
    pub world_size: usize,
    pub address: String,
    pub port: u16,
}

impl Pod {
    /// The pod of which this is the first process. `None` outside a pod, and for a process that torchrun or that first one has started.
    pub fn of_this_process() -> Result<Option<Self>> {
        let (Some(pods), None) = (text("PET_NNODES")?, text("LOCAL_RANK")?) else { return Ok(None) };
        let Some(pods) = fixed_count(&pods) else {
            let problem = format!("PET_NNODES is {pods:?}, which is no fixed number of pods");
            return Err(Error::Job(format!("{problem}; {WITH_TORCHRUN}")));
        };
        let processes = processes_per_pod(pods)?;
        if pods * processes == 1 {
            return Ok(None);
        }
        let unset = |name| Error::Job(format!("PET_NNODES is set, but {name} is not; set it, or {WITH_TORCHRUN}"));
        let pod = number("PET_NODE_RANK")?.ok_or_else(|| unset("PET_NODE_RANK"))?;
        if pod >= pods {
            return Err(Error::Job(format!(
                "PET_NODE_RANK is {pod}, but must be less than PET_NNODES, which is {pods}"
            )));
        }
        let address = address_in("PET_MASTER_ADDR")?.or(address_in("MASTER_ADDR")?);
        let port = port_in("PET_MASTER_PORT")?.or(port_in("MASTER_PORT")?);
        Ok(Some(Self {
            first_rank: pod * processes,
            processes,
            world_size: pods * processes,
            address: address.ok_or_else(|| unset("PET_MASTER_ADDR"))?,
            port: port.ok_or_else(|| unset("PET_MASTER_PORT"))?,
        }))
    }

    /// Starts the pod's other processes, once. They end with this process, which waits for them and fails if one of them does.
    pub fn start_other_ranks(&self) {
        extern "C" fn wait_for_others(status: i32, _: *mut std::ffi::c_void) {
            if status == 0 {
                for supervisor in SUPERVISORS.lock().drain(..) {
                    let _ = supervisor.join();
                }
            }
        }
        static STARTED: Once = Once::new();
        STARTED.call_once(|| {
            for local_rank in 1..self.processes {
                let rank = self.first_rank + local_rank;
                let variables = [
                    ("RANK", rank.to_string()),
                    ("WORLD_SIZE", self.world_size.to_string()),
                    ("LOCAL_RANK", local_rank.to_string()),
                    ("LOCAL_WORLD_SIZE", self.processes.to_string()),
                    ("MASTER_ADDR", self.address.clone()),
                    ("MASTER_PORT", self.port.to_string()),
                ];
                SUPERVISORS.lock().push(thread::spawn(move || supervise(rank, &variables)));
            }
            os::at_exit(wait_for_others);
        });
    }
}

/// 2 for `2` or for the range `2:2`.
fn fixed_count(text: &str) -> Option<usize> {
    let (fewest, most) = text.split_once(':').unwrap_or((text, text));
    positive(fewest).filter(|_| fewest == most)
}

fn positive(text: &str) -> Option<usize> {
    text.parse::<u16>().ok().filter(|&count| count > 0).map(usize::from)
}

fn processes_per_pod(pods: usize) -> Result<usize> {
    // PyTorchJob sets this, and counts `auto` as one process.
    if let Some(size) = number("WORLD_SIZE")? {
        if size == 0 || size % pods != 0 {
            return Err(Error::Job(format!("WORLD_SIZE is {size}, which the {pods} pods of PET_NNODES cannot share")));
        }
        return Ok(size / pods);
    }
    let count = |text: &str| match text {
        "auto" | "gpu" => Some(tch::Cuda::device_count().max(1) as usize),
        "cpu" => Some(1),
        _ => positive(text),
    };
    Ok(variable("PET_NPROC_PER_NODE", "auto, gpu, cpu or a positive whole number", count)?.unwrap_or(1))
}

fn supervise(rank: usize, variables: &[(&str, String)]) {
    let status = this_program().and_then(|mut command| {
        os::die_with_parent(&mut command);
        command.envs(variables.iter().cloned()).status()
    });
    let error = match status {
        Ok(status) if status.success() => return,
        Ok(status) => Error::Rank { rank, cause: format!("ended with an error ({status})") },
        Err(error) => Error::did_not_start(rank, error),
    };
    thread::sleep(GRACE);
    eprintln!("error: {error}");
    os::exit_now(1)
}
