//! Runs one rank of a job that does not exist.

use std::sync::Arc;
use std::time::Duration;

use tch::Device;

use super::alone::Alone;
use crate::comm::{Endpoint, JobKind, Links, Segment, Settings};
use crate::ffi::Meter;
use crate::graph::check_shapes_known;
use crate::trace::Recorder;
use crate::{Error, Mesh, Result, World, context, dispatch, launch};

/// The engine looks at every rank's shard, so its time grows with their number.
const MOST_RANKS: usize = 1 << 16;

/// The number of ranks on a mesh with these sizes, if it can be rehearsed.
pub(super) fn ranks_of(op: &str, sizes: impl IntoIterator<Item = usize>) -> Result<usize> {
    let ranks = sizes.into_iter().fold(1, usize::saturating_mul);
    let problem = || Error::invalid(op, format!("it takes 1 to {MOST_RANKS} ranks, not {ranks}"));
    (1..=MOST_RANKS).contains(&ranks).then_some(ranks).ok_or_else(problem)
}

/// Runs `f` dry, as this rank of a mesh with these axes. It gets a thread of its own, and so none of the caller's scopes.
pub(super) fn simulate_rank<T: Send>(
    op: &str,
    axes: &[(&str, usize)],
    rank: usize,
    f: impl FnOnce(&Mesh, &Meter) -> Result<T> + Send,
) -> Result<T> {
    let (size, meter) = (ranks_of(op, axes.iter().map(|&(_, size)| size))?, Meter::default());
    dispatch::install_fake_mode()?;
    let alone = || {
        let settings = Settings {
            device: Device::Cpu,
            share_gpu: false,
            timeout: Duration::MAX,
            force_c10d: false,
            check: false,
            compare: true,
            overlap: true,
            kind: JobKind::Joined,
        };
        let host = Endpoint::new(Arc::new(Segment::create(1)?), vec![rank], rank, settings.timeout);
        // Only rank 0 logs, and a search tries many layouts that it would warn of.
        let recorder = Recorder::new(usize::MAX);
        recorder.adopt_thread();
        let links = Links { rank, size, settings, recorder, host, network: Some(Arc::new(Alone)) };
        let world = context::enter(World::new(links, 0));
        let result = meter.run(|| f(&world.mesh(axes)?, &meter));
        dispatch::forget();
        result
    };
    let outcome = std::thread::scope(|scope| scope.spawn(|| launch::quietly(alone)).join());
    check_shapes_known(op, &meter)?;
    outcome.unwrap_or_else(|panic| Err(Error::invalid(op, format!("the step panicked: {}", launch::cause_of(&*panic)))))
}
