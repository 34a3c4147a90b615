//! Chooses the calls of a closure that are [recorded](super::recording).

use tch::Tensor;

use super::absent::AbsentCall;
use super::lazy::{Lazy, PassId, Writer, compute};
use super::recording::{Call, sign_of_writes};
use super::running::{Pipeline, running};
use super::turn::Hazard;
use crate::ffi::{self, Info, Value, Values, View};
use crate::graph::CallModes;
use crate::layout::Part;
use crate::parallel::recompute;
use crate::tensor::{Callee, RecordedCall, Shard, deferred};
use crate::{Mesh, Result};

/// The results of a call, if it is to run in a later pass. Otherwise all its operands have values when this returns.
pub(crate) fn record(callee: &Callee, arguments: &[Value]) -> Result<Option<Values>> {
    let Some(pipeline) = running().filter(|_| ffi::is_observed()) else { return Ok(None) };
    let operands = || arguments.iter().flat_map(Value::items).filter_map(Value::tensor);
    if pipeline.is_recording()
        && let Some(stage) = operands().filter_map(|it| stage_of(&pipeline, &it)).max()
        && stage >= pipeline.place().1
        && let Some(results) = try_to_record(&pipeline, stage, callee, arguments)?
    {
        return Ok(Some(results));
    }
    operands().try_for_each(|it| compute(&it))?;
    Ok(None)
}

pub(super) fn stage_of(pipeline: &Pipeline, tensor: &Tensor) -> Option<usize> {
    let stage = |mesh: &Mesh, parts: &[Part]| {
        let owner = (*mesh == pipeline.mesh).then(|| parts[pipeline.axis].owner())?;
        owner.filter(|it| it.is_stage).map(|it| it.stage(pipeline.place().1))
    };
    match (Info::of(tensor)?.payload::<Shard>(), Lazy::of(tensor)) {
        (Some(shard), _) => stage(&shard.sharding.mesh, &shard.sharding.parts),
        (None, Some(lazy)) => Some(lazy.stage),
        (None, None) => deferred::place_of(tensor).and_then(|place| stage(&place.mesh, &place.layout.parts)),
    }
}

/// `None` if the program could tell that the call runs later.
fn try_to_record(pipeline: &Pipeline, stage: usize, callee: &Callee, arguments: &[Value]) -> Result<Option<Values>> {
    let (world, chunk) = (pipeline.mesh.world(), stage / pipeline.place().1);
    let pass: PassId = (pipeline.running.borrow().index, chunk);
    let recorded = RecordedCall::new(callee.clone(), arguments, |_, operand| kept(operand))?;
    if recorded.inputs.iter().any(|it| pipeline.footprints.borrow().is_gradient(it)) {
        return Ok(None);
    }
    let absent = pipeline.absent_calls.get(&recorded, arguments, world)?;
    let Some(absent) = absent.filter(|it| can_wait(pipeline, &recorded.inputs, it, pass, stage)) else {
        return Ok(None);
    };
    for lazy in recorded.inputs.iter().filter_map(Lazy::of) {
        lazy.writer.lock().take_if(|it| *it != pass);
    }

    let mut made = Vec::new();
    let mut result_for = |index: usize, result: &Tensor| {
        if let Some(operand) = absent.operand_that_is(result) {
            return Ok(recorded.inputs[operand].shallow_clone());
        }
        let writer = match absent.base_of(result) {
            Some(base) => Lazy::of(&recorded.inputs[base]).map_or_else(Writer::default, |it| it.writer.clone()),
            None => Writer::new(Some(pass).into()),
        };
        let lazy = Lazy::like(result, &pipeline.mesh, stage, writer, take_turn)?;
        made.push((index, lazy.shallow_clone()));
        Ok(lazy)
    };
    let results = ffi::unobserved(|| map_tensors(&absent.results, &mut result_for))?;

    let plain = recorded.inputs.iter().filter(|it| is_plain(it) && !ffi::is_fake_mode());
    let plain = ffi::unobserved(|| plain.map(|it| (it.shallow_clone(), sign_of_writes(it))).collect());
    let position = *world.stream().lock();
    world.stream().lock().skip(absent.draws);
    let mut running = pipeline.running.borrow_mut();
    recorded.inputs.iter().for_each(|it| running.reads.insert(it));
    let (modes, scope, draws) = (CallModes::current(), recompute::current_scope(), (position, absent.draws));
    running.recording.push(chunk, Call { recorded, stage, results: made, modes, scope, draws, plain });
    Ok(Some(results))
}

/// A call may write only what its own pass has made and has shown to no other. And it may take no view of another stage's tensor,
/// since that could become a view of its copy.
fn can_wait(pipeline: &Pipeline, operands: &[Tensor], call: &AbsentCall, pass: PassId, stage: usize) -> bool {
    let is_own = |operand: &Tensor| Lazy::of(operand).is_some_and(|it| *it.writer.lock() == Some(pass));
    let results = call.results.iter().flat_map(Value::items).filter_map(Value::tensor);
    operands.iter().enumerate().all(|(index, operand)| !call.writes(index) || is_own(operand))
        && results.filter_map(|it| call.base_of(&it)).all(|base| stage_of(pipeline, &operands[base]) == Some(stage))
}

/// `results` with each tensor replaced. `f` gets its index among the flattened results.
fn map_tensors(results: &[Value], f: &mut impl FnMut(usize, &Tensor) -> Result<Tensor>) -> Result<Values> {
    let mut count = 0;
    let mut map = |item: &Value| {
        count += 1;
        item.tensor().map_or_else(|| Ok(item.clone()), |tensor| f(count - 1, &tensor).map(Value::from))
    };
    let map = |result: &Value| match result.view() {
        View::List(items) => Ok(Value::list(Some(result), &items.iter().map(&mut map).collect::<Result<Values>>()?)),
        _ => map(result),
    };
    results.iter().map(map).collect()
}

/// An operand as a later pass can read it.
fn kept(operand: &Tensor) -> Result<Tensor> {
    if Lazy::waiting(operand)?.is_none() {
        ffi::realize(operand)?;
    }
    Ok(if is_plain(operand) && ffi::borrows_memory(operand) { operand.copy() } else { operand.shallow_clone() })
}

fn is_plain(tensor: &Tensor) -> bool {
    Info::of(tensor).is_some_and(|it| it.is_strided() && !it.is_wrapper())
}

fn take_turn() -> Result<()> {
    running().map_or(Ok(()), |pipeline| pipeline.take_turn(Hazard::Unrecordable))
}
