//! Runs a call as one device would: on replicated operands as they are, and on gathered copies of the others.

use std::sync::Arc;

use smallvec::SmallVec;
use tch::Tensor;

use super::gathered_view::gathered_base;
use super::labels::CallLabel;
use super::operands::{Adoptions, Operands};
use crate::divergence::Effect;
use crate::ffi::{self, Geometry, Value, Values, View};
use crate::layout::{Axes, Layout, strides};
use crate::ops::OpSpec;
use crate::parallel::fsdp;
use crate::tensor::{Shard, Sharded, Sharding, copy_as};
use crate::trace::Label;
use crate::{Error, Mesh, Result};

pub(super) fn run(
    spec: &OpSpec,
    operands: &Operands,
    mesh: &Mesh,
    call: &mut CallLabel,
    returns: &mut [Value],
) -> Result<Adoptions> {
    let (op, name) = (spec.op, call.label.op);
    let mut base = operands[0].shard.filter(|_| spec.quirks.view).cloned();
    // The tensors that stand in for written operands, by the operands' indices.
    let mut copies: SmallVec<[(usize, Tensor); 2]> = SmallVec::new();
    let mut arguments = operands.substitute(spec, |index, operand| {
        let Some(shard) = operand.shard else { return Ok(operand.value.clone()) };
        let resized = operand.written && spec.resizes;
        if shard.is_replicated() && !resized {
            return Ok(shard.local.clone());
        }
        let sharded = Sharded { shard: shard.clone(), geometry: operand.info.geometry() };
        check(spec, operands, &sharded)?;
        sharded.reduce(name)?;
        let whole = Layout::replicated(operand.info.shape(), mesh.sizes());
        let gathers = !sharded.layout().is_whole();
        if gathers && spec.quirks.view && index == 0 {
            return Ok(base.insert(gathered_base(name, &sharded, &operand.tensor, &whole)?).local.clone());
        }
        let mut tensor = if operand.written {
            sharded.local_as(name, &whole)?
        } else {
            fsdp::local_as(name, &fsdp::with_expression(sharded.clone(), &operand.tensor), &whole)?
        };
        if gathers && operand.overwrites_itself() {
            tensor = copy_as(&tensor, &sharded.geometry)?;
        } else if resized {
            // Other wrappers may hold this very tensor, or have been shown its memory.
            let dense = Geometry::dense(&whole.shape, &sharded.geometry.order());
            tensor = if shard.buffer.is_some() { copy_as(&tensor, &dense)? } else { ffi::alias(&tensor, None)? };
        }
        // libtorch reads the strides of dims of size 1 to choose its results' memory format, and a gather does not keep them.
        let Geometry { shape, strides, .. } = &sharded.geometry;
        if gathers && tensor.stride() != strides[..] && strides::equivalent(shape, &tensor.stride(), strides) {
            tensor = ffi::alias(&tensor.f_as_strided(&shape[..], &strides[..], None)?, None)?;
        }
        if operand.written && (gathers || resized) {
            copies.push((index, tensor.shallow_clone()));
        }
        Ok(tensor.into())
    })?;
    if op.random
        && let Some(index) = spec.generator
    {
        arguments[index] = Value::generator(&operands[0].tensor, mesh.world().next_key(&mut call.label))?;
    }
    let mut results = spec.call_plain(arguments)?;

    let sharding = match operands.shards().find(|shard| shard.sharding.uncut) {
        Some(shard) => shard.sharding.clone(),
        None => Sharding::new(mesh, &Layout::replicated(&[], mesh.sizes()), Axes::NONE),
    };
    let mut count = 0;
    let mut wrap = |local: &Value| {
        let index = count;
        count += 1;
        wrap(local.clone(), &sharding, base.as_ref(), &call.label.nth(index), call.effect.nth(index))
    };
    for (result, returned) in results.iter_mut().zip(&spec.returned) {
        *result = match (returned, result.view()) {
            (Some(index), _) => operands.arguments[*index].clone(),
            _ if spec.quirks.view && base.is_none() => continue,
            (_, View::List(items)) => Value::list(Some(result), &items.iter().map(&mut wrap).collect::<Values>()),
            _ => wrap(result),
        };
    }

    let mut resized = Adoptions::new();
    for (index, operand) in operands.iter().enumerate().filter(|(_, operand)| operand.written) {
        let Some(shard) = operand.shard else { continue };
        if let Some((_, copy)) = copies.iter().find(|(other, _)| *other == index) {
            let same = copy.size() == operand.info.shape() && (shard.buffer.is_some() || !op.reshapes_in_place);
            let Some(sharded) = operand.sharded().filter(|_| same) else {
                resized.push((operand.tensor.shallow_clone(), wrap(&copy.into()).to_tensor().unwrap_or_default()));
                continue;
            };
            sharded.store(&call.label, copy, &Layout::replicated(operand.info.shape(), mesh.sizes()))?;
        } else if shard.is_replicated() && shard.local().info().shape() != operand.info.shape() {
            // Some ops resize their target, and their schemas do not say so.
            resized.push((operand.tensor.shallow_clone(), wrap(&shard.local).to_tensor().unwrap_or_default()));
        }
    }
    ffi::deliver(results, returns);
    Ok(resized)
}

/// The replicated DTensor for a result that is a strided tensor; `base` is what it is a view of.
#[inline]
pub(super) fn wrap(
    local: Value,
    sharding: &Arc<Sharding>,
    base: Option<&Shard>,
    label: &Label,
    effect: Effect,
) -> Value {
    if !local.is_strided() {
        return local;
    }
    match base {
        Some(base) => base.view(local, sharding.clone(), effect).wrap(None),
        None => Shard::whole(local, sharding.clone(), label).wrap(None),
    }
}

/// Refuses what reaches past a tensor into its storage, where that storage is spread over the ranks.
fn check(spec: &OpSpec, operands: &Operands, sharded: &Sharded) -> Result<()> {
    let reaches = spec.quirks.reaches_storage.filter(|_| sharded.shard.buffer.is_some());
    if !reaches.is_some_and(|reaches| reaches(operands.arguments, sharded)) {
        return Ok(());
    }
    let reason = format!("it reaches into the storage of {}, which is spread over the ranks", sharded.describe());
    Err(Error::refused(&spec.op.name, reason, "Call it on full_tensor() or on a copy()"))
}
