//! Scopes that refuse calls. Each is per thread, nests, and is restored after an error or a panic.

use std::cell::Cell;

use super::decision::{Decision, Route};
use super::registry;
use super::table::Target;
use crate::ffi::autograd::in_backward;
use crate::rules::refusal::Refusal;
use crate::{Error, Result};

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Scopes {
    pub strict: bool,
    pub loss_parallel: bool,
    no_fallback: bool,
}

thread_local!(static SCOPES: Cell<Scopes> = const { Cell::new(Scopes { strict: false, loss_parallel: false, no_fallback: false }) });

fn within<T>(scopes: Scopes, f: impl FnOnce() -> T) -> T {
    struct Restore(Scopes);
    impl Drop for Restore {
        fn drop(&mut self) {
            SCOPES.set(self.0);
        }
    }
    let _restore = Restore(SCOPES.replace(scopes));
    f()
}

/// Runs `f` with no op moving data unasked: one that would have to fails, and names the `redistribute` that would help.
///
/// Still allowed are `redistribute`, `full_tensor`, settling a one-element result, histc's range, the gathers of fully
/// sharded variables, and the loss inside [`loss_parallel`]. The ops that backward runs are not judged, and neither is
/// bringing up to date what an op outside the scope made: a gathered view, or a `log_softmax` along sharded classes.
pub fn strict<T>(f: impl FnOnce() -> T) -> T {
    within(Scopes { strict: true, ..SCOPES.get() }, f)
}

/// Runs `f` with softmax, log-softmax and `nll_loss` refused along a sharded dim, so that class-sharded logits can only
/// take the fused `cross_entropy_loss`. The ops that backward runs are not judged.
pub fn loss_parallel<T>(f: impl FnOnce() -> T) -> T {
    within(Scopes { loss_parallel: true, ..SCOPES.get() }, f)
}

/// Whether this thread is inside [`loss_parallel`].
pub fn is_loss_parallel_active() -> bool {
    SCOPES.get().loss_parallel
}

/// Runs `f` with every fallback an error, in a backward that runs on this thread too. Other communication is allowed.
pub fn no_fallback<T>(f: impl FnOnce() -> T) -> T {
    within(Scopes { no_fallback: true, ..SCOPES.get() }, f)
}

/// The scopes that judge the call being made.
#[inline]
pub(crate) fn current() -> Scopes {
    let scopes = SCOPES.get();
    if scopes != Scopes::default() && in_backward() {
        Scopes { strict: false, loss_parallel: false, ..scopes }
    } else {
        scopes
    }
}

/// Runs the ops of which an allowed call is made.
pub(crate) fn suspended<T>(f: impl FnOnce() -> T) -> T {
    within(Scopes { strict: false, loss_parallel: false, ..SCOPES.get() }, f)
}

/// The error for a decomposed op along a split dim inside `loss_parallel`.
pub(crate) fn decomposed(op: &str, split: &str) -> Error {
    let reason = format!("{split}, and loss_parallel allows no decomposed loss op along a sharded dim");
    Error::refused(op, reason, "Call cross_entropy_loss on the logits instead, or redistribute them first")
}

#[inline]
pub(super) fn judge(target: &Target, decision: &Decision) -> Result<()> {
    let (scopes, name) = (current(), target.platform_name);
    match (&decision.split, &decision.refusal) {
        (Some(split), _) if scopes.loss_parallel && registry::is_decomposed_ce_op(name) => Err(decomposed(name, split)),
        (_, Some(Refusal { reason, remedy })) if scopes.strict => Err(Error::refused(name, reason, remedy)),
        (_, Some(Refusal { reason, remedy })) if scopes.no_fallback && matches!(decision.route, Route::Fallback) => {
            let reason = reason.replace("strict mode moves no data", "no_fallback forbids gathering for it");
            Err(Error::refused(name, reason, format!("{remedy}, or give it a rule with register_rule")))
        }
        _ => Ok(()),
    }
}
