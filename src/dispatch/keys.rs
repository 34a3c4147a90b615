//! What runs at the dispatch keys.

use smallvec::SmallVec;

use super::labels::CallLabel;
use super::operands::{Operand, Operands, realize_all};
use super::{cache, call, forms, reads, recording};
use crate::ffi::autograd::{grad_enabled, in_backward};
use crate::ffi::{self, Handler, Op, TopHandler, Type, Value, deliver, eagerly};
use crate::ops::{OpSpec, Override};
use crate::parallel::pipeline::{self, Access};
use crate::parallel::recompute;
use crate::rules::Algebra;
use crate::tensor::Callee;
use crate::trace::Label;
use crate::{Result, graph};

/// Above all else, for a call with an operand that one rank owns. It sends the operands to one stage. All calls of a step that is
/// being traced come here too, as do those of a pipeline's closure.
pub(super) struct Top;

impl Handler for Top {
    fn handle(op: &'static Op, arguments: &mut [Value], returns: &mut [Value]) -> Result<bool> {
        if let Some(results) = graph::trace_call(&Callee::Op(op), arguments) {
            return Ok(deliver(results?, returns));
        }
        let spec = cache::spec(op);
        let mut operands = Operands::of(&spec, arguments);
        if in_backward() {
            for operand in operands.iter() {
                if let Some(origin) = operand.shard.and_then(|shard| shard.memory.origin()) {
                    origin.refresh(&operand.tensor)?;
                }
            }
        } else if ffi::is_observed() {
            let accesses = operands.iter().map(|it| (&*it.tensor, access(&spec, arguments, it)));
            pipeline::before_call(&SmallVec::<[_; 4]>::from_iter(accesses))?;
            drop(operands);
            // Its result is where its first operand is, so only the ops that it is made of can be recorded.
            if spec.quirks.takes_form_of_second {
                return Ok(false);
            }
            if deliver(pipeline::record(&Callee::Op(op), arguments)?, returns) {
                return Ok(true);
            }
            operands = Operands::of(&spec, arguments);
        } else if reads_number(&spec) {
            pipeline::before_reading_number(&operands[0].tensor)?;
        }
        if !spec.colocates() || !operands.shards().any(|it| it.sharding.has_owner) {
            return Ok(false);
        }
        if operands.iter().any(|it| it.info.is_wrapper() && it.shard.is_none()) {
            drop(operands);
            realize_all(arguments)?;
            operands = Operands::of(&spec, arguments);
        }
        if operands.len() < 2 {
            return Ok(false);
        }
        let (places, tensors): (SmallVec<[_; 4]>, SmallVec<[_; 4]>) =
            operands.iter().map(|it| ((spec.tensors[it.slot].0, it.item), (&*it.tensor, it.written))).unzip();
        let copies = ffi::unobserved(|| pipeline::colocate(spec.name(), &tensors))?;
        drop(tensors);
        drop(operands);
        for (index, copy) in copies {
            let (position, item) = places[index];
            arguments[position] = arguments[position].with_item(item, copy.into());
        }
        Ok(false)
    }
}

impl TopHandler for Top {
    fn finish_number(op: &'static Op, returns: &mut [Value]) -> Result<()> {
        let spec = cache::spec(op);
        // Casts, copies and `zeros_like` stay beside their operand, since variables and an optimizer's state are made by them.
        let computes = !matches!(spec.quirks.algebra, Algebra::Cast | Algebra::Same | Algebra::Constant);
        if !(computes && has_own_kernel(&spec)) {
            return Ok(());
        }
        for (result, _) in returns.iter_mut().zip(&spec.returned).filter(|(_, argument)| argument.is_none()) {
            if let Some(tensor) = result.to_tensor()
                && let Some(replicated) = pipeline::replicate_number(&tensor)?
            {
                *result = replicated.into();
            }
        }
        Ok(())
    }
}

/// False for a view, and for an op that is made of others which come to the top key themselves.
fn has_own_kernel(spec: &OpSpec) -> bool {
    let is_overridden = matches!(spec.overrider, Some(Override::Compute(_) | Override::Backward(_)));
    !spec.quirks.view && (!spec.op.composite || is_overridden)
}

/// Whether this is one of the ops by which tch gets a tensor's values for the program.
fn reads_number(spec: &OpSpec) -> bool {
    spec.quirks.prints
        && (spec.quirks.algebra == Algebra::Same || spec.op.returns.iter().all(|it| it.ty != Type::Tensor))
}

fn access(spec: &OpSpec, arguments: &[Value], operand: &Operand) -> Access {
    match operand.written && spec.writes(arguments) {
        true if spec.quirks.also_writes.is_empty() => Access::Write,
        true => Access::Statistics,
        false if has_own_kernel(spec) => Access::Read,
        false => Access::Pass,
    }
}

/// Above autograd, where an override can take an op before autograd takes it apart.
pub(super) struct High;

impl Handler for High {
    fn handle(op: &'static Op, arguments: &mut [Value], returns: &mut [Value]) -> Result<bool> {
        let spec = cache::spec(op);
        if spec.is_composite_out() {
            return Ok(deliver(eagerly(|| forms::write_out_by_pieces(&spec, arguments))?, returns));
        }
        let is_differentiated = || grad_enabled() && arguments[0].tensor().is_some_and(|it| it.requires_grad());
        let results = match spec.overrider {
            None => None,
            Some(Override::Backward(_)) if !is_differentiated() => None,
            Some(Override::Redirect(redirect)) => eagerly(|| redirect(op, arguments))?,
            Some(Override::Backward(run) | Override::Compute(run)) => {
                realize_all(arguments)?;
                let operands = Operands::of(&spec, arguments);
                let label = match operands.mesh(op)? {
                    Some(mesh) => CallLabel::of(&spec, &operands, mesh)?.label,
                    None => Label::unchecked(&op.name),
                };
                drop(operands);
                ffi::unobserved(|| eagerly(|| run(op, arguments, &label)))?
            }
        };
        Ok(deliver(results, returns))
    }
}

/// Below autograd, where global tensors become local ones.
pub(super) struct Low;

impl Handler for Low {
    fn handle(op: &'static Op, arguments: &mut [Value], returns: &mut [Value]) -> Result<bool> {
        // tch calls its factories, such as `zeros_like`, below the top key and autograd.
        if ffi::is_observed()
            && pipeline::has_lazy(arguments)
            && deliver(tch::no_grad(|| pipeline::record(&Callee::Op(op), arguments))?, returns)
        {
            return Ok(true);
        }
        if (recompute::is_recording() || recompute::has_layers())
            && let Some(outcome) = recompute::with_tape(|tape| recording::handle(tape, op, arguments, returns))
        {
            return outcome;
        }
        call::run(op, arguments, returns)
    }
}

/// Just before libtorch's kernel, where all tensors are plain.
pub(super) struct Last;

impl Handler for Last {
    fn handle(op: &'static Op, arguments: &mut [Value], returns: &mut [Value]) -> Result<bool> {
        let spec = cache::spec(op);
        if spec.quirks.reads_to_host {
            reads::before_read(op, arguments)?;
        }
        let Some(faster) = spec.faster.filter(|_| !ffi::is_fake_mode()) else { return Ok(false) };
        Ok(deliver(faster(op, arguments)?, returns))
    }
}
