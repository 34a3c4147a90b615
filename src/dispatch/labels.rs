//! Labels a call, and records what it has written.

use smallvec::SmallVec;
use tch::Tensor;

use super::mismatches::{self, Read};
use super::operands::{Adoptions, Operands};
use crate::divergence::{Effect, Notes};
use crate::ffi::{Info, Type, Value, View};
use crate::fingerprint::{Fingerprint, checksum, form, hash, mix};
use crate::ops::OpSpec;
use crate::rules::Algebra;
use crate::tensor::{LabelBuilder, Shard, note_local_writes};
use crate::trace::Label;
use crate::{Mesh, Result};

/// What a call passes on to its collectives, its results and the operands that it writes.
pub(super) struct CallLabel {
    pub label: Label,
    pub effect: Effect,
    /// The range of integers of the operand whose values the result has.
    range: Option<[i64; 2]>,
    /// `None` unless an operand has notes, or the results get some.
    notes: Option<Box<Notes>>,
}

/// A hash of the op and of its arguments that are neither tensors nor numbers, and of which tensors are there.
pub(super) fn hash_options(spec: &OpSpec, arguments: &[Value]) -> u64 {
    fn fold(so_far: u64, value: &Value) -> u64 {
        match value.view() {
            View::Bool(flag) => mix(so_far, flag.into()),
            View::Int(integer) => mix(so_far, integer as u64),
            View::Str(text) => mix(so_far, hash(text)),
            View::List(items) => items.iter().fold(mix(so_far, items.len() as u64), fold),
            View::None => so_far.rotate_left(1),
            // A GPU's index differs by rank.
            View::Double(_) | View::Tensor(_) | View::Device(_) | View::Other => so_far.rotate_left(2),
        }
    }
    let others = arguments.iter().zip(&spec.op.arguments).filter(|(_, parameter)| parameter.ty != Type::Number);
    let start = match (spec.quirks.algebra, arguments.first().and_then(Value::tensor)) {
        (Algebra::Pick, Some(row)) if mismatches::is_uniform(&row.info()) => return spec.hash,
        (Algebra::Constant, Some(like)) => {
            let info = like.info();
            hash((spec.hash, info.shape(), info.dtype(), info.payload::<Shard>().map(|it| &it.sharding.parts)))
        }
        _ => spec.hash,
    };
    others.map(|(value, _)| value).fold(start, fold)
}

/// The arguments that are data, in the order in which the fast path sees them.
fn numbers(spec: &OpSpec, operands: &Operands) -> SmallVec<[f64; 8]> {
    let mut numbers = SmallVec::new();
    for (value, parameter) in operands.arguments.iter().zip(&spec.op.arguments) {
        match parameter.ty {
            Type::Number => numbers.extend(value.items().iter().filter_map(Value::float)),
            Type::Tensor => {
                let number = operands.iter().find(|it| it.info.is_number() && std::ptr::eq(it.value, value));
                numbers.extend(number.map(|it| it.info.number().unwrap_or(f64::NAN)));
            }
            _ => {}
        }
    }
    numbers
}

/// The op's algebra, as far as it holds for these operands.
fn algebra(spec: &OpSpec, operands: &Operands) -> Algebra {
    match spec.quirks.algebra {
        // The rest of the memory keeps what it had.
        Algebra::Same | Algebra::Constant if operands[0].written && operands[0].is_view() => Algebra::Other,
        // Only a row of single numbers is like a stack.
        Algebra::Stack if spec.quirks.concatenates && operands.iter().any(|it| it.tensor.numel() != 1) => {
            Algebra::Other
        }
        algebra => algebra,
    }
}

impl CallLabel {
    /// Ends the job if the call would read a value that is known to be wrong.
    pub(super) fn of(spec: &OpSpec, operands: &Operands, mesh: &Mesh) -> Result<Self> {
        let algebra = algebra(spec, operands);
        let needs_notes = mismatches::needs_notes(algebra, operands);
        let (mut builder, mut read, mut range) = (LabelBuilder::new(mesh.world(), &spec.op.name), Vec::new(), None);
        for (index, operand) in operands.iter().enumerate() {
            if let Some(shard) = operand.shard {
                note_local_writes(shard, || operand.info.geometry().span())?;
            }
            if operand.written && algebra == Algebra::Same || index == 0 && algebra == Algebra::Constant {
                if let Some(shard) = operand.shard {
                    // A write to a retired memory would never reach the tensor that has replaced it.
                    if operand.written {
                        shard.check_not_retired()?;
                    }
                    builder.add_target(shard);
                }
                continue;
            }
            if operand.info.is_number() || spec.ignores(operands.arguments, operand.slot) {
                continue;
            }
            let mut this = Read::default();
            match operand.shard {
                // A plain target is each rank's own, and may be uninitialised.
                None if operand.written => {}
                None => {
                    builder.add_plain(&operand.tensor);
                    if algebra == Algebra::Stack && mesh.world().inputs().enabled {
                        this.fingerprint =
                            Fingerprint { data: checksum(&operand.tensor), ..Fingerprint::of(form(&operand.tensor)) };
                    }
                }
                Some(shard) => {
                    if !spec.quirks.view {
                        shard.check_not_retired()?;
                    }
                    this.fingerprint = shard.fingerprint(|| operand.info.geometry().span());
                    if needs_notes {
                        this.take_notes(spec, operands, shard);
                    }
                    builder.add(shard, this.fingerprint);
                }
            }
            range = operand.shard.and_then(|shard| shard.memory.range());
            if needs_notes {
                read.push(this);
            }
        }
        let (numbers, options) = (numbers(spec, operands), hash_options(spec, operands.arguments));
        let (label, effect) = builder.finish(algebra, options, &numbers)?;
        let mut notes = None;
        if needs_notes {
            let call = mismatches::Call { spec, operands, algebra, options, numbers: &numbers, read: &read };
            notes = Some(Box::new(call.notes().map_err(|mismatch| mesh.world().fail(mismatch.error()))?));
        }
        Ok(Self { label, effect, range: range.filter(|_| matches!(algebra, Algebra::Same | Algebra::Cast)), notes })
    }

    /// Records the call's writes, and gives its result or its target the range and the notes.
    pub(super) fn finish(
        &self,
        spec: &OpSpec,
        operands: &Operands,
        mesh: &Mesh,
        results: &mut [Value],
        adoptions: &mut Adoptions,
    ) -> Result<()> {
        let first = &operands[0];
        let notes_before = self.notes.as_ref().and(first.shard).map(|shard| shard.memory.history.notes());
        if spec.writes(operands.arguments) {
            for (index, operand) in operands.iter().enumerate().filter(|(_, operand)| operand.written) {
                let Some(shard) = operand.shard else { continue };
                let (label, effect) = (self.label.nth(index << 16), self.effect.nth(index << 16));
                shard.record_write(&label, effect, || operand.info.geometry().span())?;
            }
        }
        if spec.quirks.view || self.notes.is_none() && self.range.is_none() {
            return Ok(());
        }
        if first.written && !first.is_view() {
            self.pass_on_range(&first.tensor);
            if let Some(notes) = &self.notes {
                let before = notes_before.unwrap_or_default();
                let new = mismatches::annotate_target(&first.tensor, mesh, &self.label, &before, notes)?;
                adoptions.extend(new.map(|new| (first.tensor.shallow_clone(), new)));
            }
        } else if let ([result], [None]) = (results, &spec.returned[..])
            && let Some(tensor) = result.to_tensor()
        {
            self.pass_on_range(&tensor);
            if let Some(new) = self.notes.as_ref().and_then(|notes| mismatches::annotate_result(&tensor, notes)) {
                *result = new.into();
            }
        }
        Ok(())
    }

    fn pass_on_range(&self, tensor: &Tensor) {
        if let Some(shard) = Info::of(tensor).and_then(|info| info.payload::<Shard>()) {
            shard.memory.set_range(self.range);
        }
    }
}
