//! Mixed precision, deferred initialisation, activation recomputation, and FSDP without resharding.

use tch::Kind;

use crate::dispatch;
use crate::ffi::autograd::grad_enabled;
use crate::ffi::devices::{is_narrow, with_autocast};
use crate::parallel::{fsdp, recompute};
use crate::tensor::deferred;

/// Runs `f` with this thread's matrix products, convolutions and attention in `kind`, on the CPU and on CUDA.
///
/// It holds for plain tensors too. Variables and their gradients keep their dtype, and losses are f32. Put forward and the
/// loss inside, and backward after it. Scopes nest, and `Kind::Float` turns autocast off. On a CPU with no instructions for
/// `kind`, the rounded operands are multiplied in f32.
///
/// # Panics
/// If `kind` is not `BFloat16`, `Half` or `Float`.
///
/// ```
/// use tch::{Device, Kind, Tensor, nn, nn::Module};
///
/// let vs = nn::VarStore::new(Device::Cpu);
/// let layer = nn::linear(vs.root(), 4, 2, Default::default());
/// let y = tch_dtensor::autocast(Kind::BFloat16, || layer.forward(&Tensor::ones([3, 4], tch::kind::FLOAT_CPU)));
/// y.sum(Kind::Float).backward();
/// assert_eq!((y.kind(), layer.ws.grad().kind()), (Kind::BFloat16, Kind::Float));
/// ```
#[track_caller]
pub fn autocast<T>(kind: Kind, f: impl FnOnce() -> T) -> T {
    assert!(is_narrow(kind) || kind == Kind::Float, "autocast takes BFloat16, Half, or Float for off, not {kind:?}");
    if let Err(error) = dispatch::install_faster_kernels() {
        panic!("{error}");
    }
    with_autocast(kind, f)
}

/// Runs `f` with the tensors that it creates holding no memory, so that a model too large for one rank can be built.
///
/// A tensor stays deferred while it comes from `zeros`, `ones`, `empty`, `rand` or `randn` and meets only fills, casts
/// and arithmetic with numbers, as in all of tch's initialisers but the orthogonal one. Any other use gives it its
/// values on the spot. After a [`Plan`](crate::Plan), a variable initialises only its shard, when it is first used, and
/// not at all if [`checkpoint`](crate::checkpoint) loads it first.
pub fn deferred<T>(f: impl FnOnce() -> T) -> T {
    // Only a second library that claims the same dispatch keys can make this fail.
    dispatch::install().expect("libtorch's dispatcher takes our kernels");
    deferred::scope(f)
}

/// Runs `f` with each FSDP unit gathered once, and its gradients reduce-scattered once, at the end.
///
/// That suits micro-batches, a pipeline or generation, if a rank can hold the whole weights and gradients that `f` uses.
/// Every rank must call it. `f` may do anything: a unit is gathered again after a write, and a gradient that is read has its
/// sum. An inner scope changes nothing. If the last reduce-scatter fails, the job ends.
///
/// ```
/// use tch::{Device, Tensor, kind::FLOAT_CPU, nn};
/// use tch_dtensor::{CollectiveKind, Plan, keep_gathered, simulate, trace};
///
/// simulate(2, |world| {
///     let (mesh, mut vs) = (world.mesh(&[("dp", 2)])?, nn::VarStore::new(Device::Cpu));
///     let layer = nn::linear(vs.root() / "layer", 4, 4, Default::default());
///     Plan::new("dp").fully_shard("*").apply(&mut vs, &mesh)?;
///     let batch = mesh.shard_batch(&Tensor::ones([2, 4], FLOAT_CPU), "dp")?;
///     let ((), record) = trace(|| keep_gathered(|| (0..8).for_each(|_| batch.apply(&layer).sum(None).backward())));
///     assert_eq!(record.collectives().iter().filter(|it| it.kind == CollectiveKind::AllGather).count(), 1);
///     Ok(())
/// })?;
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
pub fn keep_gathered<T>(f: impl FnOnce() -> T) -> T {
    fsdp::keep_gathered(f)
}

/// Runs `f` without keeping its activations for backward, which computes them again. It works on plain tensors too.
///
/// `f` runs once: its calls are recorded, and those that backward needs are replayed. The gradients are the same as without
/// it, and scopes nest. Writing to one of its inputs between its end and backward is an error in backward.
/// [`Plan::recompute`](crate::Plan::recompute) does the same for a model that you cannot edit.
///
/// # Panics
/// If another library has replaced libtorch's autograd engine, as Python's `torch` does.
///
/// ```
/// use tch::{Device, Tensor, nn};
///
/// let vs = nn::VarStore::new(Device::Cpu);
/// let [up, down] = [(4, 64), (64, 4)].map(|(from, to)| nn::linear(vs.root(), from, to, Default::default()));
/// let x = Tensor::ones([3, 4], tch::kind::FLOAT_CPU);
/// let gradient = |y: Tensor| Tensor::run_backward(&[y.sum(None)], &[&up.ws], false, false);
/// let block = || x.apply(&up).gelu("none").apply(&down);
/// assert_eq!(gradient(tch_dtensor::recompute(block)), gradient(block()));
/// ```
#[track_caller]
pub fn recompute<T>(f: impl FnOnce() -> T) -> T {
    if let Err(error) = dispatch::install_recomputation() {
        panic!("{error}");
    }
    if grad_enabled() { recompute::scope(f) } else { f() }
}
