//! Runs a rank that uses c10d, beside a watchdog thread that checks the other ranks for failures.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::thread;

use super::os;
use super::rank::{self, GRACE, Scope};
use crate::comm::{Communicator, Endpoint, Monitor, Network, TICK};
use crate::ffi::c10d::Transport;
use crate::{Error, Result, World, dispatch};

/// The ranks on this machine and their process ids.
pub(super) type LocalRanks = Vec<(usize, u32)>;

/// Runs `f` as this process's rank, with c10d added to its communicator. Then waits for the other ranks, and closes
/// this rank's groups.
///
/// `local_ranks` is given in a joined job, where no parent supervises this machine's processes. The watchdog then
/// checks that they are alive, and ends its own process if `f` is still running [`GRACE`] after the job has failed.
pub(super) fn run(
    communicator: Communicator,
    monitor: Arc<Monitor>,
    gloo: Transport,
    local_ranks: Option<LocalRanks>,
    seed: u64,
    scope: Scope,
    f: impl FnOnce(World) -> anyhow::Result<()>,
) -> Result<()> {
    let endpoint = communicator.endpoint.clone();
    let network = Network::new(monitor.clone(), gloo, communicator.settings);
    let uses_nccl = communicator.settings.uses_nccl();
    // srun and mpirun may have bound each rank to cores of its own.
    let own_cores = os::cores_of(std::process::id());
    let on_own_cores = |all: &LocalRanks| all.iter().filter(|&&(_, pid)| os::cores_of(pid) == own_cores).count();
    let ranks_on_cores = local_ranks.as_ref().map_or(endpoint.local_world_size(), on_own_cores);
    let (running, stopped) = mpsc::channel::<()>();
    let watch = {
        let (endpoint, monitor) = (endpoint.clone(), monitor.clone());
        move || {
            while stopped.recv_timeout(TICK) == Err(Timeout) {
                let alive = local_ranks.iter().flatten().try_for_each(|&(rank, pid)| check_alive(&endpoint, rank, pid));
                let Err(error) = alive.and_then(|()| monitor.poll_failures()) else { continue };
                let error = endpoint.fail(error);
                let _ = monitor.store.report(&error);
                if local_ranks.is_some() && stopped.recv_timeout(GRACE) == Err(Timeout) {
                    eprintln!("error: {error}");
                    os::exit_now(1);
                }
                return;
            }
        }
    };
    thread::spawn(watch);
    let communicator = Communicator { network: Some(network.clone()), ..communicator };
    let result = rank::run_process(communicator, ranks_on_cores, seed, scope, |world| {
        if uses_nccl && world.size() > 1 {
            dispatch::install_read_guard()?;
            dispatch::guarding_reads(&world, matches!(scope, Scope::Process), || f(world.clone()))?;
        } else {
            f(world.clone())?;
        }
        world.compare_at_return()?;
        endpoint.check()?;
        endpoint.finish();
        monitor.finish().map_err(|error| endpoint.fail(error))?;
        network.close();
        Ok(())
    });
    drop(running);
    // After a failure the groups are still open.
    network.close();
    // A group that was still connecting cannot be closed, and NCCL cannot shut down during `exit`.
    if result.is_err() && uses_nccl {
        os::skip_destructors_at_exit();
    }
    result
}

fn check_alive(endpoint: &Endpoint, rank: usize, pid: u32) -> Result<()> {
    if os::is_alive(pid) || endpoint.has_finished(rank) {
        return Ok(());
    }
    Err(Error::Rank { rank, cause: "was killed or exited early".into() })
}
