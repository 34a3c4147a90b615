//! Runs a rank that uses c10d, beside a thread that watches the other ranks while it computes.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::thread;

use super::os;
use super::rank::{self, GRACE, Scope};
use crate::comm::{Endpoint, Links, Monitor, Network, TICK};
use crate::ffi::c10d::Transport;
use crate::{Error, Result, World};

/// The ranks on this machine and their process ids.
pub(super) type Neighbours = Vec<(usize, u32)>;

/// Runs `f` as this process's rank, with c10d added to its links. Then it waits for the other ranks, and closes its groups.
///
/// `neighbours` is given when no rank 0 of ours has started this machine's processes. Then the watchdog does, and it ends
/// its own process if `f` is still running [`GRACE`] after the job has failed.
pub(super) fn run(
    links: Links,
    monitor: Arc<Monitor>,
    gloo: Transport,
    neighbours: Option<Neighbours>,
    seed: u64,
    scope: Scope,
    f: impl FnOnce(World) -> anyhow::Result<()>,
) -> Result<()> {
    let (host, network) = (links.host.clone(), Network::new(monitor.clone(), gloo, links.settings));
    let uses_nccl = links.settings.uses_nccl();
    // srun and mpirun may have bound each rank to cores of its own.
    let own_cores = os::cores_of(std::process::id());
    let on_own_cores = |all: &Neighbours| all.iter().filter(|&&(_, pid)| os::cores_of(pid) == own_cores).count();
    let sharers = neighbours.as_ref().map_or(host.neighbours(), on_own_cores);
    let (running, stopped) = mpsc::channel::<()>();
    let watch = {
        let (host, monitor) = (host.clone(), monitor.clone());
        move || {
            while stopped.recv_timeout(TICK) == Err(Timeout) {
                let alive = neighbours.iter().flatten().try_for_each(|&(rank, pid)| check_alive(&host, rank, pid));
                let Err(error) = alive.and_then(|()| monitor.attend()) else { continue };
                let error = host.fail(error);
                let _ = monitor.board.report(&error);
                if neighbours.is_some() && stopped.recv_timeout(GRACE) == Err(Timeout) {
                    eprintln!("error: {error}");
                    os::exit_now(1);
                }
                return;
            }
        }
    };
    thread::spawn(watch);
    let result = rank::run_process(Links { network: Some(network.clone()), ..links }, sharers, seed, scope, |world| {
        f(world.clone())?;
        world.compare_at_return()?;
        host.check()?;
        host.finish();
        monitor.finish().map_err(|error| host.fail(error))?;
        network.close();
        Ok(())
    });
    drop(running);
    // After a failure they are still open.
    network.close();
    // One that was still connecting cannot be closed, and NCCL cannot shut down during `exit`.
    if result.is_err() && uses_nccl {
        os::skip_destructors_at_exit();
    }
    result
}

fn check_alive(host: &Endpoint, rank: usize, pid: u32) -> Result<()> {
    if os::is_alive(pid) || host.has_finished(rank) {
        return Ok(());
    }
    Err(Error::Rank { rank, cause: "was killed or exited early".into() })
}
