//! The path of a call below autograd.

use std::time::Instant;

use super::decision::Route;
use super::expressions::Expressions;
use super::inspector::Inspecting;
use super::labels::CallLabel;
use super::operands::{Adoptions, Operands, realize_all};
use super::{cache, fake, forms, local, unsharded};
use crate::ffi::autograd::in_backward;
use crate::ffi::{self, Exclusive, Op, Value, deliver};
use crate::ops::{How, OpSpec};
use crate::rules::Algebra;
use crate::scopes::Move;
use crate::tensor::{Shard, Sharded, deferred};
use crate::{Mesh, Result, World, comm, context, scopes};

/// Fills in the results, or returns false for a call that is libtorch's alone.
pub(super) fn run(op: &'static Op, arguments: &mut [Value], returns: &mut [Value]) -> Result<bool> {
    let spec = cache::spec(op);
    let (quirks, operands) = (&spec.quirks, Operands::of(&spec, arguments));
    if operands.iter().any(|operand| operand.info.is_wrapper() && operand.shard.is_none()) {
        if (op.pointwise || quirks.is_deferrable)
            && deliver(deferred::extend(op, arguments, quirks.algebra == Algebra::Cast)?, returns)
        {
            return Ok(true);
        }
        drop(operands);
        realize_all(arguments)?;
        return run(op, arguments, returns);
    }
    // Only inside `deferred` and `recompute` does a call without a DTensor come here.
    let Some(mesh) = operands.mesh(op)? else {
        let Some(filler) = quirks.filler.filter(|_| operands.is_empty() && deferred::is_active()) else {
            return Ok(false);
        };
        return Ok(deliver(deferred::start(op, arguments, filler)?, returns));
    };
    fake::check_shapes(&spec, &operands);
    if cfg!(test)
        && let Some(inspecting) = context::current::<Inspecting>()
    {
        inspecting.0.observe(&spec, &operands);
    }
    // Another thread's reduction must not come between the decision and the kernel.
    let world = operands.shards().any(|shard| !shard.pending().is_empty()).then(|| mesh.world().clone());
    let _lock = world.as_ref().map(World::lock);
    let mut call = CallLabel::of(&spec, &operands, mesh)?;
    if let Some(intercept) = spec.intercept
        && deliver(intercept(op, arguments, &call.label)?, returns)
    {
        return taken_over();
    }
    let expressions = Expressions::of(&operands);
    if let Some(expressions) = &expressions {
        expressions.note_use(&operands, mesh)?;
    }
    for shard in operands.shards() {
        shard.update(&op.name)?;
    }
    if mesh.world().checking() {
        operands.check_replicas(&spec, mesh)?;
    }
    let as_on_one_device =
        operands.replicated() && !op.random && !op.composite && !matches!(spec.how, How::Reshaping(_));
    if let Some(rewrite) = spec.rewrite.filter(|_| !as_on_one_device)
        && deliver(rewrite(op, arguments)?, returns)
    {
        return taken_over();
    }
    let mut adoptions = match spec.how {
        _ if as_on_one_device => unsharded::run(&spec, &operands, mesh, &mut call, returns)?,
        How::Rule(_) | How::NoRule => by_decision(&spec, &operands, mesh, &mut call, returns)?,
        How::Decompose => {
            drop(operands);
            return Ok(deliver(op.decompose(arguments)?, returns));
        }
        How::Reshaping(view) => {
            drop(operands);
            return Ok(deliver(forms::reshape_in_place(view, arguments)?, returns));
        }
        How::Out(functional) => {
            let mesh = mesh.clone();
            drop(operands);
            if deliver(forms::write_out(op, functional, arguments)?, returns) {
                return Ok(true);
            }
            let operands = Operands::of(&spec, arguments);
            let mut adoptions = by_decision(&spec, &operands, &mesh, &mut call, returns)?;
            call.finish(&spec, &operands, &mesh, returns, &mut adoptions)?;
            drop(operands);
            return adopt(arguments, adoptions);
        }
    };
    call.finish(&spec, &operands, mesh, returns, &mut adoptions)?;
    if let Some(expressions) = expressions {
        expressions.record(&spec, &operands, returns)?;
    }
    drop(operands);
    adopt(arguments, adoptions)
}

/// Ends a call that its entry has run without a decision, and so may have communicated.
fn taken_over() -> Result<bool> {
    comm::note_communication();
    Ok(true)
}

/// Ends a call that has its results.
#[inline]
fn adopt(arguments: &mut [Value], adoptions: Adoptions) -> Result<bool> {
    if !adoptions.is_empty() {
        let exclusive = Exclusive::arguments(arguments);
        for (argument, new) in &adoptions {
            exclusive.adopt(argument, new)?;
        }
    }
    Ok(true)
}

#[inline]
fn by_decision(
    spec: &OpSpec,
    operands: &Operands,
    mesh: &Mesh,
    call: &mut CallLabel,
    returns: &mut [Value],
) -> Result<Adoptions> {
    let (op, decision) = (spec.op, cache::decision(spec, operands, mesh)?);
    for (kind, refusal) in &decision.moves {
        match kind {
            Move::Gather if !decision.falls_back => scopes::check_gather(spec.name(), refusal, mesh)?,
            _ => scopes::check(spec.name(), *kind, refusal)?,
        }
    }
    let prints =
        || spec.quirks.prints && !in_backward() && !operands.shards().all(Shard::can_be_printed) && ffi::is_printing();
    if !decision.moves.is_empty() && prints() {
        return Err(Sharded::on(&operands[operands.len() - 1].tensor, mesh, &op.name)?.unprintable(&op.name));
    }
    if decision.communicates() {
        comm::note_communication();
    }
    let began = decision.falls_back.then(Instant::now);
    let adoptions = match &decision.route {
        Route::Local(run) => {
            if let Err(error) = local::run(spec, operands, mesh, run, call, returns) {
                // The kernel saw only this rank's values, such as its share of some indices, so other ranks may have no error.
                mesh.world().inputs().note_fault(format!("{}: {}", op.name, error.first_line()));
                return Err(error);
            }
            Adoptions::new()
        }
        Route::Unsharded => unsharded::run(spec, operands, mesh, call, returns)?,
    };
    if let Some(began) = began {
        mesh.world().recorder().fallback(&op.name, in_backward(), began);
    }
    Ok(adoptions)
}
