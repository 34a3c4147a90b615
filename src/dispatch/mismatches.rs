//! Carries a [`PendingMismatch`] through the linear ops that may cancel it. This is part of the divergence check.

use tch::Tensor;

use super::operands::Operands;
use crate::divergence::{Notes, PendingMismatch, Stacked};
use crate::ffi::{self, Info};
use crate::fingerprint::{Fingerprint, mix};
use crate::layout::wrap_dim;
use crate::ops::OpSpec;
use crate::rules::Algebra;
use crate::tensor::{Shard, Sharded};
use crate::trace::Label;
use crate::{Mesh, Reduce, Result};

/// Whether the tensor is a row of one number repeated, as is the gradient of a stack that was summed or averaged.
pub(super) fn is_uniform(info: &Info) -> bool {
    let is_noted = |shard: &Shard| shard.memory.history.notes().uniform;
    info.shape().len() == 1 && (info.strides() == [0] || info.payload::<Shard>().is_some_and(is_noted))
}

/// Whether an operand may have notes, or the result gets some.
#[inline]
pub(super) fn needs_notes(algebra: Algebra, operands: &Operands) -> bool {
    algebra == Algebra::Stack
        || algebra == Algebra::Multiple && is_uniform(&operands[0].info)
        || operands.shards().any(|shard| shard.memory.history.has_details())
}

/// An operand that a call reads.
#[derive(Default)]
pub(super) struct Read {
    pub fingerprint: Fingerprint,
    mismatch: Option<PendingMismatch>,
}

impl Read {
    /// A reduction over the dim of a stack reads the stacked terms in place of the stack.
    pub(super) fn take_notes(&mut self, spec: &OpSpec, operands: &Operands, shard: &Shard) {
        let Notes { mismatch, stacked, .. } = shard.memory.history.notes();
        self.mismatch = mismatch;
        if let Some(stacked) = stacked.filter(|it| reduces_over(spec, operands, it.dim)) {
            (self.fingerprint, self.mismatch) = (stacked.terms, stacked.mismatch);
        }
    }
}

/// Whether the call reduces its first operand, which is no view, over `dim` in a way that has no order.
fn reduces_over(spec: &OpSpec, operands: &Operands, dim: usize) -> bool {
    let (named, ndim) = (spec.dims(operands.arguments), operands[0].info.shape().len());
    let over_dim = named.is_empty() || named.iter().any(|&it| wrap_dim(it, ndim) == Ok(dim));
    matches!(spec.quirks.algebra, Algebra::Total(_)) && !operands[0].is_view() && over_dim
}

pub(super) struct Call<'a, 'b> {
    pub spec: &'a OpSpec,
    pub operands: &'a Operands<'b>,
    pub algebra: Algebra,
    /// The hash of its options.
    pub options: u64,
    pub numbers: &'a [f64],
    pub read: &'a [Read],
}

impl Call<'_, '_> {
    /// The notes of the result. `Err` is a mismatch that the call may not pass on.
    pub(super) fn notes(&self) -> Result<Notes, PendingMismatch> {
        let Self { spec, operands, algebra, read, .. } = *self;
        let uniform = algebra == Algebra::Multiple && read.len() == 1 && is_uniform(&operands[0].info);
        let mut notes = Notes { mismatch: self.remaining_mismatch()?, uniform, ..Notes::default() };
        if algebra == Algebra::Stack {
            let ndim = operands[0].info.shape().len() + usize::from(!spec.quirks.concatenates);
            let dim = spec.dims(operands.arguments).first().and_then(|&dim| wrap_dim(dim, ndim).ok());
            let (terms, mismatch) = (read.iter().map(|it| it.fingerprint).sum(), notes.mismatch.clone());
            notes.stacked = dim.map(|dim| Stacked { dim, terms, mismatch });
            // The elements stay wrong, even if their total is right.
            let first = read.iter().find_map(|it| it.mismatch.clone());
            notes.mismatch = first.map(|it| PendingMismatch { reduce: None, ..it });
        }
        Ok(notes)
    }

    /// `Err` if the call is not linear in a value that has a mismatch.
    fn remaining_mismatch(&self) -> Result<Option<PendingMismatch>, PendingMismatch> {
        let Self { spec, operands, algebra, options, numbers, read } = *self;
        let mismatches = || read.iter().enumerate().filter_map(|(index, it)| Some((index, it.mismatch.as_ref()?)));
        let Some((_, first)) = mismatches().next().filter(|_| !spec.quirks.view) else { return Ok(None) };
        let scale = |start: u64| numbers.iter().fold(start, |it, number| mix(it, number.to_bits())) | 1;
        let alpha = if numbers.last().is_none_or(|&alpha| alpha == 1.0) { 1 } else { scale(0) };
        let keeps_fractions = || {
            let dtype = spec.dtype(operands.arguments);
            dtype.is_none_or(|dtype| dtype == i64::from(operands[0].info.dtype()) || ffi::is_float_dtype(dtype))
        };
        // The reduction whose terms the call may combine, and the factors of its first and of its other operands.
        let (reduce, factors) = match algebra {
            Algebra::Same | Algebra::Stack if first.reduce.is_some() => (first.reduce, [1, 1]),
            Algebra::Terms(reduce) => (Some(reduce), [1, alpha]),
            Algebra::Difference => (Some(Reduce::Sum), [1, alpha.wrapping_neg()]),
            Algebra::Multiple if read.len() == 1 => (Some(Reduce::Sum), [scale(options); 2]),
            Algebra::Cast if keeps_fractions() => (first.reduce, [options | 1; 2]),
            Algebra::Total(reduce) if keeps_fractions() => (reduce, [options | 1; 2]),
            _ => (None, [1, 1]),
        };
        let are_whole = operands.shards().all(|shard| shard.sharding.unsplit && shard.pending().is_empty());
        let is_simple = are_whole && !operands[0].info.is_number() && !(operands[0].written && operands[0].is_view());
        if !is_simple || mismatches().any(|(_, it)| reduce.is_none() || it.reduce != reduce) {
            return Err(first.clone());
        }
        let discrepancy: Fingerprint = mismatches().map(|(index, it)| it.discrepancy * factors[index.min(1)]).sum();
        Ok((!discrepancy.is_negligible()).then(|| PendingMismatch { discrepancy, ..first.clone() }))
    }
}

/// `shard` with these notes. Its memory, of which the wrapper's storage holds `elements`, cannot be read if they have a mismatch.
pub(super) fn annotated(mut shard: Shard, elements: usize, notes: Notes) -> Shard {
    if let Some(mismatch) = &notes.mismatch {
        shard = shard.withheld(elements, &mismatch.error());
    }
    shard.memory.history.set_notes(notes);
    shard
}

fn annotated_tensor(Sharded { shard, geometry }: Sharded, notes: Notes) -> Tensor {
    Sharded { shard: annotated(shard, geometry.elements(), notes), geometry }.into_tensor()
}

/// What is to replace a call's new `result`, unless that has a mismatch of its own.
pub(super) fn annotate_result(result: &Tensor, notes: &Notes) -> Option<Tensor> {
    let result = Sharded::from_info(&Info::of(result)?)?;
    result.shard.memory.history.notes().mismatch.is_none().then(|| annotated_tensor(result, notes.clone()))
}

/// What a written `target` must become, if a mismatch has begun or ended. Only a DTensor can have one, so a plain tensor that
/// such terms are added to is a DTensor for as long as the mismatch lasts.
pub(super) fn annotate_target(
    target: &Tensor,
    mesh: &Mesh,
    label: &Label,
    before: &Notes,
    after: &Notes,
) -> Result<Option<Tensor>> {
    let was_plain = Sharded::of(target)?.is_none() || before.was_plain;
    let mut sharded = Sharded::labelled(target, mesh, label)?;
    Ok(match (&before.mismatch, &after.mismatch) {
        (_, Some(_)) => Some(annotated_tensor(sharded, Notes { was_plain, ..after.clone() })),
        (Some(_), None) if was_plain => sharded.shard.local.to_tensor(),
        (Some(_), None) => {
            sharded.shard.buffer = None;
            Some(sharded.into_tensor())
        }
        (None, None) => {
            sharded.shard.memory.history.set_notes(after.clone());
            None
        }
    })
}
