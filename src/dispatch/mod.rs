//! The table keyed by op name, the cache of decisions, the registry and the scopes.
//!
//! Every op on a DTensor arrives at [`Low`], below autograd. A few come first to [`hooks::High`], above it.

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
use crate::ffi::{self, Handler, Op, Value, Values};
use crate::tensor::deferred;
use crate::{Error, Result, trace};

/// Plugs into libtorch's dispatcher. It must have run before the first wrapper is made.
pub(crate) fn install() -> Result<()> {
    static INSTALLED: OnceCell<()> = OnceCell::new();
    let install = || {
        ffi::reuse_large_blocks();
        ffi::install::<Low, hooks::High>(&hooks::hooked())
    };
    INSTALLED.get_or_try_init(install).copied()
}

/// The ops by which tch's `Display` first reaches other ranks' data. Only these pay for a look up the stack.
const USED_IN_PRINTING: [&str; 12] = [
    "view",
    "_reshape_alias",
    "_unsafe_view",
    "slice",
    "select",
    "cat",
    "stack",
    "masked_select",
    "eq",
    "ne",
    "abs",
    "_to_copy",
];

struct Low;

impl Handler for Low {
    fn handle(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
        let target = cache::target(op);
        let operands = Operands::of(&target, arguments);
        if operands.iter().any(|operand| operand.info.is_wrapper() && operand.shard.is_none()) {
            if let Some(results) = deferred::extend(op, arguments)? {
                return Ok(Some(results));
            }
            operands.iter().try_for_each(|operand| deferred::realize(&operand.tensor))?;
            return Self::handle(op, arguments);
        }
        // Only inside `deferred` does a call without a DTensor come here.
        let Some(mesh) = operands.mesh(op)? else {
            return if operands.is_empty() { deferred::start(op, arguments) } else { Ok(None) };
        };
        let _label = trace::in_op(&op.name, in_backward());
        #[cfg(test)]
        validator::observe(&target, &operands);
        if let Some(results) = target.intercept.map_or(Ok(None), |intercept| intercept(op, arguments))? {
            return Ok(Some(results));
        }
        operands.shards().try_for_each(|shard| shard.ready())?;
        if mesh.world().checking() {
            operands.check_replicas(&target, mesh)?;
        }
        if operands.replicated() && !op.random && !op.composite && !matches!(target.how, How::Reshaping(_)) {
            return whole::run(&target, &operands, mesh).map(Some);
        }
        if let Some(results) = target.rewrite.map_or(Ok(None), |rewrite| rewrite(op, arguments))? {
            return Ok(Some(results));
        }
        match target.how {
            How::Decompose => return op.decompose(arguments.iter().cloned().collect()).map(Some),
            How::Reshaping(view) => return forms::reshape_in_place(view, arguments).map(Some),
            How::Out(functional) => {
                if let Some(results) = forms::write_out(op, functional, arguments)? {
                    return Ok(Some(results));
                }
            }
            How::Rule(_) | How::Whole => {}
        }
        let decision = cache::decision(&target, &operands, mesh)?;
        scopes::judge(&target, &decision)?;
        // Often one rank prints alone, and tch holds a lock meanwhile that the ranks of `simulate` would wait for.
        if decision.refusal.is_some() && USED_IN_PRINTING.contains(&op.name.as_str()) && ffi::is_printing() {
            let reason =
                format!("{} is spread over the ranks, and printing cannot gather it", operands[0].describe(mesh));
            return Err(Error::refused(&op.name, reason, "Call full_tensor() on every rank and print that"));
        }
        match &decision.route {
            Route::Local(plan) => local::run(&target, &operands, mesh, plan),
            Route::Whole => whole::run(&target, &operands, mesh),
            Route::Fallback => {
                let began = std::time::Instant::now();
                whole::run(&target, &operands, mesh)
                    .inspect(|_| mesh.world().record_fallback(&op.name, in_backward(), began))
            }
        }
        .map(Some)
    }
}
