//! What runs at the dispatch keys.

use smallvec::SmallVec;

use super::labels::CallLabel;
use super::operands::{Operands, realize_all};
use super::{cache, call, forms, recording};
use crate::ffi::autograd::grad_enabled;
use crate::ffi::{self, Handler, Op, Value, deliver, eagerly};
use crate::ops::Override;
use crate::parallel::{pipeline, recompute};
use crate::trace::Label;
use crate::{Result, graph};

/// Above all else, for a call with an operand that one rank owns. It sends the operands to one stage. All calls of a step that is
/// being traced come here too.
pub(super) struct Top;

impl Handler for Top {
    fn handle(op: &'static Op, arguments: &mut [Value], returns: &mut [Value]) -> Result<bool> {
        if let Some(results) = graph::trace_op(op, arguments) {
            return Ok(deliver(results?, returns));
        }
        let spec = cache::spec(op);
        if !spec.colocates() {
            return Ok(false);
        }
        realize_all(arguments)?;
        let operands = Operands::of(&spec, arguments);
        if operands.len() < 2 {
            return Ok(false);
        }
        let (places, tensors): (SmallVec<[_; 4]>, SmallVec<[_; 4]>) =
            operands.iter().map(|it| ((spec.tensors[it.slot].0, it.item), (&*it.tensor, it.written))).unzip();
        let copies = pipeline::colocate(spec.name(), &tensors)?;
        drop(tensors);
        drop(operands);
        for (index, copy) in copies {
            let (position, item) = places[index];
            arguments[position] = arguments[position].with_item(item, copy.into());
        }
        Ok(false)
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
                eagerly(|| run(op, arguments, &label))?
            }
        };
        Ok(deliver(results, returns))
    }
}

/// Below autograd, where global tensors become local ones.
pub(super) struct Low;

impl Handler for Low {
    fn handle(op: &'static Op, arguments: &mut [Value], returns: &mut [Value]) -> Result<bool> {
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
        let Some(faster) = cache::spec(op).faster.filter(|_| !ffi::is_fake_mode()) else { return Ok(false) };
        Ok(deliver(faster(op, arguments)?, returns))
    }
}
