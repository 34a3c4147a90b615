//! Runs a call on local tensors as its decision says.

use smallvec::SmallVec;
use tch::{Kind, Tensor};

use super::decision::{HALF, LocalRun, Output};
use super::gathered_view::gathered_base;
use super::labels::CallLabel;
use super::mismatches::annotated;
use super::operands::{Operand, Operands};
use super::shapes::{self, Form};
use crate::divergence::{Effect, Notes};
use crate::ffi::{self, Geometry, Value, Values};
use crate::layout::{Axes, Layout, Part};
use crate::ops::{self, KernelCall, OpSpec, Quirks};
use crate::parallel::fsdp;
use crate::tensor::{Shard, Sharded, conform, convert, movement, new_zeros};
use crate::trace::Label;
use crate::{Error, Mesh, Reduce, Result};

const KERNELS_KNOW_KINDS: &str = "a call that needs a kernel falls back unless tch knows its results' dtypes";

#[inline]
pub(super) fn run(
    spec: &OpSpec,
    operands: &Operands,
    mesh: &Mesh,
    run: &LocalRun,
    call: &mut CallLabel,
    results: &mut [Value],
) -> Result<()> {
    let op = call.label.op;
    for (operand, input) in operands.iter().zip(&run.inputs).filter(|(_, input)| !input.reduce.is_empty()) {
        if let Some(shard) = operand.shard {
            shard.reduce(op, operand.info.shape(), input.reduce)?;
        }
    }
    let mut gathered = None;
    if run.direct && !operands.iter().any(|operand| operands.overlaps_target(operand)) {
        let mut arguments = SmallVec::<[&Value; 16]>::from_iter(operands.arguments);
        for operand in operands.iter() {
            arguments[spec.tensors[operand.slot].0] = operand.local();
        }
        for (index, value) in &run.sizes {
            arguments[*index] = value;
        }
        spec.op.call_into(&arguments, results)?;
    } else {
        gathered = indirectly(spec, operands, mesh, run, &mut call.label, results)?;
    }

    if run.is_unproven && !run.idle {
        check_rule(spec, run, results)?;
    }
    let first = gathered.as_ref().or(operands[0].shard);
    let mut outputs = run.outputs.iter().zip(&run.choice.outputs).enumerate().peekable();
    let wrap = |mut local: Value, (index, (output, layout)): (usize, (&Output, &Layout))| {
        let terms = if output.narrows { local.to_tensor() } else { None };
        if let Some(terms) = &terms {
            local = terms.f_to_kind(Kind::Half)?.into();
        }
        conform_result(&mut local, output, first)?;
        let mut shard = shard_of(local, output, first, &call.label.nth(index), call.effect.nth(index));
        if let Some(terms) = &terms {
            shard.keep_wide_terms(terms)?;
        }
        if output.reduce {
            shard = reduced(op, shard, output, layout)?;
        }
        if output.broadcast {
            shard = broadcast(shard, layout)?;
        }
        Ok(shard.wrap(Some(&output.template)))
    };
    for (slot, result) in results.iter_mut().enumerate() {
        let mut next = || outputs.next_if(|(_, (output, _))| output.slot == slot);
        match (spec.returned[slot], &run.forms[slot]) {
            (Some(index), _) => {
                next();
                *result = operands.arguments[index].clone();
            }
            (None, Form::Tensor) => {
                if let Some(output) = next() {
                    *result = wrap(std::mem::replace(result, Value::none()), output)?;
                }
            }
            (None, Form::List) => {
                let items = result.items().iter().zip(std::iter::from_fn(next));
                let items = items.map(|(item, output)| wrap(item.clone(), output));
                *result = Value::list(None, &items.collect::<Result<Values>>()?);
            }
            // A kernel may fill in a gradient that nothing asked for.
            (None, Form::Constant(constant)) if result.tensor().is_some() => *result = constant.clone(),
            (None, Form::Constant(_)) => {}
        }
    }
    Ok(())
}

/// Moves the operands into place and runs the op or its kernel. Returns the gathered base, if a view needed one.
#[inline(never)]
fn indirectly(
    spec: &OpSpec,
    operands: &Operands,
    mesh: &Mesh,
    run: &LocalRun,
    label: &mut Label,
    results: &mut [Value],
) -> Result<Option<Shard>> {
    let mut gathered = None;
    if spec.quirks.view
        && !run.inputs[0].steps.is_empty()
        && let Some(base) = operands[0].sharded()
    {
        gathered = Some(gathered_base(label.op, &base, &operands[0].tensor, &run.choice.inputs[0])?);
    }
    let mut arguments = operands.substitute(spec, |index, operand| {
        let local = match (&gathered, &run.inputs[index]) {
            (Some(base), _) if index == 0 => base.local.clone(),
            (_, input) if input.steps.is_empty() && !input.zeroed => terms_of(operand, run)?,
            _ => prepare(label.op, operand, run, index, mesh)?,
        };
        let local = match local.tensor().filter(|it| run.widens && it.info().dtype() == HALF) {
            Some(narrow) => narrow.f_to_kind(Kind::Float)?.into(),
            None => local,
        };
        Ok(if operands.overlaps_target(operand) { local.to_tensor().unwrap_or_default().copy().into() } else { local })
    })?;
    for (index, value) in &run.sizes {
        arguments[*index] = value.clone();
    }

    if run.widens {
        spec.widen_dtype(&mut arguments);
    }

    let moved = (run.choice.writes_back || run.widens).then(|| arguments.clone());
    let computed = match run.choice.kernel {
        _ if run.idle => idle(spec, operands, mesh, run, label, &arguments[0])?,
        None => spec.call_plain(arguments)?,
        Some(_) => {
            let kernel = spec.kernel.expect("the entry has the kernel that its rule asks for");
            let kind = run.outputs[0].kind.expect(KERNELS_KNOW_KINDS);
            let mut site = KernelCall { op: spec.op, arguments, mesh, choice: &run.choice, kind, label };
            let first = moved.as_ref().map_or(operands[0].local(), |moved| &moved[0]);
            from_kernel(run, &kernel(&mut site)?, spec, first)?
        }
    };
    if let Some(moved) = moved {
        write_back(label, &Operands::of(spec, &moved), operands, mesh, run)?;
    }
    ffi::deliver(computed, results);
    Ok(gathered)
}

fn write_back(label: &Label, moved: &Operands, operands: &Operands, mesh: &Mesh, run: &LocalRun) -> Result<()> {
    for (index, operand) in operands.iter().enumerate() {
        if !operand.written {
            continue;
        }
        if !run.inputs[index].steps.is_empty() {
            // The copy may be a slice of the operand's own memory.
            let values = moved[index].tensor.copy();
            Sharded::on(&operand.tensor, mesh, label.op)?.store(label, &values, &run.choice.inputs[index])?;
        } else if run.widens && operand.info.dtype() == HALF {
            operand.local().to_tensor().unwrap_or_default().f_copy_(&moved[index].tensor)?;
        }
    }
    Ok(())
}

/// The operand's local tensor, or its wide terms for a call that takes those.
fn terms_of(operand: &Operand, run: &LocalRun) -> Result<Value> {
    let terms = operand.shard.filter(|_| run.widens).map(Shard::wide_terms).transpose()?.flatten();
    Ok(terms.map_or_else(|| operand.local().clone(), Value::from))
}

fn prepare(op: &'static str, operand: &Operand, run: &LocalRun, index: usize, mesh: &Mesh) -> Result<Value> {
    let (input, target) = (&run.inputs[index], &run.choice.inputs[index]);
    let (geometry, sharded) = (operand.info.geometry(), operand.sharded());
    let (order, label) = (geometry.order(), sharded.as_ref().map_or(Label::unchecked(op), |it| it.label(op)));
    let from_unit = match sharded.filter(|it| fsdp::applies_to(&it.shard) && !operand.written) {
        Some(sharded) => fsdp::from_unit(op, &fsdp::with_expression(sharded, &operand.tensor), target)?,
        None => None,
    };
    let mut moved = match from_unit {
        Some(gathered) => gathered,
        None => {
            let local = terms_of(operand, run)?.to_tensor().unwrap_or_default();
            movement::apply(&label, &local, &input.steps, &order, mesh)?
        }
    };
    // A slice of a dense tensor has gaps, and some kernels trust what one device would have given them to have none.
    if geometry.is_dense() {
        let offset = ffi::Info::of(&moved).map_or(0, |info| info.offset());
        moved = conform(&moved, &Geometry { offset, ..Geometry::dense(&moved.size(), &order) })?;
    }
    Ok(if input.zeroed { moved.f_zeros_like()? } else { moved }.into())
}

/// Gives a new local result the strides that its output promises.
#[inline(always)]
pub(super) fn conform_result(local: &mut Value, output: &Output, first: Option<&Shard>) -> Result<()> {
    let is_view_of_first = output.is_view && first.is_some();
    if !is_view_of_first && !output.local.has_strides_of(local) {
        *local = conform(&local.to_tensor().unwrap_or_default(), &output.local)?.into();
    }
    Ok(())
}

/// The shard for a local result that [conforms](conform_result). `first` is the first operand, or its gathered copy.
#[inline(always)]
pub(super) fn shard_of(local: Value, output: &Output, first: Option<&Shard>, label: &Label, effect: Effect) -> Shard {
    let sharding = output.sharding.clone();
    match first.filter(|_| output.is_view) {
        Some(base) => base.view(local, sharding, effect),
        None => Shard::fresh(local, sharding, output.pending, output.template.elements, label),
    }
}

/// A result of one element with its reductions done. If the ranks have reduced different tensors, it has a pending mismatch.
fn reduced(op: &'static str, shard: Shard, output: &Output, layout: &Layout) -> Result<Shard> {
    // A view's memory has other tensors, which would not share the mismatch.
    if layout.is_mixed() || output.is_view || !shard.sharding.unsplit {
        shard.reduce(op, &layout.shape, Axes::ALL)?;
        return Ok(shard);
    }
    Ok(match shard.reduce_term(op, &layout.shape)? {
        None => shard,
        mismatch => annotated(shard, output.template.elements, Notes { mismatch, ..Notes::default() }),
    })
}

/// A result of one element, on the other ranks too along the axes where the owner of a row had it.
fn broadcast(shard: Shard, layout: &Layout) -> Result<Shard> {
    let sharded = Sharded { shard, geometry: Geometry::contiguous(&layout.shape) };
    let target = sharded
        .layout()
        .map(|_, part| if part.owner().is_some_and(|it| !it.is_stage) { Part::Replicate } else { part });
    Ok(convert::moved(&sharded, &target, Axes::NONE)?.shard)
}

/// Refuses local results that do not have the shapes which an unproven rule promised. Wrapping one would let readers
/// past its memory.
fn check_rule(spec: &OpSpec, run: &LocalRun, results: &[Value]) -> Result<()> {
    let tensors = |slot: usize| results[slot].items().iter().filter_map(Value::tensor);
    let made = (0..results.len()).filter(|&slot| !matches!(run.forms[slot], Form::Constant(_))).flat_map(tensors);
    let Some((made, output)) = made.zip(&run.outputs).find(|(made, output)| made.size() != output.local.shape[..])
    else {
        return Ok(());
    };
    let (made, promised) = (made.size(), &output.local.shape);
    if !spec.registered {
        let reason = format!("its result has the shape {made:?}, which depends on values that the other stages lack");
        return Err(Error::refused(&spec.op.name, reason, "Call it on full_tensor()"));
    }
    let reason = format!("the rule from register_rule is false: a local result has shape {made:?}, not {promised:?}");
    Err(Error::refused(&spec.op.name, reason, "Give each dim of the result the letter of the dim that it follows"))
}

/// The results of a rank that holds nothing: empty shards, and terms that leave a reduction as it is.
fn idle(
    spec: &OpSpec,
    operands: &Operands,
    mesh: &Mesh,
    run: &LocalRun,
    label: &mut Label,
    first: &Value,
) -> Result<Values> {
    if let Some(rule) = &run.probe {
        shapes::check_numbers(spec, operands, rule)?;
    }
    // The stream goes on as it does where the kernel runs.
    if spec.op.random && run.choice.kernel.is_some() {
        mesh.world().next_key(label);
    }
    // A number on the CPU may stand beside tensors on a GPU.
    let like = operands.iter().find(|it| it.tensor.device().is_cuda()).unwrap_or(&operands[0]);
    let device = spec.device.map(|index| &operands.arguments[index]).filter(|_| run.is_absent);
    let neutral = |(output, layout): (&Output, &Layout)| {
        let op = layout.partials().next().map_or(Reduce::Sum, |(_, op)| op);
        let neutral = match output.kind.filter(|_| device.is_none()) {
            Some(kind) => ops::identity(op, &output.local.shape, kind, like.tensor.device())?,
            None => new_zeros(like.local(), &output.local.shape, output.dtype, device)?,
        };
        let base = first.tensor().filter(|_| spec.quirks.view);
        Ok((output.slot, if let Some(base) = base { with_marks(neutral, &base, &spec.quirks)? } else { neutral }))
    };
    let neutrals =
        run.outputs.iter().zip(&run.choice.outputs).map(neutral).collect::<Result<Vec<(usize, Tensor)>>>()?;
    let result = |(slot, form): (usize, &Form)| {
        let mut mine = neutrals.iter().filter(|(other, _)| *other == slot).map(|(_, neutral)| neutral);
        match form {
            Form::Tensor => mine.next().into(),
            Form::List => Value::tensor_list(mine),
            Form::Constant(constant) => constant.clone(),
        }
    };
    Ok(run.forms.iter().enumerate().map(result).collect())
}

/// `neutral`, lazily conjugated or negated as this view of `base` is. libtorch picks its next ops by those marks.
fn with_marks(mut neutral: Tensor, base: &Tensor, quirks: &Quirks) -> Result<Tensor> {
    if base.f_is_conj()? != quirks.conjugates {
        neutral = neutral.f_internal_conj()?;
    }
    Ok(if base.f_is_neg()? != quirks.negates { neutral.f_internal_neg_view()? } else { neutral })
}

/// A kernel's results in the op's dtypes, with the result of an in-place op written to its target.
fn from_kernel(run: &LocalRun, tensors: &[Tensor], spec: &OpSpec, first: &Value) -> Result<Values> {
    let mut results: Values = SmallVec::from_elem(Tensor::new().into(), run.forms.len());
    for output in &run.outputs {
        let tensor = &tensors[output.slot];
        match spec.returned[output.slot].and(first.to_tensor()) {
            Some(mut written) => written.f_copy_(tensor)?,
            None => results[output.slot] = tensor.f_to_kind(output.kind.expect(KERNELS_KNOW_KINDS))?.into(),
        }
    }
    Ok(results)
}
