//! Tries a rule that the program has registered, before a call relies on it.
//!
//! For each mesh axis, the op runs on small made-up operands twice: whole, and in two parts as the choice splits them. It all
//! happens on this rank's CPU and depends on global facts alone, so all ranks agree without communicating. A probe that the op
//! refuses proves nothing, and passes.

use tch::{Device, Kind, Tensor};

use super::operands::Operands;
use super::shapes::{local_sizes, shrunk_shapes};
use crate::ffi::{self, Value};
use crate::layout::Part;
use crate::mesh::split_mix;
use crate::ops::OpSpec;
use crate::rules::engine::Choice;
use crate::rules::{Algebra, Rule};
use crate::{Error, Reduce, Result};

/// The size to which the dims that may be sharded shrink. With two, each part would have one element, which hides much.
const UNITS: i64 = 4;
/// An operand with at most this many elements keeps its shape, on which the call's other arguments may depend.
const SMALL: usize = 1 << 12;

pub(super) fn check(spec: &OpSpec, operands: &Operands, rule: &Rule, choice: &Choice) -> Result<()> {
    if spec.op.random || spec.quirks.algebra == Algebra::Constant || ffi::is_fake_mode() {
        return Ok(());
    }
    for axis in 0..choice.inputs[0].mesh.len() {
        let is_split = |part: Part| part.cut().is_some() || part.partial().is_some();
        if choice.inputs[0].mesh[axis] == 1 || !choice.inputs.iter().any(|it| is_split(it.parts[axis])) {
            continue;
        }
        if let Ok(Some(result)) = first_mismatch(spec, operands, rule, choice, axis) {
            let reason = format!(
                "the rule from register_rule is false: on a trial, result {result} of the parts is not the whole's"
            );
            let remedy = "Mark the dims that the op works along with _, and check combine, linear_in and addend";
            return Err(Error::refused(&spec.op.name, reason, remedy));
        }
    }
    Ok(())
}

/// The index of the first result whose parts do not combine into the result of the whole operands.
fn first_mismatch(
    spec: &OpSpec,
    operands: &Operands,
    rule: &Rule,
    choice: &Choice,
    axis: usize,
) -> Result<Option<usize>> {
    let units = if operands.iter().all(|it| it.tensor.numel() <= SMALL) { i64::MAX } else { UNITS };
    let Some(shapes) = shrunk_shapes(operands, rule, units) else { return Ok(None) };
    let (mut wholes, mut halves) = (Vec::new(), [Vec::new(), Vec::new()]);
    for (index, (operand, shape)) in operands.iter().zip(&shapes).enumerate() {
        let (kind, seed) = (operand.tensor.f_kind()?, 2 * index as u64);
        let whole = made_up(shape, kind, seed)?;
        let [first, second] = match choice.inputs[index].parts[axis] {
            Part::Cut(cut) => match <[Tensor; 2]>::try_from(whole.f_chunk(2, cut.dim as i64)?) {
                Ok(pair) => pair,
                Err(_) => return Ok(None),
            },
            Part::Partial(_) => {
                let term = made_up(shape, kind, seed + 1)?.f_mul_scalar(-3)?;
                [whole.f_sub(&term)?, term]
            }
            _ if rule.addend == Some(operand.slot) && choice.once.contains(&axis) => {
                [whole.copy(), whole.f_zeros_like()?]
            }
            _ => [whole.copy(), whole.copy()],
        };
        halves[0].push(first.f_contiguous()?);
        halves[1].push(second.f_contiguous()?);
        wholes.push(whole.copy());
    }
    let run = |tensors: &[Tensor]| {
        let mut arguments = operands.substitute(spec, |index, it| {
            Ok(if it.info.is_number() { it.value.clone() } else { (&tensors[index]).into() })
        })?;
        for (index, value) in local_sizes(spec, rule, operands[0].info.shape(), &tensors[0].size(), None) {
            arguments[index] = value;
        }
        let results = spec.call_plain(arguments)?;
        Ok::<_, Error>(Vec::from_iter(results.iter().flat_map(Value::items).filter_map(Value::to_tensor)))
    };
    let (expected, first, second) = (run(&wholes)?, run(&halves[0])?, run(&halves[1])?);
    for (index, (((expected, a), b), layout)) in expected.iter().zip(first).zip(second).zip(&choice.outputs).enumerate()
    {
        let combined = match layout.parts[axis] {
            Part::Cut(cut) => Tensor::f_cat(&[a, b], cut.dim as i64)?,
            Part::Partial(Reduce::Sum) => a.f_add(&b)?,
            Part::Partial(Reduce::Max) => a.f_maximum(&b)?,
            Part::Partial(Reduce::Min) => a.f_minimum(&b)?,
            _ => a,
        };
        // The call itself refuses a wrong shape.
        if combined.size() == expected.size() && !is_near(&combined, expected)? {
            return Ok(Some(index));
        }
    }
    Ok(None)
}

/// Floats between -1 and 1, or zeros and ones, which are likely to be valid indices. They are skewed, since many of a symmetric
/// sample's statistics are all near zero.
fn made_up(shape: &[i64], kind: Kind, seed: u64) -> Result<Tensor> {
    let unit = |index| (split_mix(seed, index as u64) as f32 / u64::MAX as f32).powi(3);
    let units = Tensor::f_from_slice(&Vec::from_iter((0..shape.iter().product::<i64>()).map(unit)))?.f_view(shape)?;
    let like = Tensor::f_empty([0], (kind, Device::Cpu))?;
    let is_continuous = like.f_is_floating_point()? || like.f_is_complex()?;
    Ok(if is_continuous { units.f_mul_scalar(2)?.f_sub_scalar(1)? } else { units.f_round()? }.f_to_kind(kind)?)
}

/// The tolerance is wide, since a false rule is far off and a true one must never be refused.
fn is_near(ours: &Tensor, expected: &Tensor) -> Result<bool> {
    if !expected.f_is_floating_point()? && !expected.f_is_complex()? {
        return Ok(ours.f_equal(expected)?);
    }
    let largest = expected.f_abs()?.f_nan_to_num(0.0, 0.0, 0.0)?.f_max()?.f_double_value(&[])?;
    let tolerance = if expected.f_kind()?.elt_size_in_bytes() < 4 { 0.1 } else { 0.01 };
    Ok(ours.f_allclose(expected, 0.0, tolerance * largest.max(0.1), true)?)
}
