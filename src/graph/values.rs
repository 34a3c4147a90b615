//! Really makes the calls of a step that reads a number, since the program may keep that number.
//!
//! The calls run on the CPU, on copies of the variables and inputs, and only as far as the last read.

use rustc_hash::FxHashMap;
use tch::kind::FLOAT_CPU;
use tch::{Device, Tensor};

use super::calls::{EXPERTS, Node, Source, storage};
use crate::Result;
use crate::ffi::{self, Info, Value, View, WeakStorage};
use crate::tensor::convert::full_tensor;
use crate::tensor::flatten;

/// The ops that give the program a number or a flag.
const READERS: [&str; 5] = ["item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"];
/// The tests for overflow. A model that is still deferred is taken to pass them.
const OVERFLOW_TESTS: [&str; 3] = ["isinf", "isnan", "isfinite"];

#[derive(Default)]
pub(super) struct RealValues {
    /// The program's own variables and inputs.
    originals: Vec<(Source, Tensor)>,
    /// Whatever follows from a deferred tensor or from experts is missing.
    values: FxHashMap<Source, Value>,
    /// By its identity, each storage of a value that a skipped call would have written.
    spoilt: FxHashMap<usize, WeakStorage>,
    /// How many calls have been made or skipped.
    done: usize,
}

impl RealValues {
    pub(super) fn add_original(&mut self, source: Source, tensor: &Tensor) {
        self.originals.push((source, tensor.shallow_clone()));
    }

    /// Copies the inputs in a storage that the program is about to write, and returns them.
    pub(super) fn before_write(&mut self, written: &WeakStorage) -> Result<Vec<Tensor>> {
        let is_written = |(_, tensor): &(Source, Tensor)| is_in(tensor, written);
        for index in 0..self.originals.len() {
            if is_written(&self.originals[index]) {
                self.copy_original(index)?;
            }
        }
        Ok(self.originals.extract_if(.., |it| is_written(it)).map(|(_, tensor)| tensor).collect())
    }

    /// Gives an original its value, unless it is deferred. An alias of an earlier one, as from `data()`, becomes a view of that one's.
    fn copy_original(&mut self, index: usize) -> Result<()> {
        let (source, tensor) = &self.originals[index];
        let (source, Some(info)) = (*source, Info::of(tensor)) else { return Ok(()) };
        if self.values.contains_key(&source) || ffi::placeholder(tensor).is_some() {
            return Ok(());
        }
        let (geometry, memory) = (info.geometry(), WeakStorage::of(tensor));
        let start_if_around = |other: &Tensor| {
            let around = Info::of(other).filter(|it| it.dtype() == info.dtype() && is_in(other, &memory))?.geometry();
            let (inner, outer) = (geometry.span(), around.span());
            (around.is_dense() && outer.start <= inner.start && inner.end <= outer.end).then_some(outer.start)
        };
        let value = match (0..index).find_map(|other| Some((other, start_if_around(&self.originals[other].1)?))) {
            Some((other, start)) => {
                self.copy_original(other)?;
                let Some(base) = self.values.get(&self.originals[other].0).and_then(Value::to_tensor) else {
                    return Ok(());
                };
                base.f_as_strided(&geometry.shape[..], &geometry.strides[..], geometry.offset - start)?.into()
            }
            None => copy_of(tensor)?,
        };
        self.values.insert(source, value);
        Ok(())
    }

    /// Whether the program is about to read the result of the last of the `nodes`, which had these arguments.
    pub(super) fn is_read(&self, nodes: &[Node], arguments: &[Value]) -> bool {
        let Some(op) = nodes.last().and_then(|it| it.call.callee.op()) else { return false };
        if op.name != "to" {
            return READERS.contains(&&*op.name);
        }
        // tch moves a number to the CPU, casts it, and then reads its memory.
        let device = op.argument(arguments, "device").map(Value::view);
        let moves = matches!(device, Some(View::Device(device)) if device >> 8 == 0);
        let casts = self.done > 0 && self.done + 1 == nodes.len();
        (moves || casts) && arguments[0].tensor().is_some_and(|it| it.numel() == 1)
    }

    /// The first result of the last of the `nodes`. `None` if that follows from a deferred tensor.
    pub(super) fn of_last(&mut self, nodes: &[Node]) -> Result<Option<Value>> {
        let _guard = tch::no_grad_guard();
        for (index, node) in nodes.iter().enumerate().skip(self.done) {
            let results = ffi::eagerly(|| ffi::with_cpu_generator(index as u64, || self.run(node)))?;
            self.values.extend((0..).zip(results).map(|(result, value)| (Source::Result(index, result), value)));
            self.done += 1;
        }
        let Some(value) = self.get(Source::Result(nodes.len() - 1, 0)) else { return Ok(None) };
        value.tensor().map_or_else(|| Ok(value.clone()), |tensor| copy_of(&tensor)).map(Some)
    }

    /// The flattened results of a call, or none if an operand is missing.
    fn run(&mut self, node: &Node) -> Result<Vec<Value>> {
        let inputs = &node.call.inputs;
        for index in 0..self.originals.len() {
            if inputs.contains(&self.originals[index].0) {
                self.copy_original(index)?;
            }
        }
        if node.call.callee.name() != EXPERTS && inputs.iter().all(|&source| self.get(source).is_some()) {
            return Ok(flatten(&node.run(|source| self.values[&source].clone())?));
        }
        if OVERFLOW_TESTS.contains(&node.call.callee.name()) {
            let results = node.run(|_| Tensor::zeros([], FLOAT_CPU).into())?;
            return Ok(vec![results[0].to_tensor().unwrap_or_default().f_expand(&node.shapes[0][..], false)?.into()]);
        }
        for source in &node.written {
            let written = self.values.get(source).and_then(|value| storage(&*value.tensor()?));
            self.spoilt.extend(written.map(|it| (it.identity(), it)));
        }
        Ok(Vec::new())
    }

    fn get(&self, source: Source) -> Option<&Value> {
        let is_spoilt = |tensor: &Tensor| storage(tensor).is_some_and(|it| self.spoilt.contains_key(&it.identity()));
        self.values.get(&source).filter(|value| !value.tensor().is_some_and(|it| is_spoilt(&it)))
    }
}

fn is_in(tensor: &Tensor, memory: &WeakStorage) -> bool {
    storage(tensor).is_some_and(|it| it.identity() == memory.identity())
}

fn copy_of(tensor: &Tensor) -> Result<Value> {
    let whole = tch::no_grad(|| full_tensor(tensor))?;
    Ok(ffi::alias(&whole, None)?.f_to_device_(Device::Cpu, tensor.f_kind()?, false, true)?.into())
}
