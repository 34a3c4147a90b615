//! Records a call for [recomputation](crate::parallel::recompute), unless a replay would communicate or could give other values.

use super::operands::{Operand, Operands, realize_all};
use super::{cache, call};
use crate::ffi::autograd::{grad_enabled, in_backward};
use crate::ffi::{self, Info, Op, Value, deliver};
use crate::ops::OpSpec;
use crate::parallel::recompute::{Call, Input, Mark, Tape};
use crate::rules::Algebra;
use crate::tensor::{Callee, Pending, RecordedCall, Shard};
use crate::{Result, comm};

/// Runs a call that may be in a region, or begin or end one.
pub(super) fn handle(tape: &mut Tape, op: &'static Op, arguments: &mut [Value], returns: &mut [Value]) -> Result<bool> {
    let (spec, was_open) = (cache::spec(op), tape.is_open());
    let variable = if in_backward() { None } else { Operands::of(&spec, arguments).iter().find_map(marked) };
    match variable {
        Some((variable, layer)) if grad_enabled() => tape.note_variable(variable, layer),
        Some((_, layer)) => tape.note_variable_without_grad(layer),
        None if in_backward() => tape.leave_layer(),
        None => {}
    }
    if was_open && !tape.is_open() {
        // The call that ends a layer may be that layer's own update of a variable which it shares.
        for operand in Operands::of(&spec, arguments).iter().filter(|it| it.written) {
            tape.before_write(&operand.tensor)?;
        }
    }
    if !tape.is_open() || in_backward() {
        return call::run(op, arguments, returns);
    }
    realize_all(arguments)?;

    let operands = Operands::of(&spec, arguments);
    // A region that nothing has ended must not record a whole evaluation.
    let is_wanted = variable.is_none() || grad_enabled();
    let call = if is_wanted && is_replayable(&spec, &operands) { Some(record(tape, &spec, &operands)?) } else { None };
    for operand in operands.iter().filter(|it| it.written) {
        tape.before_write(&operand.tensor)?;
    }
    let pending = Vec::from_iter(operands.shards().map(Shard::pending));
    let stream = operands.mesh(op)?.map(|mesh| (mesh.world().clone(), *mesh.world().stream().lock()));
    drop(operands);

    let (is_handled, communicated) = comm::communicates(|| call::run(op, arguments, returns));
    if !is_handled? {
        deliver(op.call(arguments.iter().cloned().collect())?, returns);
    }
    let operands = Operands::of(&spec, arguments);
    let communicated = note_reductions(tape, &operands, &pending)? || communicated;
    let stream = stream.filter(|(world, then)| *world.stream().lock() != *then);
    // Any other draw came from a generator that all threads share.
    let has_own_draws = stream.is_some() || !spec.draws(arguments);
    // A view of what is saved anyway costs no memory.
    let saves_memory =
        |call: &RecordedCall<Input>| !spec.quirks.view || call.inputs.iter().any(|it| it.node.has_recipe());
    if let Some(recorded) = call.filter(|call| !communicated && has_own_draws && saves_memory(call)) {
        let versions = (0..returns.len()).map(|result| version_to_come(&spec, arguments, result));
        tape.record(
            Call { recorded, stream, grad_enabled: grad_enabled() },
            returns.iter().zip(versions).flat_map(|(all, at)| all.items().iter().map(move |it| (it, at))),
        );
    }
    Ok(true)
}

/// The identity and the recomputed layer of an operand that is a marked variable.
fn marked(operand: &Operand) -> Option<(usize, Option<usize>)> {
    let mark = operand.info.is_wrapper().then(|| Mark::of(&operand.tensor))??;
    Some((operand.info.identity(), mark.layer))
}

/// Whether the results follow from the values of the operands, as far as can be told before the call.
fn is_replayable(spec: &OpSpec, operands: &Operands) -> bool {
    let OpSpec { op, quirks, .. } = spec;
    // tch and other programs fill new plain tensors through their pointers, which no op shows.
    let reads_no_values = operands.iter().all(|it| it.info.is_number()) || quirks.algebra == Algebra::Constant;
    let is_of_plain = operands.shards().next().is_none();
    op.is_builtin()
        && !(op.composite || spec.resizes || quirks.reaches_storage.is_some())
        && !(is_of_plain && (reads_no_values || spec.draws(operands.arguments)))
        && operands.iter().all(|it| it.info.is_strided())
}

fn record(tape: &mut Tape, spec: &OpSpec, operands: &Operands) -> Result<RecordedCall<Input>> {
    let has_dtensor = operands.shards().next().is_some();
    RecordedCall::new(Callee::Op(spec.op), operands.arguments, |index, operand| {
        let is_plain = Info::of(operand).is_some_and(|info| !info.is_wrapper());
        let node = if is_plain && has_dtensor { tape.read_plain(operand)? } else { tape.read(operand)? };
        Ok(Input { node, written: spec.tensors.contains(&(index, true)) })
    })
}

/// Has the operands saved that the call reduced in place, so that a replay lacks those reductions. True if it also wrote one of
/// them, which a replay would then reduce again. `before` has what was pending in each DTensor.
fn note_reductions(tape: &mut Tape, operands: &Operands, before: &[Pending]) -> Result<bool> {
    let shards = operands.iter().filter_map(|it| Some((it, it.shard?))).zip(before);
    let reduced = shards.filter(|((_, shard), before)| shard.pending() != **before).map(|((operand, _), _)| operand);
    let (written, read): (Vec<&Operand>, Vec<_>) = reduced.partition(|it| it.written);
    for operand in read {
        tape.note_reduced(&operand.tensor)?;
    }
    Ok(!written.is_empty())
}

/// Autograd counts a write, and gives a view its base's counter, only once the call has returned to it.
fn version_to_come(spec: &OpSpec, arguments: &[Value], result: usize) -> i64 {
    let version = |argument: usize| arguments[argument].tensor().map_or(0, |it| ffi::version(&it));
    match spec.returned[result] {
        Some(argument) => version(argument) + 1,
        None if spec.op.view => version(0),
        None => 0,
    }
}
