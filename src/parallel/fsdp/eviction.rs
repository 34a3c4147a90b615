//! Frees what was gathered for a layer's views when another layer begins.
//!
//! `w.chunk(4, 0)` cuts across the shards, so its results alias a gathered copy. Autograd keeps them for backward, and whatever was
//! computed from them. Their memory is freed all the same, and refilled when it is next read.

use std::ffi::CStr;
use std::sync::Arc;

use tch::Tensor;

use super::expressions::{FEWEST_EVICTED, is_valid};
use super::membership::{Membership, UnitAddresses};
use super::replay::evaluate_as;
use crate::ffi::autograd::{grad_enabled, in_backward};
use crate::ffi::{self, Value};
use crate::layout::Part;
use crate::tensor::expression::{Expression, Term};
use crate::tensor::{Derived, Refill};
use crate::trace::Label;
use crate::{Mesh, Result};

const EVICTED: &CStr =
    c"this part of a fully sharded variable was dropped after its layer; call full_tensor() on every rank first";

/// Call it when an op is about to apply tensors with these expressions to an activation.
pub(crate) fn note_use<'a>(mesh: &Mesh, expressions: impl Iterator<Item = &'a Arc<Expression>>) -> Result<()> {
    if !grad_enabled() && !in_backward() {
        return Ok(());
    }
    let parts = Vec::from_iter(expressions.flat_map(Expression::parts));
    let memberships = Vec::from_iter(parts.iter().filter_map(|it| Membership::of_expression(it, mesh)));
    let Some(first) = memberships.first() else { return Ok(()) };
    let units = UnitAddresses::from_iter(memberships.iter().map(|it| Arc::as_ptr(&it.unit).addr()));

    let mut in_use = first.state.in_use.lock();
    in_use.retain(|(expression, _)| expression.buffer.strong_count() > 0);
    for (expression, _) in in_use.extract_if(.., |(_, theirs)| !theirs.iter().any(|unit| units.contains(unit))) {
        evict(expression, mesh)?;
    }
    for part in parts.into_iter().filter(|it| holds_gathered_memory(it)) {
        if !in_use.iter().any(|(other, _)| other.buffer.ptr_eq(&part.buffer)) {
            in_use.push((part.clone(), units.clone()));
        }
    }
    Ok(())
}

fn holds_gathered_memory(expression: &Expression) -> bool {
    let has_own_memory = match &expression.term {
        Term::Variable(_) => false,
        // A view has memory of its own only if it is the one that gathered.
        Term::View(result) => {
            let base = &result.call.inputs[0];
            !base.buffer.ptr_eq(&expression.buffer) && base.geometry.elements() >= FEWEST_EVICTED
        }
        Term::Computed(..) => true,
    };
    has_own_memory && expression.fsdp_axes.is_empty()
}

fn evict(expression: Arc<Expression>, mesh: &Mesh) -> Result<()> {
    let Some(buffer) = expression.buffer.upgrade() else { return Ok(()) };
    if !buffer.is_gathered_copy() {
        let layout = &expression.layout;
        let replicates = |&axis: &usize| layout.parts[axis] == Part::Replicate && mesh.sizes()[axis] > 1;
        let Some(axis) = (0..mesh.sizes().len()).find(replicates) else { return Ok(()) };
        if !buffer.is_current() || layout.is_absent(mesh.coords()) {
            return Ok(());
        }
        let (base, ranks, me) = (buffer.base(), mesh.sizes()[axis], mesh.coords()[axis]);
        let flat = ffi::alias(&base, None)?.f_as_strided([base.numel() as i64], [1], None)?;
        let counts = Vec::from_iter((0..ranks).map(|member| (flat.numel() + member) / ranks));
        let share = flat.f_narrow(0, counts[..me].iter().sum::<usize>() as i64, counts[me] as i64)?.copy().into();
        buffer.derive(Derived::new(Evicted { expression, mesh: mesh.clone(), axis, counts, share }));
    }
    buffer.free(EVICTED);
    Ok(())
}

/// What is left of a dense tensor that was computed from gathered variables.
struct Evicted {
    expression: Arc<Expression>,
    mesh: Mesh,
    /// The ranks along this axis each keep a share of the values, in case the variables change.
    axis: usize,
    counts: Vec<usize>,
    share: Value,
}

impl Refill for Evicted {
    fn values(&self, local: &Tensor, _: Option<&Tensor>, label: &Label) -> Result<Option<Tensor>> {
        let (Self { expression, mesh, axis, counts, share }, _guard) = (self, tch::no_grad_guard());
        let values = if is_valid(expression, mesh) {
            evaluate_as(label.op, expression, mesh, &expression.layout)?
        } else {
            let (group, share) = (mesh.group(*axis), share.to_tensor().unwrap_or_default());
            let flat = group.all_gather(&expression.label.with_op(label.op), &share, counts)?;
            flat.f_as_strided(local.size(), local.stride(), None)?
        };
        // An aliased buffer has not been freed, and the program may have written it since.
        let is_aliased = expression.buffer.upgrade().is_some_and(|it| it.is_aliased());
        Ok((!is_aliased).then_some(values))
    }
}
