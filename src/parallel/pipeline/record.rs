//! Chooses the calls of a closure that are [recorded](super::recording).

use std::sync::Arc;

use tch::Tensor;

use super::absent::AbsentCall;
use super::lazy::{Lazy, PassId, compute, has_lazy};
use super::recording::Call;
use super::running::{Pipeline, running};
use super::turn::Hazard;
use crate::Result;
use crate::ffi::{self, Info, Value, Values, View};
use crate::graph::CallModes;
use crate::parallel::recompute;
use crate::tensor::{Callee, RecordedCall, Shard};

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
    if has_lazy(arguments) {
        operands().try_for_each(|it| compute(&it))?;
    }
    Ok(None)
}

fn stage_of(pipeline: &Pipeline, tensor: &Tensor) -> Option<usize> {
    let Some(shard) = Info::of(tensor)?.payload::<Shard>() else { return Some(Lazy::of(tensor)?.stage) };
    let parts = (shard.sharding.mesh == pipeline.mesh).then_some(&shard.sharding.parts)?;
    parts[pipeline.axis].owner().filter(|it| it.is_stage).map(|it| it.stage(pipeline.place().1))
}

/// `None` if the program could tell that the call runs later.
fn try_to_record(pipeline: &Pipeline, stage: usize, callee: &Callee, arguments: &[Value]) -> Result<Option<Values>> {
    let (world, chunk) = (pipeline.mesh.world(), stage / pipeline.place().1);
    let pass: PassId = (pipeline.running.borrow().index, chunk);
    let recorded = RecordedCall::new(callee.clone(), arguments, |_, operand| kept(operand))?;
    let has_generator = arguments.iter().any(|it| matches!(it.view(), View::Other));
    if has_generator || recorded.inputs.iter().any(|it| pipeline.footprints.borrow().is_gradient(it)) {
        return Ok(None);
    }
    let Some(absent) = AbsentCall::of(&recorded, world)? else { return Ok(None) };

    // A call may write only what its own pass has made, and has not shown to another.
    let writers = Vec::from_iter(recorded.inputs.iter().map(|it| Lazy::of(it).map(|it| it.writer.clone())));
    let is_own = |operand: usize| writers[operand].as_ref().is_some_and(|it| *it.lock() == Some(pass));
    if (0..writers.len()).any(|operand| absent.writes(operand) && !is_own(operand)) {
        return Ok(None);
    }
    // A view must not become one of its base's copy on another stage.
    let is_elsewhere = |base: usize| stage_of(pipeline, &recorded.inputs[base]) != Some(stage);
    let mut results = absent.results.iter().flat_map(Value::items).filter_map(Value::tensor);
    if results.any(|it| absent.base_of(&it).is_some_and(is_elsewhere)) {
        return Ok(None);
    }
    for writer in writers.iter().flatten() {
        writer.lock().take_if(|it| *it != pass);
    }

    let (mut lazy, mut index) = (Vec::new(), 0);
    let mut result_for = |item: &Value| {
        index += 1;
        let Some(model) = item.tensor() else { return Ok(item.clone()) };
        if let Some(operand) = absent.operand_that_is(&model) {
            return Ok(Value::from(&recorded.inputs[operand]));
        }
        let writer = absent
            .base_of(&model)
            .map_or_else(|| Arc::new(Some(pass).into()), |base| writers[base].clone().unwrap_or_default());
        let tensor = Lazy::like(&model, &pipeline.mesh, stage, writer, make_recorded_calls)?;
        lazy.push((index - 1, tensor.shallow_clone()));
        Ok(tensor.into())
    };
    let result_for = |result: &Value| match result.view() {
        View::List(items) => {
            Ok(Value::list(Some(result), &items.iter().map(&mut result_for).collect::<Result<Values>>()?))
        }
        _ => result_for(result),
    };
    let results =
        ffi::unobserved(|| ffi::eagerly(|| absent.results.iter().map(result_for).collect::<Result<Values>>()))?;

    let position = *world.stream().lock();
    world.stream().lock().skip(absent.draws);
    let mut running = pipeline.running.borrow_mut();
    recorded.inputs.iter().for_each(|it| running.reads.insert(it));
    let (modes, scope, draws) = (CallModes::current(), recompute::current_scope(), (position, absent.draws));
    running.recording.push(chunk, Call { recorded, stage, results: lazy, modes, scope, draws });
    Ok(Some(results))
}

/// An operand as a later pass can read it.
fn kept(operand: &Tensor) -> Result<Tensor> {
    if Lazy::of(operand).is_none_or(|it| !it.is_waiting()) {
        ffi::realize(operand)?;
    }
    let is_plain = Info::of(operand).is_some_and(|it| it.is_strided() && !it.is_wrapper());
    let is_borrowed = is_plain && ffi::borrows_memory(operand);
    Ok(if is_borrowed { operand.copy() } else { operand.shallow_clone() })
}

fn make_recorded_calls() -> Result<()> {
    running().map_or(Ok(()), |pipeline| pipeline.take_turn(Hazard::Unrecordable))
}
