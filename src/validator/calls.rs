//! Checks one op call under each choice that the engine has for it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use tch::Tensor;

use super::inputs::{MemoryFormat, describe, placement_cases, same_metadata, same_values, tolerance};
use super::{EXHAUSTIVE, Mutation, Policy, meshes, on_mesh, rng, set_policy, state};
use crate::dispatch::Operands;
use crate::ffi::{self, Info, Op, Parameter, Value, Values, View};
use crate::ops::OpSpec;
use crate::{DTensor, Mesh, trace};

/// A run that is not exhaustive takes this many calls of each overload, and this many layouts of each call per mesh.
const CALLS: usize = 6;
const LAYOUTS: usize = 4;

/// A recorded call, with its own plain copies of the operands.
#[derive(Clone)]
pub(super) struct Recorded {
    pub op: &'static Op,
    arguments: Values,
}

/// Whether a tensor is passed on unchanged: a wrapped scalar, or a random state whose dtype tch lacks.
fn is_opaque(tensor: &Tensor) -> bool {
    Info::of(tensor).is_some_and(|info| info.is_number()) || tensor.f_kind().is_err()
}

/// The defined tensors among `values`, except the opaque ones.
fn tensors(values: &[Value]) -> Vec<Tensor> {
    let all = values.iter().flat_map(Value::items).filter_map(Value::tensor);
    all.filter(|tensor| !is_opaque(tensor)).map(|tensor| tensor.shallow_clone()).collect()
}

fn spelled(value: &Value) -> String {
    match value.view() {
        View::Tensor(tensor) => format!("{}{:?}", crate::tensor::dtype_name(&tensor), tensor.size()),
        View::List(items) => format!("[{}]", items.iter().map(spelled).collect::<Vec<_>>().join(",")),
        View::Str(text) => text.into(),
        _ => value.float().map_or("_".into(), |number| number.to_string()),
    }
}

/// The distinct calls, or a seeded few of each overload, with their in-place and `out=` forms.
pub(super) fn select(recorded: &[Recorded]) -> Vec<Recorded> {
    let mut by_op = BTreeMap::<_, BTreeMap<String, &Recorded>>::new();
    for call in recorded {
        by_op.entry((&call.op.name, &call.op.overload)).or_default().insert(call.label(), call);
    }
    let mut selected = Vec::new();
    for ((name, _), calls) in by_op {
        let mut calls: Vec<&Recorded> = calls.into_values().collect();
        rng(name).shuffle(&mut calls);
        let (plain, with_forms) = if *EXHAUSTIVE { (usize::MAX, CALLS) } else { (CALLS, 1) };
        selected.extend(calls.iter().take(plain).map(|&call| call.clone()));
        selected.extend(calls.iter().take(with_forms).flat_map(|call| call.forms()));
    }
    selected
}

impl Recorded {
    pub(super) fn of(spec: &OpSpec, operands: &Operands) -> Self {
        let arguments = operands.substitute(spec, |_, operand| {
            let local = operand.local().to_tensor().unwrap();
            Ok(if is_opaque(&local) {
                local
            } else {
                MemoryFormat::of(&local).plain(&ffi::alias(&local, None)?).unwrap()
            }
            .into())
        });
        Self { op: spec.op, arguments: arguments.unwrap() }
    }

    pub(super) fn label(&self) -> String {
        let arguments: Vec<String> = self.arguments.iter().map(spelled).collect();
        format!("{}.{}({})", self.op.name, self.op.overload, arguments.join(" "))
    }

    /// The in-place and `out=` forms that take these arguments on one device.
    fn forms(&self) -> Vec<Self> {
        let key = |it: &'static Parameter| (&it.name, &it.spelling);
        let twin = |op: &&&'static Op| {
            op.index != self.op.index
                && op.arguments.iter().filter(|it| !it.out).map(key).eq(self.op.arguments.iter().map(key))
        };
        let results = self.on_one_device(&self.copies()).map_or(vec![], |(results, _)| results);
        let form = |&op: &&'static Op| {
            let outs = op.arguments.iter().filter(|it| it.out);
            let mut arguments = self.arguments.clone();
            for (out, result) in outs.zip(&results) {
                let zeros_like = |item: &Value| Some(Value::from(item.to_tensor()?.zeros_like()));
                let zeros = result.items().iter().map(zeros_like).collect::<Option<Vec<_>>>()?;
                arguments.push(if out.spelling.contains('[') { Value::list(None, &zeros) } else { zeros[0].clone() });
            }
            let form = Self { op, arguments };
            (form.arguments.len() == op.arguments.len() && form.on_one_device(&form.copies()).is_ok()).then_some(form)
        };
        let names = [self.op.name.clone(), format!("{}_", self.op.name)];
        names.iter().flat_map(|name| Op::named(name)).filter(twin).filter_map(form).collect()
    }

    fn copies(&self) -> Vec<Tensor> {
        tensors(&self.arguments).iter().map(|tensor| MemoryFormat::of(tensor).plain(tensor).unwrap()).collect()
    }

    fn call(&self, operands: &[Tensor]) -> Result<Values> {
        let (is_plain, mut operands) = (operands.iter().all(|it| it.mesh().is_none()), operands.iter());
        let mut replace = |value: &Value| match value.tensor() {
            Some(tensor) if !is_opaque(&tensor) => operands.next().into(),
            _ => value.clone(),
        };
        let argument = |value: &Value| match value.view() {
            View::List(items) => Value::list(Some(value), &items.iter().map(&mut replace).collect::<Values>()),
            _ => replace(value),
        };
        let arguments = self.arguments.iter().map(argument).collect();
        // A copy of a mask has lost the padding that libtorch gave it.
        Ok(if is_plain { OpSpec::of(self.op).call_plain(arguments)? } else { self.op.call(arguments)? })
    }

    /// The results, and the operands after the call. A random op runs on a mesh of one rank.
    fn on_one_device(&self, operands: &[Tensor]) -> Result<(Vec<Value>, Vec<Value>)> {
        let values = |tensors: &[Tensor]| tensors.iter().map(Value::from).collect::<Vec<_>>();
        if !self.op.random || self.op.name.contains("attention") {
            return Ok((self.call(operands)?.into_vec(), values(operands)));
        }
        let operands = values(operands);
        on_mesh(&[1], |mesh| {
            let whole = |tensor: &Tensor| Ok(crate::tensor::Sharded::on(tensor, mesh, "whole")?.into_tensor());
            let operands = tensors(&operands).iter().map(whole).collect::<Result<Vec<_>>>()?;
            seed(mesh);
            let results = tensors(&self.call(&operands)?);
            let local = |it: &Tensor| Ok(it.to_local()?.into());
            Ok((results.iter().map(local).collect::<Result<_>>()?, operands.iter().map(local).collect::<Result<_>>()?))
        })
    }

    /// The number of sharded runs, all of which agreed with one device.
    pub(super) fn check(&self, mutation: Option<Mutation>) -> Result<usize> {
        let (mut rng, originals, mut runs) = (rng(&self.label()), tensors(&self.arguments), 0);
        for sizes in meshes(&mut rng) {
            // The number of operands whose memory format may vary. A kernel that only libtorch calls relies on the
            // format that libtorch gives some of its operands.
            let varied = match self.op.name.as_str() {
                name if ["attention", "weight_norm", "group_norm"].iter().any(|it| name.contains(it)) => 0,
                // The op's `stride` argument fits only the recorded memory format.
                "_reshape_alias" => 0,
                // Some of libtorch's kernels ignore the strides of `out`, or change them to the input's.
                _ if !self.op.pointwise && self.op.arguments.iter().any(|it| it.out) => 0,
                name if name.contains("backward") => 1,
                _ => originals.len(),
            };
            let format =
                |(index, it)| if index < varied { MemoryFormat::random(it, &mut rng) } else { MemoryFormat::of(it) };
            let mut formats: Vec<MemoryFormat> = originals.iter().enumerate().map(format).collect();
            let reference = |formats: &[MemoryFormat]| {
                let operands = formats.iter().zip(&originals).map(|(format, values)| format.plain(values));
                self.on_one_device(&operands.collect::<Result<Vec<_>>>()?)
            };
            let (results, after) = reference(&formats).or_else(|_| {
                formats = originals.iter().map(MemoryFormat::of).collect();
                reference(&formats).context("on one device")
            })?;
            // Hundreds of ops share these two rules.
            let common =
                self.op.pointwise || self.op.name.starts_with("_foreach_") || self.op.name.starts_with("special_");
            let few = if mutation.is_some() {
                usize::MAX
            } else if common {
                1
            } else {
                LAYOUTS
            };
            let cases = placement_cases(&originals, sizes.len(), few, &mut rng);
            runs += on_mesh(sizes, |mesh| {
                state().mutation.set(mutation);
                let (originals, mut runs) = (tensors(&self.arguments), 0);
                for case in &cases {
                    for choice in 0.. {
                        let operands = formats.iter().zip(&originals).zip(case);
                        let operands =
                            operands.map(|((format, values), placements)| format.distribute(values, mesh, placements));
                        let operands = operands.collect::<Result<Vec<_>>>()?;
                        let described = describe(&operands);
                        set_policy(Policy::Next(choice));
                        self.compare(&operands, mesh, &results, &after)
                            .with_context(|| format!("choice {choice} for {described} on {sizes:?}"))?;
                        runs += 1;
                        if choice + 1 >= state().offered.get() {
                            break;
                        }
                    }
                }
                Ok(runs)
            })?;
        }
        Ok(runs)
    }

    fn compare(&self, operands: &[Tensor], mesh: &Mesh, results: &[Value], after: &[Value]) -> Result<()> {
        seed(mesh);
        let (ours, record) = trace(|| self.call(operands));
        let ours = ours?;
        ensure!(record.fallbacks().is_empty(), "{} falls back", record.fallbacks()[0].op);
        for (ours, expected) in ours.iter().zip(results).filter(|(ours, _)| ours.float().is_some()) {
            let (ours, expected) = (ours.float().unwrap(), expected.float().unwrap_or(f64::NAN));
            ensure!(ours.total_cmp(&expected).is_eq(), "values differ: {ours} for {expected}");
        }
        let (ours, expected, after) = (tensors(&ours), tensors(results), tensors(after));
        ensure!(ours.len() == expected.len(), "{} results for {}", ours.len(), expected.len());
        let tolerance = tolerance(expected.iter().chain(&after));
        for (index, (ours, expected)) in ours.iter().chain(operands).zip(expected.iter().chain(&after)).enumerate() {
            // The gradient of a mask is padded too, which only autograd sees.
            let is_padded = self.op.name.ends_with("attention_backward") && index == 3;
            same_metadata(ours, expected, !is_padded).with_context(|| format!("tensor {index}"))?;
            if !self.leaves_unset(index) {
                same_values(ours, expected, mesh, tolerance).with_context(|| format!("tensor {index}"))?;
            }
        }
        Ok(())
    }

    /// Whether libtorch leaves the values of this result unspecified: uninitialized memory, a seed, the order of ties.
    /// The operands are counted after the results.
    fn leaves_unset(&self, result: usize) -> bool {
        let tied = |input: &Tensor| input.internal_unique(false, false).0.numel() < input.numel();
        match self.op.name.as_str() {
            "topk" => (result == 1 || result == 4) && tied(&tensors(&self.arguments)[0]),
            name if name.starts_with("_scaled_dot") => !name.ends_with("backward") && result > 1,
            name => name.contains("empty"),
        }
    }
}

/// Restarts the world's random stream. libtorch's generator, which other tests share, is not touched.
pub(super) fn seed(mesh: &Mesh) {
    let mut stream = mesh.world().stream().lock();
    (stream.seed, stream.offset) = (7, 0);
}
