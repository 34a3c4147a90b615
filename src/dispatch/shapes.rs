//! The shapes, strides and dtypes that one device would give a call's results, found without any rank's data.
//!
//! A meta kernel knows them and raises one device's errors. Where libtorch's C++ has none, the real kernel runs on a
//! probe: constant tensors with every dim that could be sharded shrunk to two units.

use rustc_hash::FxHashMap;
use tch::Kind;

use super::operands::{Operand, Operands};
use crate::Result;
use crate::ffi::{self, Geometry, Type, Value, Values, View};
use crate::layout::{Dims, gcd};
use crate::ops::OpSpec;
use crate::rules::{DimLabel, OutputFacts, Rule, Size};
use crate::tensor::new_zeros;

pub(super) struct Shapes {
    /// The tensor results, in order.
    pub outputs: Vec<OutputFacts>,
    /// The dtype is `None` where tch has no name for it.
    pub details: Vec<(Geometry, Option<Kind>)>,
    /// Per result of the op.
    pub forms: Vec<Form>,
}

pub(super) enum Form {
    Tensor,
    List,
    /// No tensor, or an undefined one.
    Constant(Value),
}

/// One device's error, if the meta kernel raises it.
pub(super) fn check(spec: &OpSpec, operands: &Operands) -> Result<()> {
    if has_own_errors(spec) {
        on_meta(spec, operands)?;
    }
    Ok(())
}

/// Whether an error on the meta device is about the call. A kernel that is made of other ops may instead have reached
/// one that needs data.
fn has_own_errors(spec: &OpSpec) -> bool {
    spec.op.meta_kernel || spec.quirks.view
}

/// `None` if only running the op on the whole tensors can tell.
pub(super) fn infer(spec: &OpSpec, operands: &Operands, rule: &Rule) -> Result<Option<Shapes>> {
    match on_meta(spec, operands) {
        Ok(Some(results)) => {
            let shapes = read(&results, |_, geometry| Some(geometry));
            // Some meta kernels give contiguous results where the device's keep channels last.
            let doubtful = !spec.op.pointwise && shrinks(spec, rule) && operands.iter().any(has_channels_last);
            let sizes = |shapes: &Shapes| shapes.outputs.iter().map(|it| it.shape.clone()).collect::<Vec<_>>();
            let probed = doubtful.then(|| probe(spec, operands, rule, true)).flatten();
            Ok(probed.filter(|probed| shapes.as_ref().map(sizes) == Some(sizes(probed))).or(shapes))
        }
        Ok(None) => Ok(probe(spec, operands, rule, shrinks(spec, rule))),
        Err(error) => match shrinks(spec, rule).then(|| probe(spec, operands, rule, true)).flatten() {
            Some(shapes) => Ok(Some(shapes)),
            None if has_own_errors(spec) => Err(error),
            // Only the real kernel, at the real sizes, can tell what one device does.
            None => try_probe(spec, operands, rule, false).transpose(),
        },
    }
}

/// Whether the real kernel accepts the dtypes and options of a call that [`shrinks`]. A rank that holds nothing never asks it.
pub(super) fn accepted(spec: &OpSpec, operands: &Operands, rule: &Rule) -> bool {
    // An argument such as top-k's `k` may need the real sizes.
    [true, false].into_iter().any(|shrink| probe(spec, operands, rule, shrink).is_some())
}

/// Whether [`check_numbers`] can tell what the real kernel makes of this call's numbers, on a probe of a few elements.
pub(super) fn can_check_numbers(spec: &OpSpec, operands: &Operands, rule: &Rule) -> bool {
    let small =
        |it: &Operand| rule.input_labels(it.slot, it.info.shape().len()).is_some_and(|all| !all.contains(&None));
    let cheap = shrinks(spec, rule) && operands.iter().all(small);
    cheap && operands.has_numbers(spec) && probe(spec, operands, rule, true).is_some()
}

/// The real kernel's error for a number that it refuses, such as one that overflows the dtype.
pub(super) fn check_numbers(spec: &OpSpec, operands: &Operands, rule: &Rule) -> Result<()> {
    try_probe(spec, operands, rule, true).transpose().map(drop)
}

/// Whether the call stays valid with smaller operands.
pub(super) fn shrinks(spec: &OpSpec, rule: &Rule) -> bool {
    let fixed_sizes = rule.sizes.iter().any(|(_, size)| !matches!(size, Size::Scaled(..)));
    !(spec.quirks.view || rule.reshape || fixed_sizes || !rule.periodic.is_empty())
}

/// `None` if libtorch has no meta kernel for the op, or for one that it is made of.
pub(super) fn on_meta(spec: &OpSpec, operands: &Operands) -> Result<Option<Values>> {
    if spec.lacks_meta_kernel.get() {
        return Ok(None);
    }
    let meta = |_, it: &Operand| Ok(if it.info.is_number() { it.value.clone() } else { ffi::meta(&it.tensor) });
    let mut arguments = operands.substitute(spec, meta)?;
    for (value, parameter) in arguments.iter_mut().zip(&spec.op.arguments) {
        if parameter.ty == Type::Device && !matches!(value.view(), View::None) {
            *value = Value::meta_device();
        }
    }
    let results = spec.op.call_if_implemented(arguments)?;
    spec.lacks_meta_kernel.set(results.is_none() && !has_own_errors(spec));
    Ok(results)
}

fn probe(spec: &OpSpec, operands: &Operands, rule: &Rule, shrink: bool) -> Option<Shapes> {
    try_probe(spec, operands, rule, shrink)?.ok()
}

/// How many units the dims of each label have. Those dims may differ in size: 12 query heads on 4 key heads are 4 units of 3 and 1.
struct Units(FxHashMap<DimLabel, i64>);

impl Units {
    /// Only the labels that have more than `most`.
    fn beyond(most: i64, operands: &Operands, rule: &Rule) -> Option<Self> {
        let mut units = FxHashMap::default();
        for operand in operands.iter() {
            let shape = operand.info.shape();
            let dims = rule.input_labels(operand.slot, shape.len())?.into_iter().zip(shape);
            for (label, &size) in dims.filter_map(|(label, size)| Some((label.filter(|_| *size > 1)?, size))) {
                units.entry(label).and_modify(|units| *units = gcd(*units, size)).or_insert(size);
            }
        }
        units.retain(|_, units| *units > most);
        Some(Self(units))
    }

    /// `scale` gets the size of a dim, and its label's units.
    fn rescale(&self, labels: Vec<Option<DimLabel>>, shape: &[i64], scale: impl Fn(i64, i64) -> i64) -> Dims {
        let units = |label: Option<DimLabel>, size: i64| self.0.get(&label?).copied().filter(|_| size > 1);
        let dims = labels.into_iter().zip(shape);
        dims.map(|(label, &size)| units(label, size).map_or(size, |units| scale(size, units))).collect()
    }
}

/// The operands' shapes with at most this many units in each dim that could be sharded.
pub(super) fn shrunk_shapes(operands: &Operands, rule: &Rule, most: i64) -> Option<Vec<Dims>> {
    let units = Units::beyond(most, operands, rule)?;
    let shrunk = |it: &Operand| {
        let labels = rule.input_labels(it.slot, it.info.shape().len())?;
        Some(units.rescale(labels, it.info.shape(), |size, units| size / units * most))
    };
    operands.iter().map(shrunk).collect()
}

/// `None` if no probe can be made or read, and `Err` if the kernel refuses it.
fn try_probe(spec: &OpSpec, operands: &Operands, rule: &Rule, shrink: bool) -> Option<Result<Shapes>> {
    let most = if shrink { 2 } else { i64::MAX };
    let (units, shapes) = (Units::beyond(most, operands, rule)?, shrunk_shapes(operands, rule, most)?);
    let small_operand = |index: usize, operand: &Operand| {
        if operand.info.is_number() {
            return Ok(operand.value.clone());
        }
        // A broadcast dim stays one, since libtorch then lets the other operands say where it goes in the result.
        let geometry = operand.info.geometry();
        let held = |(&size, &stride): (&i64, &i64)| if stride == 0 && !operand.written { size.min(1) } else { size };
        let held: Dims = shapes[index].iter().zip(&geometry.strides).map(held).collect();
        let Geometry { shape, strides, .. } = Geometry::dense(&held, &full_order(&geometry));
        let memory = new_zeros(operand.local(), &[shape.iter().product()], operand.info.dtype(), None)?;
        let mut tensor = memory.f_as_strided(&shape[..], &strides[..], 0)?;
        // Zero is always a valid index, and one a valid divisor.
        let tensor = tensor.f_fill_(i64::from(spec.quirks.divides))?;
        let strides: Dims = strides
            .iter()
            .zip(&geometry.strides)
            .map(|(&dense, &own)| if own == 0 && !operand.written { 0 } else { dense })
            .collect();
        Ok(tensor.f_as_strided(&shapes[index][..], &strides[..], 0)?.into())
    };
    let mut arguments = operands.substitute(spec, small_operand).ok()?;
    if shrink {
        for (index, value) in local_sizes(spec, rule, operands[0].info.shape(), &shapes[0], None) {
            arguments[index] = value;
        }
    }
    if let Some(index) = spec.generator {
        arguments[index] = Value::generator(&operands[0].tensor, 0).ok()?;
    }
    let global = |slot, small: Geometry| {
        let labels = rule.output_labels(slot, small.shape.len())?;
        let shape = units.rescale(labels, &small.shape, |size, units| size * units / 2);
        Some(if spec.quirks.view { small } else { Geometry::dense(&shape, &full_order(&small)) })
    };
    spec.call_plain(arguments).map(|results| read(&results, global)).transpose()
}

fn has_channels_last(operand: &Operand) -> bool {
    matches!(full_order(&operand.info.geometry())[..], [0, 2, 3, 1] | [0, 2, 3, 4, 1])
}

/// The order of the dims in memory, with those of size 1 too: libtorch reads their strides to tell channels-last.
fn full_order(geometry: &Geometry) -> Dims {
    let mut order = geometry.order();
    let telling = |dim: &i64| geometry.strides[*dim as usize] != 0;
    let mut sorted: Dims = order.iter().copied().filter(telling).collect();
    sorted.sort_by_key(|&dim| std::cmp::Reverse((geometry.strides[dim as usize], geometry.shape[dim as usize] > 1)));
    for (dim, sorted) in order.iter_mut().filter(|dim| telling(dim)).zip(sorted) {
        *dim = sorted;
    }
    order
}

/// The arguments that hold sizes, for a first operand of shape `local` out of `global` and this first result.
pub(super) fn local_sizes(
    spec: &OpSpec,
    rule: &Rule,
    global: &[i64],
    local: &[i64],
    result: Option<&Geometry>,
) -> Vec<(usize, Value)> {
    let value = |(name, size): &(&str, Size)| {
        let index = spec.op.position(name)?;
        let values: Dims = match size {
            Size::Output => result?.shape.clone(),
            Size::OutputStrides => result?.strides.clone(),
            Size::Scaled(_, dim) if local[*dim] == global[*dim] => return None,
            Size::Scaled(values, dim) => values
                .iter()
                .map(|&value| (i128::from(value) * i128::from(local[*dim]) / i128::from(global[*dim])) as i64)
                .collect(),
        };
        let list = spec.op.arguments[index].spelling.contains('[');
        Some((index, if list { values[..].into() } else { values[0].into() }))
    };
    rule.sizes.iter().filter_map(value).collect()
}

fn read(results: &[Value], global: impl Fn(usize, Geometry) -> Option<Geometry>) -> Option<Shapes> {
    let mut shapes = Shapes { outputs: vec![], details: vec![], forms: vec![] };
    for (slot, result) in results.iter().enumerate() {
        shapes.forms.push(match result.view() {
            View::Tensor(_) => Form::Tensor,
            View::List(_) => Form::List,
            _ => Form::Constant(result.clone()),
        });
        for tensor in result.items().iter().filter_map(Value::tensor) {
            let info = Some(tensor.info()).filter(|info| info.is_strided())?;
            let geometry = global(slot, info.geometry())?;
            shapes.outputs.push(OutputFacts {
                slot,
                shape: geometry.shape.clone(),
                dtype: info.dtype(),
                itemsize: info.itemsize(),
                float: ffi::is_float_dtype(info.dtype().into()),
            });
            shapes.details.push((geometry, tensor.f_kind().ok()));
        }
    }
    Some(shapes)
}
