//! Starts ranks: as processes, as threads, or by joining a job that something else started.

mod join;
mod options;
mod os;
mod rank;
mod spawn;
#[cfg(test)]
mod tests;
mod watchdog;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use join::Invitation;
pub use options::Launcher;
use spawn::Ticket;

use crate::comm::{Endpoint, Links, Segment};
use crate::trace::Recorder;
use crate::{Error, Result, World};

/// How long ranks have to unwind after a failure before their processes are ended.
const GRACE: Duration = Duration::from_millis(500);

/// Runs `f` on `n` processes, and returns when all have finished or with the first failure.
///
/// The processes are copies of this program, started with the same arguments. Each runs the code before this call
/// again, runs `f`, and exits; only the original goes on after the call. So call it early, and do the work in `f`.
/// It may be called several times in turn, inside a `#[test]`, and at once from threads whose names differ.
///
/// Under torchrun, or when `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT` are set, this process joins that job
/// as one rank and `n` is ignored. [`Launcher`] has the options.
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

impl Launcher {
    /// [`launch`] with these options.
    pub fn launch(&self, n: usize, f: impl FnOnce(World) -> anyhow::Result<()>) -> Result<()> {
        if rank::IS_RANK.load(SeqCst) {
            return Err(Error::invalid("launch", "a rank cannot launch a job of its own"));
        }
        let seed = rank::draw_seed()?;
        if let Some(ticket) = Ticket::of_this_process() {
            return ticket.redeem(self, f);
        }
        match Invitation::of_this_process()? {
            Some(invitation) => invitation.join(self, seed, f),
            None => spawn::spawn(self, n, seed),
        }
    }

    /// [`simulate`] with these options. With [`cuda`](Self::cuda), all ranks share the first GPU.
    pub fn simulate<T: Send>(&self, n: usize, f: impl Fn(World) -> anyhow::Result<T> + Sync) -> Result<Vec<T>> {
        let (segment, settings) = (Arc::new(Segment::create(n)?), self.settings(0)?);
        let (seed, threads) = (rank::draw_seed()?, rank::thread_share(n));
        let run = |rank| {
            os::limit_this_thread(threads);
            let recorder = Recorder::new(rank);
            recorder.adopt_thread();
            let host = Endpoint::new(segment.clone(), (0..n).collect(), rank, settings.timeout);
            rank::run(Links { rank, size: n, settings, recorder, host, network: None }, seed, &f)
        };
        let results: Vec<Result<T>> = thread::scope(|scope| {
            let start = |rank| {
                // As much stack as a main thread has.
                let thread = thread::Builder::new().name(format!("rank {rank}")).stack_size(8 << 20);
                let failed = |error| segment.fail(Error::did_not_start(rank, error));
                thread.spawn_scoped(scope, move || run(rank)).map_err(failed)
            };
            let ranks: Vec<_> = (0..n).map(start).collect();
            ranks.into_iter().map(|rank| rank?.join().expect("a rank catches its panics")).collect()
        });
        segment.check()?;
        results.into_iter().collect()
    }
}
