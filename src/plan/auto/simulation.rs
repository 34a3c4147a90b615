//! Simulates one rank of a job whose other ranks do not exist.
//!
//! In fake mode the allocator gives the thread zero pages that are never touched, and the [`Meter`] counts them. So a
//! simulation measures the memory of a model that would not fit on this machine.

use tch::Device;

use crate::comm::{Communicator, FakeBackend};
use crate::ffi::{Meter, with_cpu_generator};
use crate::graph::check_shapes_known;
use crate::{Error, Mesh, Result, World, context, dispatch, launch};

/// The engine looks at every rank's shard, so its time grows with their number.
const MOST_RANKS: usize = 1 << 16;

/// The number of ranks on a mesh with these sizes. Fails if that many cannot be simulated.
pub(super) fn ranks_of(op: &str, sizes: impl IntoIterator<Item = usize>) -> Result<usize> {
    let ranks = sizes.into_iter().fold(1, usize::saturating_mul);
    if !(1..=MOST_RANKS).contains(&ranks) {
        return Err(Error::invalid(op, format!("it takes 1 to {MOST_RANKS} ranks, not {ranks}")));
    }
    Ok(ranks)
}

/// Runs `f` in fake mode, as this rank of a mesh with these axes. `f` gets a thread of its own, and so none of the
/// caller's scopes, and a generator of its own.
pub(super) fn simulate_rank<T: Send>(
    op: &str,
    axes: &[(&str, usize)],
    rank: usize,
    f: impl FnOnce(&Mesh, &Meter) -> Result<T> + Send,
) -> Result<T> {
    let size = ranks_of(op, axes.iter().map(|&(_, size)| size))?;
    let meter = Meter::default();
    dispatch::install_fake_mode()?;
    let run = || {
        // Only tiny kernels really run, and OpenMP's threads would spin between them.
        launch::limit_this_thread(1);
        let communicator = Communicator::fake(rank, size, Device::Cpu, FakeBackend::Zeros)?;
        communicator.recorder.adopt_thread();
        let world = context::enter(World::new(communicator, 0));
        let result = with_cpu_generator(0, || meter.run(|| f(&world.mesh(axes)?, &meter)));
        dispatch::forget();
        result
    };
    let outcome = std::thread::scope(|scope| scope.spawn(|| launch::quietly(run)).join());
    for storage in &meter.usage().results {
        storage.forbid(c"this tensor was made by the model of a Workload, and has no values; do not keep it");
    }
    check_shapes_known(op, &meter)?;
    outcome.unwrap_or_else(|panic| Err(Error::invalid(op, format!("the step panicked: {}", launch::cause_of(&*panic)))))
}
