//! The table keyed by op name, the cache of decisions, the registry and the scopes.
//!
//! Every op on a DTensor arrives at [`Low`], below autograd, unless [`shortcut`] can finish it. A few come first to
//! [`hooks::High`], above autograd.

pub mod by_name;
mod cache;
mod decision;
mod forms;
mod hooks;
mod local;
pub(crate) mod loss;
mod operands;
pub mod registry;
mod rewrites;
pub(crate) mod scopes;
mod shapes;
mod shortcut;
mod substitutes;
pub(crate) mod table;
#[cfg(test)]
mod validator;
mod whole;

use once_cell::sync::OnceCell;

use self::decision::Route;
use self::operands::Operands;
use self::table::How;
use crate::ffi::autograd::in_backward;
use crate::ffi::{self, Handler, Op, Value, deliver};
use crate::tensor::deferred;
use crate::{Error, Mesh, Result, trace};

/// Plugs into libtorch's dispatcher. It must have run before the first wrapper is made.
pub(crate) fn install() -> Result<()> {
    static INSTALLED: OnceCell<()> = OnceCell::new();
    let install = || {
        ffi::reuse_large_blocks();
        ffi::install::<Low, hooks::High>(&hooks::hooked())?;
        ffi::install_unboxed::<shortcut::Shortcuts>()
    };
    INSTALLED.get_or_try_init(install).copied()
}

struct Low;

impl Handler for Low {
    fn handle(op: &'static Op, arguments: &[Value], returns: &mut [Value]) -> Result<bool> {
        let target = cache::target(op);
        let operands = Operands::of(&target, arguments);
        if operands.iter().any(|operand| operand.info.is_wrapper() && operand.shard.is_none()) {
            if deliver(deferred::extend(op, arguments)?, returns) {
                return Ok(true);
            }
            operands.iter().try_for_each(|operand| deferred::realize(&operand.tensor))?;
            return Self::handle(op, arguments, returns);
        }
        // Only inside `deferred` does a call without a DTensor come here.
        let Some(mesh) = operands.mesh(op)? else {
            return Ok(operands.is_empty() && deliver(deferred::start(op, arguments)?, returns));
        };
        let _label = trace::in_op(&op.name, in_backward());
        #[cfg(test)]
        validator::observe(&target, &operands);
        if let Some(intercept) = target.intercept
            && deliver(intercept(op, arguments)?, returns)
        {
            return Ok(true);
        }
        operands.shards().try_for_each(|shard| shard.ready())?;
        if mesh.world().checking() {
            operands.check_replicas(&target, mesh)?;
        }
        if operands.replicated() && !op.random && !op.composite && !matches!(target.how, How::Reshaping(_)) {
            return Ok(deliver(whole::run(&target, &operands, mesh)?, returns));
        }
        if let Some(rewrite) = target.rewrite
            && deliver(rewrite(op, arguments)?, returns)
        {
            return Ok(true);
        }
        match target.how {
            How::Decompose => return Ok(deliver(op.decompose(arguments)?, returns)),
            How::Reshaping(view) => return Ok(deliver(forms::reshape_in_place(view, arguments)?, returns)),
            How::Out(functional) if deliver(forms::write_out(op, functional, arguments)?, returns) => return Ok(true),
            How::Out(_) | How::Rule(_) | How::Whole => {}
        }
        let decision = cache::decision(&target, &operands, mesh)?;
        scopes::judge(&target, &decision)?;
        if decision.refusal.is_some() && target.used_in_printing && !in_backward() && ffi::is_printing() {
            return Err(refuse_printing(op, &operands, mesh));
        }
        match &decision.route {
            Route::Local(plan) => local::run(&target, &operands, mesh, plan, returns).map(|()| true),
            Route::Whole => Ok(deliver(whole::run(&target, &operands, mesh)?, returns)),
            Route::Fallback => {
                // The mesh is borrowed from an operand, and an op that resizes it replaces all that it held.
                let (world, began) = (mesh.world().clone(), std::time::Instant::now());
                let results = whole::run(&target, &operands, mesh)?;
                world.record_fallback(&op.name, in_backward(), began);
                Ok(deliver(results, returns))
            }
        }
    }
}

/// Often one rank prints alone, and tch holds a lock meanwhile that the ranks of `simulate` would wait for.
fn refuse_printing(op: &Op, operands: &Operands, mesh: &Mesh) -> Error {
    let reason = format!(
        "{} is spread over the ranks, and printing cannot gather it",
        operands[operands.len() - 1].describe(mesh)
    );
    Error::refused(&op.name, reason, "Call full_tensor() on every rank and print that")
}
