//! The functions that start a job, and the choice of how it starts.

use std::time::Duration;

use super::child::Ticket;
use super::options::Options;
use super::rendezvous::Rendezvous;
use super::{parent, rank, threads};
use crate::{Error, Result, World};

/// Runs `f` on `n` processes, and returns when all have finished or with the first failure.
///
/// This process is rank 0, so what `f` does to the program's tensors is there afterwards. The other ranks are copies of the
/// program, started with the same arguments. Each runs the code before this call, runs `f`, and then waits. So call it
/// early, and do the work in `f`.
///
/// It may be called several times, from any thread and inside a `#[test]`. A later job wakes the same copies, which run the
/// code between the two calls; so it can have no more ranks than the first.
///
/// Under torchrun or Kubeflow, as one of several tasks of `srun` or `mpirun`, or when `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and
/// `MASTER_PORT` are set, this process joins that job as one rank and `n` is ignored. [`Launcher`] has the options.
///
/// ```no_run
/// tch_dtensor::launch(2, |world| {
///     println!("rank {} of {}", world.rank(), world.size());
///     Ok(world.barrier()?)
/// })?;
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
pub fn launch(n: usize, f: impl FnOnce(World) -> anyhow::Result<()>) -> Result<()> {
    Launcher::new().launch(n, f)
}

/// Runs `f` on `n` threads, one for each rank, and returns their results in order of rank. It is meant for tests.
///
/// If a rank returns an error or panics, the others' collectives fail, and the first cause comes back.
///
/// ```
/// let offset = 10;
/// assert_eq!(tch_dtensor::simulate(3, |world| Ok(offset + world.rank()))?, [10, 11, 12]);
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
pub fn simulate<T: Send>(n: usize, f: impl Fn(World) -> anyhow::Result<T> + Sync) -> Result<Vec<T>> {
    Launcher::new().simulate(n, f)
}

/// [`launch`] and [`simulate`] with options.
///
/// An option that is not set here is read from its environment variable.
///
/// ```
/// use std::time::Duration;
///
/// let launcher = tch_dtensor::Launcher::new().timeout(Duration::from_secs(30)).check(true);
/// assert_eq!(launcher.simulate(2, |world| Ok(world.rank()))?, [0, 1]);
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Launcher(Options);

impl Launcher {
    /// A launcher with no option set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether each rank computes on the GPU of its local rank, and not on the CPU. Without such a GPU the job fails.
    /// This has run only on an emulated GPU.
    ///
    /// The variable is `TCH_DTENSOR_DEVICE`: `cpu`, the default, or `cuda`.
    pub fn cuda(self, cuda: bool) -> Self {
        Self(Options { cuda: Some(cuda), ..self.0 })
    }

    /// Whether ranks with [`cuda`](Self::cuda) take the GPUs in turn, however few there are, and exchange their tensors
    /// through the host. It is slow, and lets one card try any mesh. With no GPU at all the job still fails.
    ///
    /// The variable is `TCH_DTENSOR_SHARE_GPU`: `0`, the default, or `1`.
    pub fn share_gpu(self, share: bool) -> Self {
        Self(Options { share_gpu: Some(share), ..self.0 })
    }

    /// How long a rank waits for another before it ends the job.
    ///
    /// The variable is `TCH_DTENSOR_TIMEOUT`, in seconds. The default is ten minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(Options { timeout: Some(timeout), ..self.0 })
    }

    /// Whether processes that share a machine use c10d too, in place of shared memory. Simulated ranks never do.
    ///
    /// The variable is `TCH_DTENSOR_FORCE_C10D`: `0`, the default, or `1`.
    pub fn force_c10d(self, force: bool) -> Self {
        Self(Options { force_c10d: Some(force), ..self.0 })
    }

    /// Whether ranks compare how they computed their tensors, and end the job when they have diverged.
    ///
    /// The variable is `TCH_DTENSOR_COMPARE`: `1`, the default, or `0`. Without the check, ranks that diverge get wrong
    /// values.
    pub fn compare(self, compare: bool) -> Self {
        Self(Options { compare: Some(compare), ..self.0 })
    }

    /// Whether ranks compare every bit of their plain and replicated operands, at each op. This is slow.
    ///
    /// The variable is `TCH_DTENSOR_CHECK`: `0`, the default, or `1`.
    pub fn check(self, check: bool) -> Self {
        Self(Options { check: Some(check), ..self.0 })
    }

    /// How many ranks `launch(n, ..)` will have: those of the job that this process would join, or else `n`.
    pub fn ranks(&self, n: usize) -> Result<usize> {
        // A child takes its size from its parent, which has found no job to join.
        if Ticket::of_this_process().is_some() {
            return Ok(n);
        }
        Ok(Rendezvous::of_this_process()?.map_or(n, |rendezvous| rendezvous.size))
    }

    /// [`launch`] with these options.
    pub fn launch(&self, n: usize, f: impl FnOnce(World) -> anyhow::Result<()>) -> Result<()> {
        if World::of_this_thread().is_some() {
            return Err(Error::invalid("launch", "a rank cannot launch a job of its own"));
        }
        let seed = rank::draw_seed()?;
        if let Some(ticket) = Ticket::of_this_process() {
            return ticket.run_as_child(&self.0, f);
        }
        match Rendezvous::of_this_process()? {
            Some(rendezvous) => rendezvous.join(&self.0, seed, f),
            None => parent::launch(&self.0, n, seed, f),
        }
    }

    /// [`simulate`] with these options. With [`cuda`](Self::cuda), all ranks share the first GPU.
    pub fn simulate<T: Send>(&self, n: usize, f: impl Fn(World) -> anyhow::Result<T> + Sync) -> Result<Vec<T>> {
        threads::run(&self.0, n, f)
    }
}
