//! Runs each rank on a thread of this process.

use std::sync::Arc;
use std::thread;

use super::options::Options;
use super::{os, rank};
use crate::comm::{Communicator, Endpoint, JobKind, Segment};
use crate::trace::Recorder;
use crate::{Error, Result, World};

/// The results of `n` ranks in order, or the job's first failure.
pub(super) fn run<T: Send>(
    options: &Options,
    n: usize,
    f: impl Fn(World) -> anyhow::Result<T> + Sync,
) -> Result<Vec<T>> {
    let segment = Arc::new(Segment::create(n)?);
    let settings = options.settings(JobKind::Simulated, 0)?;
    let seed = rank::draw_seed()?;
    let threads = rank::thread_share(n);
    let run = |rank| {
        os::limit_this_thread(threads);
        let recorder = Recorder::new(rank);
        recorder.adopt_thread();
        let endpoint = Endpoint::new(segment.clone(), (0..n).collect(), rank, settings.timeout);
        rank::run(Communicator { rank, size: n, settings, recorder, endpoint, network: None }, seed, &f)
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
