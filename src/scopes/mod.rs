//! The scopes that refuse moves, and the one place that checks a move against them.
//!
//! Each scope is per thread, nests, and is restored after an error or a panic.

pub mod registry;

use crate::context::{self, Mode};
use crate::ffi::autograd::in_backward;
use crate::layout::{Layout, Step};
use crate::rules::refusal::{Names, Refusal};
use crate::tensor::Sharded;
use crate::{Error, Mesh, Result};

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Scopes {
    strict: bool,
    loss_parallel: bool,
    no_fallback: bool,
    no_gather: bool,
}

impl Mode for Scopes {}

impl Scopes {
    pub(crate) fn current() -> Self {
        context::current().map_or_else(Self::default, |scopes| *scopes)
    }

    /// Runs `f` in these scopes, and in this thread's.
    pub(crate) fn enter<T>(self, f: impl FnOnce() -> T) -> T {
        let Self { strict, loss_parallel, no_fallback, no_gather } = Scopes::current();
        let both = Self {
            strict: strict || self.strict,
            loss_parallel: loss_parallel || self.loss_parallel,
            no_fallback: no_fallback || self.no_fallback,
            no_gather: no_gather || self.no_gather,
        };
        within(both, f)
    }
}

fn within<T>(scopes: Scopes, f: impl FnOnce() -> T) -> T {
    let _mode = context::enter(scopes);
    f()
}

/// Runs `f` with no op moving data unasked: one that would have to fails, and names the `redistribute` that would help.
///
/// Still allowed are `redistribute`, `full_tensor`, reducing a one-element result, histc's range, the gathers of fully
/// sharded variables, and the loss inside [`loss_parallel`]. The ops that backward runs are not checked, and neither is
/// bringing up to date what an op outside the scope made: a gathered view, or a `log_softmax` along sharded classes.
pub fn strict<T>(f: impl FnOnce() -> T) -> T {
    within(Scopes { strict: true, ..Scopes::current() }, f)
}

/// Runs `f` with softmax, log-softmax and `nll_loss` refused along a sharded dim, so that class-sharded logits can only
/// take the fused `cross_entropy_loss`. The ops that backward runs are not checked.
pub fn loss_parallel<T>(f: impl FnOnce() -> T) -> T {
    within(Scopes { loss_parallel: true, ..Scopes::current() }, f)
}

/// Whether this thread is inside [`loss_parallel`].
pub fn is_loss_parallel_active() -> bool {
    Scopes::current().loss_parallel
}

/// Runs `f` with every fallback an error, in a backward that runs on this thread too. Other communication is allowed.
pub fn no_fallback<T>(f: impl FnOnce() -> T) -> T {
    within(Scopes { no_fallback: true, ..Scopes::current() }, f)
}

/// Runs `f` with every gather that nothing asked for an error, in a backward that runs on this thread too.
///
/// After such a gather every rank computes on all of a tensor, so parallelism is lost. Outside this scope it is a
/// warning, once for each op, to the logger or else to standard error.
///
/// Still allowed are reductions, a kernel's exchange of a few numbers, moving a cut to another dim,
/// the gathers of fully sharded variables, `redistribute`, `full_tensor`, and bringing an earlier view up to date.
///
/// ```
/// use tch::{Tensor, kind::INT64_CPU};
///
/// tch_dtensor::simulate(2, |world| {
///     let labels = world.mesh(&[("dp", 2)])?.shard_batch(&Tensor::arange(4, INT64_CPU), "dp")?;
///     assert!(tch_dtensor::no_gather(|| labels.f_one_hot(4)).is_ok());
///     assert!(tch_dtensor::no_gather(|| labels.f_flip(0)).is_err());
///     Ok(())
/// })?;
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
pub fn no_gather<T>(f: impl FnOnce() -> T) -> T {
    within(Scopes { no_gather: true, ..Scopes::current() }, f)
}

/// Runs the ops that make up a call which has already been checked.
pub(crate) fn suspended<T>(f: impl FnOnce() -> T) -> T {
    within(Scopes { strict: false, loss_parallel: false, ..Scopes::current() }, f)
}

/// What an op does that a scope may refuse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Move {
    /// No scope refuses it: it was asked for, or is part of a move that was checked.
    Allowed,
    /// An operand changes its layout, or a kernel exchanges statistics.
    Operand,
    /// An op without a rule gathers its operands.
    Fallback,
    /// An operand loses a cut that no plan meant it to lose.
    Gather,
    /// An op works along a dim that is split.
    AcrossShards,
    /// The fused loss exchanges its numbers per row.
    FusedLoss,
    /// An operand of the fused loss changes its layout.
    LossOperand,
}

/// A scope that refuses a move.
enum Scope {
    Strict,
    LossParallel,
    NoFallback,
    NoGather,
}

/// The one place that decides. `op` is the registry's name for it.
fn refusing_scope(op: &str, kind: Move) -> Option<Scope> {
    let scopes = Scopes::current();
    if scopes == Scopes::default() {
        return None;
    }
    let (strict, loss_parallel) = (scopes.strict && !in_backward(), scopes.loss_parallel && !in_backward());
    match kind {
        Move::Operand | Move::Fallback if strict => Some(Scope::Strict),
        Move::FusedLoss | Move::LossOperand if strict && !loss_parallel => Some(Scope::Strict),
        Move::AcrossShards if loss_parallel && registry::is_decomposed_ce_op(op) => Some(Scope::LossParallel),
        Move::Fallback if scopes.no_fallback => Some(Scope::NoFallback),
        Move::Gather if scopes.no_gather => Some(Scope::NoGather),
        _ => None,
    }
}

/// Whether [`check`] would pass, for code that has another way to go.
pub(crate) fn allows(op: &str, kind: Move) -> bool {
    refusing_scope(op, kind).is_none()
}

/// Fails if an active scope refuses this move of `op`.
pub(crate) fn check(op: &str, kind: Move, Refusal { fact, remedy }: &Refusal) -> Result<()> {
    let (rule, remedy) = match refusing_scope(op, kind) {
        None => return Ok(()),
        Some(Scope::Strict) if kind == Move::FusedLoss => {
            ("strict mode moves no data", "Enter loss_parallel, which allows the loss its one collective".into())
        }
        Some(Scope::Strict) => ("strict mode moves no data", remedy.clone()),
        Some(Scope::LossParallel) => (
            "loss_parallel allows no decomposed loss op along a sharded dim",
            "Call cross_entropy_loss on the logits instead, or redistribute them first".into(),
        ),
        Some(Scope::NoGather) => ("no_gather forbids that", remedy.clone()),
        Some(Scope::NoFallback) => {
            ("no_fallback forbids gathering for it", format!("{remedy}, or give it a rule with register_rule"))
        }
    };
    Err(Error::refused(op, format!("{fact}, and {rule}"), remedy))
}

/// As [`check`] for a [`Move::Gather`], which is logged where it is allowed.
pub(crate) fn check_gather(op: &str, refusal: &Refusal, mesh: &Mesh) -> Result<()> {
    check(op, Move::Gather, refusal)?;
    let Refusal { fact, remedy } = refusal;
    mesh.world().recorder().warn(op, format_args!("{op}: {fact}, so each rank works on all of that dim. {remedy}."));
    Ok(())
}

/// As [`check`], for an op that brings `source` to `target` by itself, if that takes a collective.
pub(crate) fn check_steps(op: &str, kind: Move, source: &Sharded, target: &Layout) -> Result<()> {
    if allows(op, kind) {
        return Ok(());
    }
    // A plan asked for the gathers of FSDP-sharded variables.
    let unasked = |step: &&Step| step.communicates() && !source.shard.sharding.fsdp_axes.contains(step.axis);
    let (layout, names) = (source.layout(), Names { operands: vec![source.describe()], axes: source.mesh().names() });
    let refusal = |step: &Step| names.refusal(&names.fact(0, &layout, step.axis), 0, target);
    layout.steps_to(target).iter().find(unasked).map_or(Ok(()), |step| check(op, kind, &refusal(step)))
}

/// As [`check_gather`], for an op that brings `source` to `target` by itself. `words` are those of [`Names::gather`].
pub(crate) fn check_change(op: &str, source: &Sharded, target: &Layout, words: [&str; 2]) -> Result<()> {
    let (layout, mesh) = (source.layout(), source.mesh());
    if layout == *target {
        return Ok(());
    }
    let names = Names { operands: vec![source.describe()], axes: mesh.names() };
    let refusal = names.gather(0, [&layout, target], source.shard.sharding.fsdp_axes, words);
    refusal.map_or(Ok(()), |refusal| check_gather(op, &refusal, mesh))
}
