//! The fast path of most ops: a call that moves no data runs on its local tensors without being boxed.
//!
//! No scope refuses such a call and no trace shows it, so neither is asked. Any other call goes to [`Low`].
//!
//! An op has it if the table allows that, and if `ffi/cpp/unboxed.cpp` names an op with the same signature. A signature there has at
//! most eight arguments and no list of tensors, and returns only tensors.

use std::mem::replace;

use parking_lot::ReentrantMutexGuard;

use super::decision::{FastPath, Route};
use super::keys::Low;
use super::operands::Operands;
use super::{cache, labels, local, mismatches, unsharded};
use crate::divergence::Effect;
use crate::ffi::{Handler, Op, Unboxed, UnboxedHandler, Value, deliver};
use crate::ops::Quirks;
use crate::parallel::fsdp;
use crate::parallel::recompute::{has_layers, is_recording};
use crate::rules::{Algebra, Number};
use crate::tensor::{LabelBuilder, Shard};
use crate::trace::Label;
use crate::{Result, World};

pub(super) struct FastPaths;

impl UnboxedHandler for FastPaths {
    type Known = Quirks;

    #[inline]
    fn handle(quirks: &Quirks, call: &mut Unboxed, results: &mut [Value]) -> Result<()> {
        if !is_recording() && run(quirks, call, results)? { Ok(()) } else { boxed(call, results) }
    }
}

#[inline(never)]
fn boxed(call: &Unboxed, results: &mut [Value]) -> Result<()> {
    let mut arguments = call.boxed();
    if !Low::handle(call.op, &mut arguments, results)? {
        deliver(call.op.call(arguments)?, results);
    }
    Ok(())
}

/// Whether the boxed path would do nothing with this operand but pass its local tensor to the kernel.
#[inline]
fn is_ordinary(shard: &Shard, op: &Op) -> bool {
    shard.is_current()
        && !shard.memory.affects_reads()
        && !shard.memory.has_untaken_writes()
        && (op.view || !shard.memory.history.has_details())
        && !fsdp::applies_to(shard)
}

/// The DTensors of a call, as far as the fast path needs them.
pub(super) struct Wrappers<'a> {
    pub first: &'a Shard,
    /// The first argument's shard, if that is a DTensor.
    pub own: Option<&'a Shard>,
}

/// Completes the call's key, and puts the local tensors in the wrappers' places. `None` if the call has no fast path.
///
/// It takes the `lock` if a reduction is pending, which another thread could otherwise do before the kernel runs.
#[inline(always)]
pub(super) fn write_key<'a>(
    call: &mut Unboxed<'a>,
    lock: &mut Option<ReentrantMutexGuard<'a, ()>>,
) -> Option<Wrappers<'a>> {
    let (op, mut first) = (call.op, None);
    for position in 0..op.arguments.len() {
        let Some(shard) = call.wrapper::<Shard>(position) else { continue };
        let shard = shard.filter(|it| is_ordinary(it, op))?;
        let (at, first) = *first.get_or_insert((position, shard));
        let overlaps = position != at && op.arguments[at].written && shard.shares_buffer(first);
        let may_begin_region = has_layers() && shard.memory.name().is_variable();
        if shard.sharding.mesh != first.sharding.mesh || overlaps || may_begin_region {
            return None;
        }
        if lock.is_none() && !shard.pending().is_empty() {
            *lock = Some(shard.sharding.mesh.world().lock());
        }
        call.replace_tensor(position, &shard.local);
        call.add_word(shard.sharding.id << 3 | position as i64);
        call.add_word(shard.pending().0 as i64);
    }
    // The op comes last, so it can be read off any key, and it says how to read the rest.
    let numbers = call.numbers().iter().fold(0, |bits, &number| bits << 2 | Number::of(Some(number)) as usize);
    call.add_word((op.index << 32 | numbers) as i64);
    let (position, first) = first?;
    Some(Wrappers { first, own: Some(first).filter(|_| position == 0) })
}

/// False if the call has no fast path.
#[inline]
fn run(quirks: &Quirks, call: &mut Unboxed, results: &mut [Value]) -> Result<bool> {
    let (op, mut lock) = (call.op, None);
    let Some(Wrappers { first, own }) = write_key(call, &mut lock) else { return Ok(false) };
    let (world, in_place) = (first.sharding.mesh.world(), op.arguments[0].written);
    if world.checking() || in_place && own.is_some_and(Shard::is_view) {
        return Ok(false);
    }
    let Some(key) = call.words() else { return Ok(false) };
    let Some(path) = cache::fast_path(key, || find(op, &call.boxed()))? else { return Ok(false) };

    // A view needs no fingerprint, since it shares its base's memory.
    let (label, effect) = match quirks.view {
        true => (Label::unchecked(&op.name), Effect::of_view(quirks.algebra, path.options)),
        false => label(quirks, call, world, own, path.options)?,
    };
    call.run(path.sizes.as_ref().map(|(position, sizes)| (*position, &sizes[..])), results)?;
    if in_place {
        if let Some(own) = own {
            own.record_write(&label, effect, || unreachable!("it is no view"))?;
        }
        return Ok(true);
    }
    for (index, result) in results.iter_mut().enumerate() {
        let (label, effect) = (label.nth(index), effect.nth(index));
        *result = match &path.run {
            None => unsharded::wrap(
                replace(result, Value::none()),
                &first.sharding,
                own.filter(|_| quirks.view),
                &label,
                effect,
            ),
            Some(run) => {
                let output = &run.outputs[index];
                local::conform_result(result, output, own)?;
                local::shard_of(replace(result, Value::none()), output, own, &label, effect)
                    .wrap(Some(&output.template))
            }
        };
    }
    Ok(true)
}

/// This must give what `CallLabel::of` gives, since another rank may take the other path. `own` is the first argument's shard.
#[inline(always)]
pub(super) fn label(
    quirks: &Quirks,
    call: &Unboxed,
    world: &World,
    own: Option<&Shard>,
    options: u64,
) -> Result<(Label, Effect)> {
    let (op, algebra) = (call.op, quirks.algebra);
    let mut builder = LabelBuilder::new(world, &op.name);
    let unread = algebra == Algebra::Constant || op.arguments[0].written && (own.is_none() || algebra == Algebra::Same);
    if let Some(own) = own.filter(|_| unread) {
        builder.add_target(own);
    }
    for position in usize::from(unread)..op.arguments.len() {
        if let Some(Some(shard)) = call.wrapper::<Shard>(position) {
            builder.add(shard, shard.fingerprint(|| unreachable!("its history has no details")));
        } else if let Some(plain) = call.plain(position) {
            builder.add_plain(&plain);
        }
    }
    builder.finish(algebra, options, call.numbers())
}

#[cold]
fn find(op: &'static Op, arguments: &[Value]) -> Result<Option<FastPath>> {
    let spec = cache::spec(op);
    let (operands, options) = (Operands::of(&spec, arguments), labels::hash_options(&spec, arguments));
    // The result gets notes.
    if spec.quirks.algebra == Algebra::Multiple && mismatches::is_uniform(&operands[0].info) {
        return Ok(None);
    }
    if operands.replicated() {
        return Ok(Some(FastPath { run: None, options, sizes: None }));
    }
    let Some(mesh) = operands.mesh(op)?.filter(|_| !spec.registered) else { return Ok(None) };
    let decision = cache::decision(&spec, &operands, mesh)?;
    let Route::Local(run) = &decision.route else { return Ok(None) };
    let reduces =
        run.inputs.iter().any(|it| !it.reduce.is_empty()) || run.outputs.iter().any(|it| it.reduce || it.broadcast);
    if !decision.moves.is_empty() || !run.direct || reduces || run.outputs.len() != op.returns.len() {
        return Ok(None);
    }
    let sizes = match &run.sizes[..] {
        [] => None,
        [(position, sizes)] if spec.size == Some(*position) && !op.arguments[*position].spelling.ends_with('?') => {
            Some((*position, sizes.items().iter().filter_map(Value::int).collect()))
        }
        _ => return Ok(None),
    };
    Ok(Some(FastPath { run: Some(run.clone()), options, sizes }))
}
